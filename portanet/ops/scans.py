"""Running totals, differences and products."""

import math
from collections.abc import Callable
from functools import partial

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Like, Op, Primitive, needs_gradient
from portanet.core.tensor import Axes, Tensor, TensorLike
from portanet.core.transfer import literal
from portanet.dtypes import DType, DTypeLike, bool_
from portanet.engines.axis_specs import ScanSpec
from portanet.engines.scalar import Reduction
from portanet.engines.specs import identity
from portanet.errors import ArgumentError, ShapeError
from portanet.layout import dense, inverse, with_length
from portanet.ops.arithmetic import add, maximum, multiply
from portanet.ops.gathering import gather
from portanet.ops.joining import concat, join
from portanet.ops.logic import where
from portanet.ops.operands import as_axis, as_integer, as_tensor, unify
from portanet.ops.operation import operation
from portanet.ops.primitives import (
    broadcast,
    cast,
    copy,
    insert,
    part,
    permute,
    positions_along,
    ranges_of,
    reducer,
    reshape,
    spread,
    step_number,
)
from portanet.ops.reductions import reduction, total_dtype
from portanet.ops.views import flip

_COMBINERS: dict[Reduction, Callable[[Tensor, Tensor], Tensor]] = {"add": add, "multiply": multiply, "maximum": maximum}


@Primitive
def _kernel(x: Node, *, axis: int, reduction: Reduction, dtype: DType, include_initial: bool) -> list[Node]:
    layout = dense(with_length(x.shape, axis, x.shape[axis] + include_initial), x.layout.order)
    return nodes.kernel(partial(ScanSpec, x.shape, axis, reduction, include_initial), [x], [(dtype, layout)])


_kernel.batched_along_axis()


@Op
def _scan(x: Tensor, *, axis: int, reduction: Reduction, dtype: DType, include_initial: bool = False) -> Tensor:
    """With no kernel, or for a gradient, a Hillis-Steele scan: step s combines elements that are 2ˢ apart."""
    if ScanSpec in x.device.info.optional_families and x.size and not needs_gradient([x]):
        return _kernel(x, axis=axis, reduction=reduction, dtype=dtype, include_initial=include_initial)
    totals, places = cast(cast(reshape(x, x.shape), dtype), dtype.arithmetic), positions_along(x, axis)
    for doubling in range(max(x.shape[axis] - 1, 0).bit_length()):
        distance = step_number(2**doubling, x.device)
        earlier = gather(totals, broadcast(maximum(places - distance, 0), x.shape), axis=axis)
        totals = where(places >= distance, _COMBINERS[reduction](earlier, totals), totals)
    totals = cast(totals, dtype)
    if not include_initial:
        return totals
    return join([literal(identity(reduction, dtype), dtype, x.device, with_length(x.shape, axis, 1)), totals], axis)


@Op
def _running_sum(x: Tensor, *, axis: int, dtype: DType, include_initial: bool) -> Tensor:
    return _scan(x, axis=axis, reduction="add", dtype=dtype, include_initial=include_initial)


def _sum_from_the_end(grad: Tensor, like: Like, axis: int, include_initial: bool) -> Tensor:
    backward = flip(part(grad, axis, slice(int(include_initial), None)), axis=axis)
    return cast(flip(running_sum(backward, axis=axis), axis=axis), like.dtype)


_running_sum.derivatives(x=_sum_from_the_end)


def running_sum(x: Tensor, *, axis: int, dtype: DType | None = None, include_initial: bool = False) -> Tensor:
    return _running_sum(x, axis=axis, dtype=dtype or x.dtype, include_initial=include_initial)


def running_maximum(x: Tensor, *, axis: int) -> Tensor:
    return _scan(x, axis=axis, reduction="maximum", dtype=x.dtype)


def _cumulative(name: str, x: Tensor, axis: int | None, dtype: DTypeLike | None) -> tuple[Tensor, int, DType]:
    x = as_tensor(name, x)
    if axis is None and x.ndim != 1:
        raise ShapeError(f"{name}: a tensor of shape {x.shape} needs an axis; pass axis=")
    total = total_dtype(name, x, dtype)
    return x, as_axis(name, axis or 0, x.ndim), total


@operation()
def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """out[i] = x[0] + ... + x[i] along `axis`, in `dtype` as for `sum`. `include_initial` puts a 0 first."""
    x, axis, dtype = _cumulative("cumulative_sum", x, axis, dtype)
    return _running_sum(x, axis=axis, dtype=dtype, include_initial=bool(include_initial))


@operation()
def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """out[i] = x[0] · ... · x[i] along `axis`, in `dtype` as for `sum`. `include_initial` puts a 1 first."""
    x, axis, dtype = _cumulative("cumulative_prod", x, axis, dtype)
    return _running_product(x, axis=axis, dtype=dtype, include_initial=bool(include_initial))


@Op
def _running_product(x: Tensor, *, axis: int, dtype: DType, include_initial: bool) -> Tensor:
    return _scan(x, axis=axis, reduction="multiply", dtype=dtype, include_initial=include_initial)


