"""Tensors that are made from their elements' positions."""

from typing import Literal

from portanet.core.dispatch import Op
from portanet.core.placement import DeviceLike, as_device
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import DType, DTypeLike, as_dtype, float32, float64, int64
from portanet.errors import ArgumentError
from portanet.ops.logic import where
from portanet.ops.operands import as_integer, as_real, as_shape, as_tensor
from portanet.ops.operation import operation
from portanet.ops.primitives import along, cast, positions, positions_along, zero
from portanet.ops.rounding import floor
from portanet.ops.views import broadcast_arrays, matrices


@operation()
def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, which is the last unless `endpoint` is false."""
    (num,), result, place = as_shape("linspace", num), as_dtype(dtype or float32), as_device(device)
    place.require(result)
    working = float64 if place.info.float64 else float32
    start, stop = as_real("linspace", start), as_real("linspace", stop)
    step = (stop - start) / max(num - bool(endpoint), 1)
    numbers = [literal(number, working, place) for number in (start, stop, step)]
    return _linspace(*numbers, count=num, ends_at_stop=bool(endpoint) and num > 1, dtype=result)


@Op
def _linspace(start: Tensor, stop: Tensor, step: Tensor, *, count: int, ends_at_stop: bool, dtype: DType) -> Tensor:
    places = positions(count, start.device)
    values = where(places == (count - 1 if ends_at_stop else -1), stop, start + cast(places, start.dtype) * step)
    return cast(floor(values) if dtype.is_integer else values, dtype)


def _above_diagonal(x: Tensor) -> Tensor:
    """How far each element of (..., m, n) lies above the diagonal."""
    return positions_along(x, -1) - positions_along(x, -2)


@operation()
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """A matrix with ones on the diagonal that is `k` above the main one, and zeros elsewhere."""
    shape = as_shape("eye", (n_rows, n_rows if n_cols is None else n_cols))
    blank = literal(0, as_dtype(dtype or float32), as_device(device), shape)
    return _eye(blank, literal(as_integer("eye", "k", k), int64, blank.device))


@Op
def _eye(blank: Tensor, k: Tensor) -> Tensor:
    return cast(_above_diagonal(blank) == k, blank.dtype)


@Op
def _triangle(x: Tensor, *, k: int, upper: bool) -> Tensor:
    return where(_above_diagonal(x) >= k if upper else _above_diagonal(x) <= k, x, zero(x))


_triangle.derivatives(x=lambda grad, k, upper: _triangle(grad, k=k, upper=upper))


@operation()
def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """(..., m, n) with zeros above the diagonal that is `k` above the main one."""
    return _triangle(matrices("tril", x), k=as_integer("tril", "k", k), upper=False)


@operation()
def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """(..., m, n) with zeros below the diagonal that is `k` above the main one."""
    return _triangle(matrices("triu", x), k=as_integer("triu", "k", k), upper=True)


@operation()
def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Each vector laid along an axis of its own and repeated along the others. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid: indexing is {indexing!r}; use 'xy' or 'ij'")
    axes = list(range(len(arrays)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    return broadcast_arrays(
        *[along(as_tensor("meshgrid", x), axis, len(axes)) for x, axis in zip(arrays, axes, strict=True)]
    )
