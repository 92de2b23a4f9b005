"""In-place writes, by copy-on-write: the tensor gets a new value, which reuses the old buffer unless it is shared."""

import typing
from collections.abc import Callable, Hashable
from typing import TypeVar

from portanet.core.dispatch import Op, needs_gradient
from portanet.core.lost_writes import TEMPORARY, warn_if_unread
from portanet.core.scope import scope
from portanet.core.symbol import Symbol
from portanet.core.tape import collects_gradient
from portanet.core.tensor import Tensor, TensorLike
from portanet.core.values import share
from portanet.errors import DTypeError, GradientError, ShapeError
from portanet.ops.faults import no_fault
from portanet.ops.logic import where
from portanet.ops.operands import unify
from portanet.ops.primitives import cast

T = TypeVar("T", bound=Tensor)


def overwrite(target: Tensor, op: Op, *operands: Tensor, may_skip: bool = True, **params: Hashable) -> None:
    """Make `op(target, *operands)` the target's value. An update of a parameter is skipped while a fault is pending."""
    live = target._live()
    is_trained = collects_gradient(live._origin)
    if not needs_gradient([live, *[operand._live() for operand in operands]]):
        if is_trained and may_skip:
            _unless_faulted.update([live], *operands, op=op, **params)
        else:
            op.update([live], *operands, **params)
    elif is_trained:
        raise GradientError(
            "this tensor collects a gradient, so a write to it cannot be differentiated; "
            "write inside `with pn.no_grad():`, or write to a copy"
        )
    else:
        result = op(live, *operands, **params)
        live._assign(share(result._value))
        live._origin = result._origin
    is_from_outside = scope.trace is not None and scope.trace.probe_behind(live) is not None
    if not (is_trained or is_from_outside):
        live._value = warn_if_unread(live._value, getattr(live, "_taken_from", TEMPORARY))


@Op
def _unless_faulted(target: Tensor, *operands: Tensor, op: Op, **params: Hashable) -> Tensor:
    changed = op(target, *operands, **params)
    return where(no_fault(target.device), changed, target)


def in_place(function: Callable[[TensorLike, TensorLike], Tensor], target: T, other: TensorLike) -> T:
    """`target = function(target, other)`, for `+=` and the like."""
    if isinstance(target, Symbol) or isinstance(other, Symbol):  # a graph node cannot change, so `+=` rebinds the name
        return typing.cast(T, function(target, other))
    _, (_, operand) = unify(function.__name__, target, other)
    overwrite(target, _combined, operand, function=function)
    return target


@Op
def _combined(target: Tensor, other: Tensor, *, function: Callable[[TensorLike, TensorLike], Tensor]) -> Tensor:
    result = function(target, other)
    name = f"in-place {function.__name__}"
    if result.shape != target.shape:
        raise ShapeError(
            f"{name}: the result's shape {result.shape} is not the target's {target.shape}; write x = x op y"
        )
    if result.dtype.is_float != target.dtype.is_float or (result.dtype.is_integer and not target.dtype.is_integer):
        raise DTypeError(f"{name}: a result of {result.dtype} cannot go into {target.dtype}; write x = x op y")
    return cast(result, target.dtype)
