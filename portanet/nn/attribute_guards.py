"""The base of modules and optimizers, which makes jit compile again when an attribute that it read changes."""

from typing import TYPE_CHECKING, Any, Self

from portanet.core.containers import SelfGuarding
from portanet.core.guards import ATTRIBUTE_CHANGES, Attribute
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.trace import forbid


class GuardedAttributes(SelfGuarding):
    """Under jit, reading an attribute guards the recording on its value, and setting one raises.

    The attributes named in `_buffers` hold tensors, and may be set: each replay sets them again.
    """

    _buffers: dict[str, bool]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_buffers"] = {}
        if scope.trace is not None:
            scope.trace.created[id(self)] = self
        return self

    if not TYPE_CHECKING:  # a type checker that saw this would accept any attribute

        def __getattribute__(self, name):
            trace = scope.trace
            if trace is not None and not name.startswith("__"):
                attributes, kind = vars(self), type(self)
                if name not in attributes:
                    trace.outside.add_class_attribute(kind, name)
                if id(self) not in trace.created:
                    if name in attributes["_buffers"]:
                        return trace.read(self, name)
                    trace.watch((id(self), name), Attribute(attributes, name), f"{kind.__name__}.{name}")
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        trace = scope.trace
        ATTRIBUTE_CHANGES.count += 1
        if trace is None or id(self) in trace.created:
            object.__setattr__(self, name, value)
        elif name in self._buffers and isinstance(value, Tensor | None):
            trace.write(self, name, value)
        elif not (isinstance(value, Tensor) and getattr(self, name, None) is value):  # `self.x += 1` sets x to itself
            forbid(
                f"setting {type(self).__name__}.{name}",
                "set it outside the function, or keep it in a tensor and write into that, as with register_buffer",
            )

    def __delattr__(self, name: str) -> None:
        forbid_change(self, f"deleting {type(self).__name__}.{name}")
        ATTRIBUTE_CHANGES.count += 1
        object.__delattr__(self, name)
        self._buffers.pop(name, None)


def forbid_change(owner: GuardedAttributes, action: str) -> None:
    """Under jit, a function may rearrange only the objects that it made."""
    if scope.trace is not None and id(owner) not in scope.trace.created:
        forbid(action, "do that outside the function")
