"""`functional_call`: a module as a pure function of its parameters."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from portanet.core.foreign import refuse_pytorch
from portanet.core.parameter import Parameter
from portanet.core.tensor import Tensor
from portanet.core.values import share
from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.nn.module import Module


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with the given tensors in place of the parameters and buffers of those names.

    Gradients flow to the given tensors, and what `forward` writes or assigns to a buffer goes to the given one. `args`,
    if not a tuple, is the one argument. With `tie_weights`, a tied parameter is replaced under all its names. With
    `strict`, nothing may be left out. The module is changed while the call lasts, so no other thread may use it.
    """
    if not isinstance(module, Module):
        refuse_pytorch("functional_call", module)
        raise DTypeError(f"functional_call: expected a module, not {type(module).__name__}")
    own: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    own |= module.named_buffers(remove_duplicate=False)
    given = _merged(parameter_and_buffer_dicts)
    for name, tensor in given.items():
        _check_fits(type(module).__name__, name, tensor, own)
    if tie_weights:
        given = _with_tied_names(given, own)
    if strict and (missing := [name for name in own if name not in given]):
        raise ArgumentError(f"functional_call: {', '.join(missing)} is not given; add it, or pass strict=False")
    buffers = []
    with ExitStack() as restore:
        for name, tensor in given.items():
            path, _, attribute = name.rpartition(".")
            owner = module.get_submodule(path)
            if isinstance(own[name], Parameter):
                restore.callback(_put_parameter, owner, attribute, getattr(owner, attribute))
                _put_parameter(owner, attribute, _like_parameter(own[name], tensor))
            else:
                restore.callback(setattr, owner, attribute, getattr(owner, attribute))
                buffers.append((owner, attribute, tensor))
                setattr(owner, attribute, tensor)
        result = module(*(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
        for owner, attribute, tensor in buffers:
            if (assigned := getattr(owner, attribute))._live() is not tensor._live():
                tensor[...] = assigned
        return result


def _merged(dicts: Any) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for each in dicts if isinstance(dicts, list | tuple) else [dicts]:
        if not isinstance(each, Mapping):
            raise DTypeError(
                f"functional_call: expected tensors by name, not a {type(each).__name__}; "
                "pass dict(module.named_parameters())"
            )
        if repeated := merged.keys() & each.keys():
            raise ArgumentError(f"functional_call: {min(repeated)} is in two of the dicts; give it once")
        merged |= each
    return merged


def _check_fits(kind: str, name: str, tensor: Any, own: dict[str, Tensor]) -> None:
    if name not in own:
        raise ArgumentError(f"functional_call: {kind} has no parameter or buffer {name!r}; see its named_parameters()")
    if not isinstance(tensor, Tensor):
        refuse_pytorch("functional_call", tensor)
        raise DTypeError(f"functional_call: {name} is a {type(tensor).__name__}; convert it with pn.asarray")
    if tensor.shape != own[name].shape:
        raise ShapeError(
            f"functional_call: {name} has the shape {tensor.shape}, and the module's has {own[name].shape}; "
            "for a stack of them, call it under vmap"
        )


def _with_tied_names(given: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    first_names: dict[int, str] = {}
    for name, tensor in given.items():
        first = first_names.setdefault(id(own[name]), name)
        if given[first] is not tensor:
            raise ArgumentError(
                f"functional_call: {first} and {name} are tied, and were given different tensors; "
                "give one of them, or pass tie_weights=False"
            )
    return {name: given[first_names[id(tensor)]] for name, tensor in own.items() if id(tensor) in first_names}


def _like_parameter(parameter: Tensor, tensor: Tensor) -> Tensor:
    """Mixed precision tells parameters by their class."""
    live = tensor._live()
    stand_in = parameter._clone_with(share(live._value))
    stand_in._origin = live._origin
    return stand_in


def _put_parameter(owner: Module, name: str, parameter: Tensor) -> None:
    """Under jit, each attribute is read before it is changed, so that its guard expects what is put back."""
    members = tuple([(key, parameter if key == name else member) for key, member in owner._members])
    vars(owner).update({name: parameter, "_members": members})
