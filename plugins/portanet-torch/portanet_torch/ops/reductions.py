"""Reductions, scans and sorts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import portanet as pn
from portanet import Tensor
from portanet.nn import functional as F
from portanet_torch.results import Result
from portanet_torch.table import decomposition, direct, lowering
from portanet_torch.tensors import read, wrap


def with_an_axis(x: Tensor) -> Tensor:
    """PyTorch lets a 0-d tensor stand for one of length one."""
    return x if x.ndim else x[None]


def _axes(x: Tensor, dims: int | Sequence[int] | None) -> tuple[int, ...] | None:
    """No dims mean all of them."""
    return None if dims is None or not x.ndim else (dims,) if isinstance(dims, int) else tuple(dims) or None


def _taken_as(x: Tensor, result: Result) -> Tensor:
    return x if x.dtype is result.dtype.arithmetic else pn.astype(x, result.dtype)


for _reduce, _whole, _along in (
    (pn.sum, "sum", "sum.dim_IntList"),
    (pn.prod, "prod", "prod.dim_int"),
    (pn.mean, "mean", "mean.dim"),
):
    lowering(f"{_whole}.default")(lambda x, dtype, result, reduce=_reduce: reduce(_taken_as(x, result)))
    lowering(_along)(lambda x, dims, *_, result, reduce=_reduce: reduce(_taken_as(x, result), axis=_axes(x, dims)))

lowering("amax", "max.default")(lambda x, dims=None, keepdim=False: pn.max(x, axis=_axes(x, dims)))
lowering("amin", "min.default")(lambda x, dims=None, keepdim=False: pn.min(x, axis=_axes(x, dims)))
lowering("argmax")(lambda x, dim, keepdim: pn.argmax(with_an_axis(x), axis=dim))
lowering("argmin")(lambda x, dim, keepdim: pn.argmin(with_an_axis(x), axis=dim))
lowering("max.dim")(lambda x, dim, keepdim: [each(with_an_axis(x), axis=dim) for each in (pn.max, pn.argmax)])
lowering("min.dim")(lambda x, dim, keepdim: [each(with_an_axis(x), axis=dim) for each in (pn.min, pn.argmin)])
lowering("any")(lambda x, dims=None, keepdim=False: x != 0 if dims == [] else pn.any(x, axis=_axes(x, dims)))
lowering("all")(lambda x, dims=None, keepdim=False: x != 0 if dims == [] else pn.all(x, axis=_axes(x, dims)))
lowering("logsumexp")(lambda x, dims, keepdim, result: pn.logsumexp(_taken_as(x, result), axis=_axes(x, dims)))


@lowering("var.correction")
def _var(x: Tensor, dims: Sequence[int] | None, correction: float | None, keepdim: bool) -> Tensor:
    axes, wide = _axes(x, dims), pn.astype(x, x.dtype.arithmetic)
    count = x.size // max(pn.sum(x, axis=axes).size, 1)
    squares = pn.sum(pn.square(wide - pn.mean(wide, axis=axes, keepdims=True)), axis=axes)
    return squares / max(count - (1 if correction is None else correction), 0)


lowering("std.correction")(lambda *args: pn.sqrt(_var(*args)))
lowering("var_mean.correction")(lambda x, dims, *args: [_var(x, dims, *args), pn.mean(x, axis=_axes(x, dims))])
lowering("std_mean.correction")(lambda x, dims, *args: [pn.sqrt(_var(x, dims, *args)), pn.mean(x, axis=_axes(x, dims))])


@lowering("linalg_vector_norm")
def _vector_norm(x: Tensor, order: float, dims: Sequence[int] | None, *_: Any, result: Result) -> Tensor:
    return pn.linalg.vector_norm(_taken_as(x, result), axis=_axes(x, dims), ord=order)


lowering("_softmax")(lambda x, dim, _, result: F.softmax(with_an_axis(_taken_as(x, result)), dim))
lowering("_log_softmax")(lambda x, dim, _, result: F.log_softmax(with_an_axis(_taken_as(x, result)), dim))
lowering("cumsum")(lambda x, dim, _, result: pn.cumulative_sum(with_an_axis(_taken_as(x, result)), axis=dim))
lowering("cumprod")(lambda x, dim, _, result: pn.cumulative_prod(with_an_axis(_taken_as(x, result)), axis=dim))


def scanned(combine: Callable[..., Sequence[Tensor]], parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    """The Hillis-Steele scan. `combine(*earlier, *later)` must be associative."""
    parts, distance = [pn.moveaxis(with_an_axis(each), axis, 0) for each in parts], 1
    while distance < len(parts[0]):
        combined = combine(*[each[:-distance] for each in parts], *[each[distance:] for each in parts])
        parts = [pn.concat([old[:distance], new]) for old, new in zip(parts, combined, strict=True)]
        distance *= 2
    return [pn.moveaxis(each, 0, axis) for each in parts]


def positions_along(x: Tensor, axis: int) -> Tensor:
    return pn.broadcast_to(pn.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)), x.shape)


def _running_extreme(beats: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, int], list[Tensor]]:
    def combine(earlier: Tensor, earlier_at: Tensor, later: Tensor, later_at: Tensor) -> list[Tensor]:
        takes_later = beats(later, earlier) | (later != later)
        return [pn.where(takes_later, later, earlier), pn.where(takes_later, later_at, earlier_at)]

    return lambda x, dim: scanned(combine, [x, positions_along(with_an_axis(x), dim)], dim)


lowering("cummax")(_running_extreme(pn.greater_equal))
lowering("cummin")(_running_extreme(pn.less_equal))
lowering("logcumsumexp")(
    lambda x, dim: scanned(lambda a, b: [pn.logaddexp(a, b)], [pn.astype(x, x.dtype.arithmetic)], dim)[0]
)


@lowering("sort.stable")
def _sort(x: Tensor, stable: bool | None, dim: int, descending: bool) -> list[Tensor]:
    order = pn.argsort(with_an_axis(x), axis=dim, descending=descending)
    return [pn.take_along_axis(with_an_axis(x), order, axis=dim), order]


lowering("topk")(lambda x, k, dim, largest, _: pn.topk(with_an_axis(x), k, dim, largest))


def _median(x: Tensor, dim: int, skips_nan: bool) -> list[Tensor]:
    """The lower of the two middle elements. NaN sorts last."""
    ordered, order = _sort(x, True, dim, False)
    length = ordered.shape[dim]
    numbers = pn.sum(ordered == ordered, axis=dim, keepdims=True)
    at = pn.maximum(numbers - 1, 0) // 2 if skips_nan else pn.where(numbers < length, numbers, (length - 1) // 2)
    return [pn.take_along_axis(each, at, axis=dim) for each in (ordered, order)]


lowering("median.dim")(lambda x, dim, keepdim: _median(x, dim, skips_nan=False))
lowering("nanmedian.dim")(lambda x, dim, keepdim: _median(x, dim, skips_nan=True))
direct("median.default")(lambda x: x.flatten().median(0)[0] if x.numel() else x.new_full((), torch.nan))
direct("nanmedian.default")(lambda x: x.flatten().nanmedian(0)[0] if x.numel() else x.new_full((), torch.nan))


@lowering("kthvalue")
def _kth_value(x: Tensor, k: int, dim: int, keepdim: bool) -> list[Tensor]:
    return [pn.moveaxis(each, dim, 0)[k - 1] for each in _sort(x, True, dim, False)]


@lowering("mode")
def _mode(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The least of the commonest values, and the last place where it is."""
    ordered, order = _sort(x, True, dim, False)
    places = positions_along(ordered, dim)
    starts = pn.where(ordered != pn.roll(ordered, 1, axis=dim), places, 0)
    run_lengths = places - scanned(lambda a, b: [pn.maximum(a, b)], [starts], dim)[0]
    at = pn.argmax(run_lengths, axis=dim, keepdims=True)
    return [pn.take_along_axis(each, at, axis=dim) for each in (ordered, order)]


