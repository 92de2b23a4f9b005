"""Changes a tensor. The handle gets a new value, which takes the old one's buffer if nothing else holds that."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from portanet.core.dispatch import Op, needs_gradient
from portanet.core.tape import Leaf
from portanet.core.tensor import Operand, Tensor
from portanet.core.values import share
from portanet.errors import DTypeError, GradientError, ShapeError
from portanet.ops.faults import no_fault
from portanet.ops.logic import where
from portanet.ops.operands import unify
from portanet.ops.primitives import cast

T = TypeVar("T", bound=Tensor)


def overwrite(target: Tensor, op: Op, *operands: Tensor, **params: Hashable) -> None:
    """Make `op(target, *operands)` the target's value."""
    live = target._live()
    if not needs_gradient([live, *[operand._live() for operand in operands]]):
        op.update([live], *operands, **params)
        return
    if _is_trained(live):
        raise GradientError(
            "this tensor collects a gradient, so a write to it cannot be differentiated; "
            "write inside `with pn.no_grad():`, or write to a copy"
        )
    result = op(live, *operands, **params)
    live._value, live._origin = share(result._value), result._origin


def in_place(function: Callable[[Operand, Operand], Tensor], target: T, other: Operand) -> T:
    """`target = function(target, other)`, for `+=` and the like."""
    _, (_, operand) = unify(function.__name__, target, other)
    overwrite(target, _combined, operand, function=function, is_update=_is_trained(target._live()))
    return target


@Op
def _combined(
    target: Tensor, other: Tensor, *, function: Callable[[Operand, Operand], Tensor], is_update: bool
) -> Tensor:
    result = function(target, other)
    name = f"in-place {function.__name__}"
    if result.shape != target.shape:
        raise ShapeError(
            f"{name}: the result's shape {result.shape} is not the target's {target.shape}; write x = x op y"
        )
    if result.dtype.is_float != target.dtype.is_float or (result.dtype.is_integer and not target.dtype.is_integer):
        raise DTypeError(f"{name}: a result of {result.dtype} cannot go into {target.dtype}; write x = x op y")
    result = cast(result, target.dtype)
    return where(no_fault(target.device), result, target) if is_update else result


def _is_trained(live: Tensor) -> bool:
    return live._origin is not None and isinstance(live._origin.entry, Leaf)
