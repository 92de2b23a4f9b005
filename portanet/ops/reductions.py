"""Ops that combine along axes. `axis` is one, several, or None for all; `keepdims` leaves them with length one."""

import builtins
from math import prod

from portanet.core.dispatch import Op
from portanet.core.tensor import Axes, Tensor
from portanet.dtypes import DType, DTypeLike, as_dtype, float32, int64, uint64
from portanet.errors import ShapeError
from portanet.ops.logic import where
from portanet.ops.operands import as_axes, as_axis, as_tensor, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import NUMBERS
from portanet.ops.primitives import cast, kept_shape, positions, reducer, reshape, spread, total


def is_extreme(x: Tensor, extreme: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Where `x` is the maximum or minimum that was found. If there is a NaN, that is what was found."""
    return (x == spread(extreme, x.shape, axes)) | (x != x)


@Op
def _share_among_ties(grad: Tensor, x: Tensor, out: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    ties = is_extreme(x, out, axes)
    working = grad.dtype.arithmetic  # a half-precision count would overflow
    share = cast(grad, working) / total(cast(ties, working), axes=axes)
    return cast(where(ties, spread(share, x.shape, axes), 0), grad.dtype)


largest, smallest = (
    reducer(name).derivatives(x=lambda grad, x, out, axes: _share_among_ties(grad, x, out, axes=axes))
    for name in ("maximum", "minimum")
)


def reduction(name: str, op: Op, x: Tensor, axis: Axes, keepdims: bool, **params: object) -> Tensor:
    """Apply `op(x, axes=...)`, which drops the axes."""
    x = as_tensor(name, x)
    axes = tuple(sorted(as_axes(name, axis, x.ndim)))
    result = op(x, axes=axes, **params)
    return reshape(result, kept_shape(x.shape, axes)) if keepdims else result


def require_elements(name: str, x: Tensor, axis: Axes) -> Tensor:
    x = as_tensor(name, x)
    if builtins.any(x.shape[each] == 0 for each in as_axes(name, axis, x.ndim)):
        raise ShapeError(f"{name}: the shape {x.shape} has nothing to choose from along axis {axis}")
    return x


def total_dtype(name: str, x: Tensor, dtype: DTypeLike | None) -> DType:
    """Unless told otherwise, integers and bools add up in 64 bits."""
    if dtype is None:
        return x.dtype if x.dtype.is_float else uint64 if x.dtype.kind == "uint" else int64
    chosen = as_dtype(dtype)
    require(name, chosen, NUMBERS)
    x.device.require(chosen)
    return chosen


@Op
def _sum(x: Tensor, *, axes: tuple[int, ...], dtype: DType) -> Tensor:
    return total(cast(x, dtype), axes=axes)


@operation()
def sum(x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """Σ x, in `dtype`: by default a float's own, `uint64` for unsigned integers, else `int64`."""
    x = as_tensor("sum", x)
    return reduction("sum", _sum, x, axis, keepdims, dtype=total_dtype("sum", x, dtype))


@Op
def _mean(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    dtype = x.dtype if x.dtype.is_float else float32
    return cast(total(cast(x, dtype.arithmetic), axes=axes) / prod(x.shape[axis] for axis in axes), dtype)


@operation()
def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Σ x / n, which is NaN for no elements. Integers and bools give `float32`."""
    return reduction("mean", _mean, x, axis, keepdims)


@operation()
def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return reduction("max", largest, require_elements("max", x, axis), axis, keepdims)


@operation()
def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return reduction("min", smallest, require_elements("min", x, axis), axis, keepdims)


@Op
def _first_extreme(x: Tensor, *, axes: tuple[int, ...], extreme: Op) -> Tensor:
    lengths = tuple([length if axis in axes else 1 for axis, length in enumerate(x.shape)])
    places = reshape(positions(prod(lengths), x.device), lengths)
    return smallest(where(is_extreme(x, extreme(x, axes=axes), axes), places, prod(lengths)), axes=axes)


def _arg_extreme(name: str, extreme: Op, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    x = require_elements(name, x, axis).detach()
    return reduction(
        name, _first_extreme, x, axis if axis is None else as_axis(name, axis, x.ndim), keepdims, extreme=extreme
    )


@operation()
def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The `int64` position of the first largest element, or of the first NaN. With no axis, in the flattened tensor."""
    return _arg_extreme("argmax", largest, x, axis, keepdims)


@operation()
def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The `int64` position of the first smallest element, or of the first NaN.

    With no axis, in the flattened tensor.
    """
    return _arg_extreme("argmin", smallest, x, axis, keepdims)