def _products_before(x: Tensor, axis: int) -> Tensor:
    return part(_running_product(x, axis=axis, dtype=x.dtype, include_initial=True), axis, slice(-1))


def _running_product_gradient(grad: Tensor, x: Tensor, axis: int, include_initial: bool) -> Tensor:
    """The product before each element, times r[i] = grad[i] + x[i + 1] · r[i + 1]. No zero is divided by."""
    wide = cast(cast(x, grad.dtype), grad.dtype.arithmetic)
    terms = cast(part(grad, axis, slice(int(include_initial), None)), wide.dtype)
    later = _reversed_recurrence(part(wide, axis, slice(1, None)), terms, axis)
    return cast(_products_before(wide, axis) * later, x.dtype)


_running_product.derivatives(x=_running_product_gradient)


@Op
def _recurrence(factors: Tensor, terms: Tensor, *, axis: int) -> Tensor:
    """h[0] = terms[0], and h[i] = factors[i − 1] · h[i − 1] + terms[i], by odd-even reduction, in linear work."""
    if (length := terms.shape[axis]) < 2:
        return copy(terms)

    def alternate(x: Tensor, start: int, count: int) -> Tensor:
        return part(x, axis, slice(start, start + 2 * count, 2))

    pairs, others = length // 2, (length - 1) // 2
    into_odd = alternate(factors, 0, pairs)
    odd = _recurrence(
        part(into_odd, axis, slice(1, None)) * alternate(factors, 1, pairs - 1),
        into_odd * alternate(terms, 0, pairs) + alternate(terms, 1, pairs),
        axis=axis,
    )
    even = alternate(factors, 1, others) * part(odd, axis, slice(others)) + alternate(terms, 2, others)
    with_odd = insert(terms, odd, ranges=ranges_of(terms.shape, axis, slice(1, None, 2)))
    return insert(with_odd, even, ranges=ranges_of(terms.shape, axis, slice(2, None, 2)))


def _reversed_recurrence(factors: Tensor, terms: Tensor, axis: int) -> Tensor:
    """h[i] = factors[i] · h[i + 1] + terms[i]: the transpose of `_recurrence`."""
    return flip(_recurrence(flip(factors, axis=axis), flip(terms, axis=axis), axis=axis), axis=axis)


_recurrence.derivatives(
    factors=lambda grad, factors, out, axis: (
        part(_reversed_recurrence(factors, grad, axis), axis, slice(1, None)) * part(out, axis, slice(-1))
    ),
    terms=lambda grad, factors, axis: _reversed_recurrence(factors, grad, axis),
)


@Op
def _product_of_the_others(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """The prefix product times the suffix product: dividing the whole product by x would fail at a zero."""
    order = (*[axis for axis in range(x.ndim) if axis not in axes], *axes)
    moved, last = permute(cast(x, x.dtype.arithmetic), axes=order), x.ndim - len(axes)
    rows = reshape(moved, (*moved.shape[:last], math.prod(moved.shape[last:])))
    others = _products_before(rows, last) * flip(_products_before(flip(rows, axis=last), last), axis=last)
    return cast(permute(reshape(others, moved.shape), axes=inverse(order)), x.dtype)


product = reducer("multiply").derivatives(
    x=lambda grad, x, axes: spread(grad, x.shape, axes) * _product_of_the_others(x, axes=axes)
)


@Op
def _prod(x: Tensor, *, axes: tuple[int, ...], dtype: DType) -> Tensor:
    return product(cast(x, dtype), axes=axes)


@operation()
def prod(x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """Π x, in `dtype` as for `sum`."""
    x = as_tensor("prod", x)
    return reduction("prod", _prod, x, axis, keepdims, dtype=total_dtype("prod", x, dtype))


@operation()
def diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: TensorLike | None = None, append: TensorLike | None = None
) -> Tensor:
    """out[i] = x[i + 1] − x[i] along `axis`, taken `n` times, after joining `prepend` and `append` to x."""
    x, n = as_tensor("diff", x), as_integer("diff", "n", n)
    axis = as_axis("diff", axis, x.ndim)
    if n < 0:
        raise ArgumentError(f"diff: n is {n}, and must be zero or more")
    _, pieces = unify("diff", *[piece for piece in (prepend, x, append) if piece is not None])
    pieces = [piece if piece.ndim else broadcast(piece, with_length(x.shape, axis, 1)) for piece in pieces]
    return _diff(concat(pieces, axis=axis) if len(pieces) > 1 else x, axis=axis, n=n)


@Op
def _diff(x: Tensor, *, axis: int, n: int) -> Tensor:
    result = cast(reshape(x, x.shape), x.dtype.arithmetic)
    for _ in range(min(n, x.shape[axis])):
        later, earlier = part(result, axis, slice(1, None)), part(result, axis, slice(-1))
        result = later != earlier if x.dtype is bool_ else later - earlier
    return cast(result, x.dtype)
