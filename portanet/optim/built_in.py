"""What the built-in optimizers share: each is a rule, which runs as one fused op a parameter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from portanet.core.autodiff import no_grad
from portanet.core.dispatch import Op
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal, runtime_scalar
from portanet.dtypes import DType, float16
from portanet.engines.device import Device
from portanet.engines.interrupts import uninterrupted
from portanet.errors import DTypeError
from portanet.ops.faults import no_fault
from portanet.ops.gradients import optimizer_dtype
from portanet.ops.logic import where
from portanet.ops.primitives import cast, copy, order_of
from portanet.optim.groups import ParameterGroup
from portanet.optim.optimizer import Optimizer, state_dtype
from portanet.optim.stochastic_rounding import round_stochastically

Named = dict[str, Tensor]

_LAST_COUNT = 2**24  # float32 counts no further


class Update(NamedTuple):
    """`rule(param, grad, state, numbers, **switches)` returns the new parameter, and replaces the entries of `state`.

    It gets every tensor in the dtype of the arithmetic, and a `step` that already counts this one.
    """

    rule: Callable[..., Tensor]
    state: tuple[str, ...]
    switches: Mapping[str, Hashable]


class BuiltInOptimizer(Optimizer, ABC):
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Update each parameter that has a gradient. `closure`, if given, is called first, and its loss returned."""
        loss = None if closure is None else closure()
        self._step_if()
        return loss

    @abstractmethod
    def _numbers(self, group: ParameterGroup) -> dict[str, Callable[[], float]]:
        """The hyperparameters that the kernel takes as operands, each computed on the host in double precision."""

    @abstractmethod
    def _update(self, group: ParameterGroup) -> Update:
        """The update rule, with the state and the options that it is compiled for."""

    @uninterrupted
    def _step_if(self, *conditions: Tensor) -> None:
        """Take a step, which changes nothing unless the 0-d `conditions` hold."""
        with no_grad():
            for group in self.param_groups:
                self._step_group(group, conditions)

    def _step_group(self, group: ParameterGroup, conditions: Sequence[Tensor]) -> None:
        update, numbers = self._update(group), self._numbers(group)
        options = {"rule": update.rule, "numbers": tuple(numbers), "maximize": bool(group.get("maximize"))}
        operands: dict[tuple[DType, Device], list[Tensor]] = {}
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            dtype, device = kind = optimizer_dtype(param), param.device
            if kind not in operands:
                operands[kind] = [runtime_scalar(read, dtype.arithmetic, device) for read in numbers.values()]
                operands[kind] += [condition.to_device(device) for condition in conditions]
            names = update.state
            if "step" not in names and (_is_half(param.dtype) or (names and _is_half(dtype))):
                names = ("step", *names)  # stochastic rounding needs the count
            targets = [param, *[self._state(param, name) for name in names]]
            _update.update(targets, grad, *operands[kind], names=names, **options, **update.switches)

    def _validate(self, group: ParameterGroup) -> None:
        super()._validate(group)
        if any(optimizer_dtype(param) is float16 for param in group["params"]):
            raise DTypeError(
                f"{type(self).__name__}: the optimizer slot is float16, in which small gradients and their squares "
                "underflow; use float32, or bfloat16 for state of half the size"
            )

    def _state(self, param: Tensor, name: str) -> Tensor:
        """One of a parameter's state tensors. A missing one starts at zero."""
        trace, device = scope.trace, param.device
        with scope.tracing(None):  # made for real even under jit, so that the second step compiles nothing
            state = self.state.setdefault(param, {})
            if name not in state:
                # A momentum buffer that exists already means that the first step has been taken.
                shape, start = ((), float("momentum_buffer" in state)) if name == "step" else (param.shape, 0)
                filled = literal(start, state_dtype(name, param), device, shape)
                state[name] = copy(filled, order=order_of(param) if shape else None)
            elif state[name].device is not device:
                state[name] = state[name].to_device(device)
        tensor: Tensor = state[name]
        if trace is None:
            return tensor
        attributes = vars(self)  # every replay reads `state`, and this skips __getattribute__
        shadow = trace.probe(tensor, lambda *_: attributes["state"].get(param, {}).get(name), f"the optimizer's {name}")
        assert shadow is not None
        return shadow


def with_decay(grad: Tensor, param: Tensor, weight_decay: Tensor) -> Tensor:
    """grad + weight_decay · param. No decay means none, even for an infinite parameter."""
    return where(weight_decay == 0, grad, grad + weight_decay * param)


@Op
def _update(
    param: Tensor,
    *others: Tensor,
    rule: Callable[..., Tensor],
    names: tuple[str, ...],
    numbers: tuple[str, ...],
    maximize: bool,
    **switches: Any,
) -> list[Tensor]:
    """The operands are the parameter, its state, its gradient, the numbers and the conditions."""
    remaining = iter(others)
    stored = {name: next(remaining) for name in names}
    grad = next(remaining)
    given = {name: next(remaining) for name in numbers}
    proceeds = no_fault(param.device)
    for condition in remaining:
        proceeds = proceeds & condition

    dtype = given["lr"].dtype
    state = {name: cast(value, dtype) for name, value in stored.items()}
    if "step" in state:
        state["step"] = where(state["step"] < _LAST_COUNT, state["step"] + 1, _LAST_COUNT // 2)
    grad = cast(grad, dtype)
    moved = rule(cast(param, dtype), -grad if maximize else grad, state, given, **switches)

    # An idle weight's moments decay into subnormals and stick there, and a processor is many times slower with those.
    smallest = float(dtype.limits.smallest_normal)
    state |= {name: where(abs(value) < smallest, 0, value) for name, value in state.items() if name != "step"}
    results = []
    for stream, (old, new) in enumerate(zip([param, *stored.values()], [moved, *state.values()], strict=True)):
        rounded = round_stochastically(new, old.dtype, state["step"], stream) if _is_half(old.dtype) else new
        results.append(where(proceeds, cast(rounded, old.dtype), old))
    return results


def _is_half(dtype: DType) -> bool:
    return dtype.arithmetic is not dtype
