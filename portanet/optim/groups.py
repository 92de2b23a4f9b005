"""A parameter group, whose hyperparameters jit follows."""

from collections.abc import Callable
from typing import Any

from portanet.core.scope import scope
from portanet.core.trace import forbid


class ParameterGroup(dict[str, Any]):
    """`params` and their hyperparameters. Code under jit that reads one is compiled again when that changes.

    The built-in optimizers pass numbers to their kernels as operands instead, so nothing is compiled again.
    """

    def __getitem__(self, name: str) -> Any:
        if scope.trace is None:
            return super().__getitem__(name)
        return self.decide(name, lambda group: group[name])

    def get(self, name: str, default: Any = None) -> Any:
        return self.decide(name, lambda group: dict.get(group, name)) if name in self else default

    def __setitem__(self, name: str, value: Any) -> None:
        forbid(f"setting an optimizer's {name}", "change it, or step the scheduler, outside the function")
        super().__setitem__(name, value)

    def decide(self, name: str, question: Callable[["ParameterGroup"], Any]) -> Any:
        """`question(self)`, on whose answer alone a recording then depends."""
        if scope.trace is None:
            return question(self)
        trace = scope.trace
        with scope.set(trace=None):
            trace.watch((id(self), name), lambda: question(self), f"the optimizer's {name}")
            return question(self)
