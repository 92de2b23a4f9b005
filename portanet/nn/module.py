"""The base of all layers."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from textwrap import indent
from typing import Any, NamedTuple, Self

from portanet.core import lost_writes
from portanet.core.parameter import Parameter
from portanet.core.placement import DeviceLike, as_device
from portanet.core.precision import DEFAULT, Precision
from portanet.core.scope import scope
from portanet.core.symbol import Symbol, holds_symbol
from portanet.core.tensor import Tensor
from portanet.core.trace import forbid
from portanet.core.values import share
from portanet.errors import ArgumentError, DTypeError, PortanetWarning
from portanet.nn.watched import Watched, forbid_change
from portanet.ops.creation import asarray


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Watched):
    """A layer: `Parameter` attributes, submodules, and a `forward`. Nothing needs registering."""

    training: bool
    _precision: Precision
    _members: tuple[tuple[str, Any], ...]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        vars(self).update(training=True, _members=(), _precision=scope.precision or DEFAULT)
        return self

    def __init__(self) -> None:
        """There is nothing to set up, so a subclass that forgets to call this still works."""

    @property
    def precision(self) -> Precision:
        """The profile that the module was built under, and that its `forward` runs with."""
        return self._precision

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise DTypeError(f"{type(self).__name__} cannot be called, as it has no forward method; define one")

    forward: Callable[..., Any] = _no_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if Symbol.is_in_use and holds_symbol((*args, *kwargs.values())):  # forward may ask for shapes, so it waits too
            return Symbol(self, args, kwargs, name=type(self).__name__)
        if scope.precision is not None and scope.slots is None and scope.precision != self._precision:
            warnings.warn(
                f"use_precision has no effect on calling {type(self).__name__}, which keeps the precision that it was "
                "built under; build it inside the block",
                PortanetWarning,
                stacklevel=2,
            )
        with scope.set(slots=self._precision, layer=type(self).__name__):
            return self.forward(*args, **kwargs)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor attribute that is not trained, but moves with the module and, if `persistent`, is saved."""
        if not isinstance(tensor, Tensor | None):
            raise DTypeError(f"register_buffer: {name} must be a tensor or None, not {type(tensor).__name__}")
        forbid_change(self, f"adding the buffer {name}")
        setattr(self, name, tensor)
        self._buffers[name] = persistent

    # The tree

    def __setattr__(self, name: str, value: Any) -> None:
        for_parameter = isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter)
        if for_parameter and isinstance(value, Tensor):
            raise DTypeError(
                f"{type(self).__name__}.{name} is a parameter, and a plain tensor in its place would not be trained; "
                f"wrap it in nn.Parameter, or under pn.no_grad() write {name}[...] = value"
            )
        if name in vars(self)["_buffers"] and not isinstance(value, Tensor | None):
            raise DTypeError(f"{type(self).__name__}.{name} is a buffer; assign a tensor or None, not {value!r}")
        super().__setattr__(name, value)
        self._find_members()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._find_members()

    def _find_members(self) -> None:
        """Keep them listed in one attribute, so that jit notices a change without searching on every call."""
        members = tuple([item for item in vars(self).items() if isinstance(item[1], Module | Parameter)])
        vars(self)["_members"] = members

    def _submodules(self) -> list[tuple[str, "Module"]]:
        return [(name, member) for name, member in self._members if isinstance(member, Module)]

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        """Every module under every path to it."""
        yield prefix, self
        for name, child in self._submodules():
            yield from child._walk(_joined(prefix, name))

    def _own_parameters(self) -> list[tuple[str, Parameter]]:
        return [(name, member) for name, member in self._members if isinstance(member, Parameter)]

    def _own_buffers(self, *, saved_only: bool = False) -> list[tuple[str, Tensor]]:
        buffers = [
            (name, getattr(self, name)) for name, is_saved in self._buffers.items() if is_saved or not saved_only
        ]
        return [(name, buffer) for name, buffer in buffers if buffer is not None]

    def _gather(self, own: Callable[["Module"], list[tuple[str, Any]]]) -> Iterator[tuple[str, Any]]:
        return ((_joined(path, name), member) for path, module in self._walk() for name, member in own(module))

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return _once_each(iter(self._submodules()))

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        return _once_each(self._walk())

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, even if it is tied, under its first name. With `recurse`, the submodules' too."""
        return _once_each(self._gather(Module._own_parameters) if recurse else iter(self._own_parameters()))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return _once_each(self._gather(Module._own_buffers))

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    # Changes to the whole tree

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` on every submodule, children first, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self) -> None:
        """Set every parameter's `grad` to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, device: DeviceLike) -> Self:
        """Move the parameters, their gradients and the buffers. They stay the same objects."""
        forbid("moving a module", "move it before the call")
        target = as_device(device)
        tensors: list[Tensor] = [*self.parameters(), *self.buffers()]
        tensors += [tensor.grad for tensor in tensors if tensor.grad is not None]
        # All first, so that a failure changes nothing.
        moved = [tensor.detach().to_device(target) for tensor in tensors]
        for tensor, copy in zip(tensors, moved, strict=True):
            tensor._value = share(copy._value)
        return self

    # Saving

    def _state(self) -> dict[str, Tensor]:
        return dict(self._gather(lambda module: [*module._own_parameters(), *module._own_buffers(saved_only=True)]))

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of the parameters and buffers, by name. Later training does not change it."""
        snapshot = {name: tensor.detach() for name, tensor in self._state().items()}
        for tensor in snapshot.values():
            tensor._taken_from = lost_writes.STATE_DICT
        return snapshot

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy tensors or arrays in by name, converting to each one's dtype and device. On any error nothing changes.

        Unless `strict` is false, every name must be on both sides.
        """
        own = self._state()
        keys = IncompatibleKeys(
            [key for key in own if key not in state_dict], [key for key in state_dict if key not in own]
        )
        given = {
            name: asarray(state_dict[name], dtype=tensor.dtype, device=tensor.device).detach()
            for name, tensor in own.items()
            if name in state_dict
        }
        problems = [
            f"{name} has shape {value.shape}, not {own[name].shape}"
            for name, value in given.items()
            if value.shape != own[name].shape
        ]
        if strict:
            problems += [f"{name} is missing" for name in keys.missing_keys]
            problems += [f"{name} is not in the model" for name in keys.unexpected_keys]
        if problems:
            raise ArgumentError(
                f"load_state_dict: nothing was loaded into {type(self).__name__}, because {'; '.join(problems)}. "
                "Build the model that was saved, or pass strict=False to skip names that are on one side only"
            )
        for name, value in given.items():
            own[name]._live()._value = share(value._live()._value)
        return keys

    def extra_repr(self) -> str:
        """What `repr` shows of the module's own settings."""
        return ""

    def __repr__(self) -> str:
        lines = [*self.extra_repr().splitlines(), *(f"({name}): {child!r}" for name, child in self._submodules())]
        inside = (
            "\n" + indent("\n".join(lines), "  ") + "\n" if self._submodules() or len(lines) > 1 else "".join(lines)
        )
        return f"{type(self).__name__}({inside})"


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _once_each(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen: dict[int, object] = {}
    for name, member in named:
        if id(member) not in seen:
            seen[id(member)] = member
            yield name, member