@lowering("searchsorted.Tensor")
def _search_sorted(rows: Tensor, x: Tensor, _: bool, right: bool, side: str | None, sorter: Tensor | None) -> Tensor:
    dtype = pn.result_type(rows, x)
    rows = pn.astype(rows if sorter is None else pn.take_along_axis(rows, sorter), dtype)

    def search(row: Tensor, wanted: Tensor) -> Tensor:
        return pn.searchsorted(row, pn.astype(wanted, dtype), side="right" if right or side == "right" else "left")

    if rows.ndim == 1 or not rows.size:
        return search(rows.reshape(-1), x)
    found: Tensor = pn.vmap(search)(rows.flatten(0, -2), x.flatten(0, -2))
    return found


@decomposition("searchsorted.Scalar")
def _search_for_a_number(rows: torch.Tensor, x: float, **options: Any) -> torch.Tensor:
    return torch.searchsorted(rows, torch.full((), x, dtype=torch.result_type(rows, x), device=rows.device), **options)


direct("bucketize")(lambda x, boundaries, **options: torch.searchsorted(boundaries, x, **options))
direct("equal")(lambda x, y: x.shape == y.shape and bool((x == y).all()))

# The shapes of these depend on values.


@direct("_unique2")
def _unique(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
    found = pn.unique_all(read(x))
    return wrap(found.values), wrap(found.inverse_indices), wrap(found.counts)


direct("_unique")(lambda x, *_: _unique(x)[:2])


@direct("unique_consecutive")
def _unique_consecutive(x: torch.Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    slices = x.flatten() if dim is None else x.movedim(dim, 0)
    differs = (slices != slices.roll(1, 0)).unsqueeze(-1).flatten(1).any(1)
    differs[:1] = True
    starts, groups = differs.nonzero()[:, 0], differs.cumsum(0) - 1
    values = slices[starts] if dim is None else slices[starts].movedim(0, dim)
    return (
        values,
        groups.view(x.shape) if dim is None else groups,
        starts.diff(append=starts.new_full((1,), len(slices))),
    )


@direct("unique_dim")
def _unique_slices(x: torch.Tensor, dim: int, *_: Any) -> tuple[torch.Tensor, ...]:
    """A radix sort, with the slices' elements as its digits."""
    order = torch.arange(x.shape[dim], device=x.device)
    for digits in reversed(x.movedim(dim, 0).unsqueeze(-1).flatten(1).unbind(1)):
        order = order[digits[order].argsort(stable=True)]
    values, groups, counts = _unique_consecutive(x.index_select(dim, order), dim=dim)
    return values, groups[order.argsort()], counts


@direct("bincount")
def _bincount(x: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> torch.Tensor:
    if x.ndim != 1 or x.is_floating_point() or (len(x) and x.min() < 0):
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(int(x.max()) + 1 if len(x) else 0, minlength)).index_add(0, x.long(), weights)


@lowering("histc")
def _histogram(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    x = pn.astype(x.reshape(-1), x.dtype.arithmetic if x.dtype.is_float else pn.float32)
    if low == high and x.size:
        margin = pn.astype(x.min() == x.max(), x.dtype)
        low, high = x.min() - margin, x.max() + margin
    chosen = pn.clip(pn.astype((x - low) * bins / (high - low), pn.int64), 0, bins - 1)
    return pn.scatter_add(pn.zeros(bins, dtype=pn.int64), chosen, pn.astype((x >= low) & (x <= high), pn.int64))
