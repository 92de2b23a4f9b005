"""Reading and writing by tensors of indices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import portanet as pn
from portanet import Tensor
from portanet.nn import functional as F
from portanet_torch import calls
from portanet_torch.ops.reductions import positions_along, scanned, with_an_axis
from portanet_torch.ops.shared import pulled_back
from portanet_torch.table import Rule, decomposition, direct, find, lowering
from portanet_torch.tensors import DEVICE, read, wrap


def _not_negative(indices: Tensor, length: int) -> Tensor:
    """portanet would count a negative index from the end, so it is moved out of range."""
    return with_an_axis(pn.where(indices < 0, pn.astype(indices, pn.int64) - length, indices))


@lowering("index_select")
def _index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x = with_an_axis(x)
    return pn.take(x, _not_negative(indices, x.shape[dim]), axis=dim)


@lowering("gather")
def _gather(x: Tensor, dim: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    x = with_an_axis(x)
    indices = _not_negative(indices, x.shape[dim])
    reached = [slice(length) for length in indices.shape]
    reached[dim] = slice(None)
    return pn.take_along_axis(x[tuple(reached)], indices, axis=dim)


lowering("embedding")(lambda weight, indices, *_: F.embedding(indices, weight))


@lowering("embedding_dense_backward")
def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    indices, grad = indices.reshape(-1), grad.reshape(indices.size, grad.shape[-1])
    if by_frequency:
        grad = grad / pn.scatter_add(pn.zeros(rows), indices, pn.ones(indices.shape))[indices][:, None]
    table = pn.zeros((rows, grad.shape[1]), dtype=grad.dtype)
    skipped = None if padding < 0 else padding
    found: Tensor = pulled_back(lambda table: F.embedding(indices, table, skipped), grad, table)[0]
    return found


@direct("embedding_renorm_.default")
def _renormalize_rows(weight: torch.Tensor, indices: torch.Tensor, largest: float, p: float) -> torch.Tensor:
    rows = weight[indices]
    norms = torch.linalg.vector_norm(rows, p, -1, keepdim=True)
    return weight.index_put_((indices,), torch.where(norms > largest, rows * (largest / (norms + 1e-7)), rows))


# Scatters

_COMBINATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "prod": pn.multiply,
    "multiply": pn.multiply,
    "amax": pn.maximum,
    "amin": pn.minimum,
}


def _scatter(
    x: Tensor, dim: int, indices: Tensor, updates: Any, reduce: str | None = None, includes_x: bool = True
) -> Tensor:
    if not indices.size:
        return x
    x = with_an_axis(x)
    indices = _not_negative(indices, x.shape[dim])
    if isinstance(updates, Tensor):
        updates = with_an_axis(updates)[tuple([slice(length) for length in indices.shape])]
    else:
        updates = pn.astype(pn.full(indices.shape, updates, dtype=x.dtype if x.dtype.is_float else None), x.dtype)
    if reduce in ("add", "sum", "mean"):
        total = _added(x if includes_x else _scatter(x, dim, indices, 0), dim, indices, updates)
        if reduce != "mean":
            return total
        counts = pn.scatter_add(pn.full(x.shape, int(includes_x)), indices, 1, dim)
        return total / pn.maximum(counts, 1) if x.dtype.is_float else total // pn.maximum(counts, 1)
    if reduce is not None:
        indices, updates = _combined(_COMBINATIONS[reduce], dim, indices, updates)
        updates = _COMBINATIONS[reduce](_gather(x, dim, indices, False), updates) if includes_x else updates
    key = [positions_along(indices, axis) for axis in range(indices.ndim)]
    key[dim] = indices
    x[tuple(key)] = updates
    return x


def _added(x: Tensor, dim: int, indices: Tensor, updates: Tensor) -> Tensor:
    if x.dtype is pn.bool:
        return pn.scatter_add(pn.astype(x, pn.int32), indices, pn.astype(updates, pn.int32), dim) != 0
    return pn.scatter_add(x, indices, updates, dim)


def _combined(combine: Callable[[Tensor, Tensor], Tensor], dim: int, indices: Tensor, updates: Tensor) -> list[Tensor]:
    """A segmented scan. The last update for each index, the one that a scatter keeps, has all of them in it."""

    def within_a_segment(earlier_index: Tensor, earlier: Tensor, index: Tensor, later: Tensor) -> list[Tensor]:
        return [index, pn.where(earlier_index == index, combine(earlier, later), later)]

    order = pn.argsort(indices, axis=dim)
    return scanned(within_a_segment, [pn.take_along_axis(each, order, axis=dim) for each in (indices, updates)], dim)


lowering("scatter", "scatter_reduce")(_scatter)
lowering("scatter_add")(lambda x, dim, indices, updates: _scatter(x, dim, indices, updates, "add"))


def _by_slices(x: Tensor, dim: int, indices: Tensor, updates: Tensor, reduce: str, includes_x: bool = True) -> Tensor:
    updates = with_an_axis(updates)
    spread = pn.broadcast_to(indices.reshape(-1, *[1] * (updates.ndim - 1 - dim % updates.ndim)), updates.shape)
    return _scatter(x, dim, spread, updates, reduce, includes_x)


lowering("index_reduce")(_by_slices)
lowering("index_add")(
    lambda x, dim, at, y, alpha: _by_slices(x, dim, at, y if alpha == 1 else pn.astype(y * alpha, y.dtype), "add")
)

# Advanced indexing


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple([slice(None) if each is None else each for each in indices])


def _put(x: Tensor, indices: Sequence[Tensor | None], updates: Tensor, accumulate: bool) -> Tensor:
    updates, key = pn.astype(updates, x.dtype), _key(indices)
    if accumulate:
        places = pn.arange(x.size).reshape(x.shape)[key]
        while updates.ndim > places.ndim:
            updates = updates[0]
        return _added(x.reshape(-1), 0, places.reshape(-1), pn.broadcast_to(updates, places.shape).reshape(-1))
    x[key] = updates
    return x


_INDEX_PUT = find("index_put.default"), Rule("lowering", _put)
_index = calls.kernel(find("index.Tensor"), Rule("lowering", lambda x, indices: x[_key(indices)]))
_index_put, _index_put_in_place = calls.kernel(*_INDEX_PUT), calls.kernel(*_INDEX_PUT, in_place=True)


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _as_positions(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Indices may be on the host, and may be masks."""
    if x.is_cpu:
        raise RuntimeError(f"a tensor on the CPU cannot take indices that are on {DEVICE}; move them with .cpu()")
    found: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index) and index.shape != x.shape[len(found) :][: index.ndim]:
            raise IndexError(f"a mask of shape {tuple(index.shape)} does not fit axis {len(found)} of {tuple(x.shape)}")
        parts = index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
        found += [each if each is None else each.to(DEVICE) for each in parts]
    return found


@direct("index.Tensor", "_unsafe_index.Tensor")
def _indexed(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Any:
    return _index(x, _as_positions(x, indices))


def _writer(put: Callable[..., Any], fill: Callable[..., Any]) -> Callable[..., Any]:
    def write(
        x: torch.Tensor, indices: Any, updates: torch.Tensor, accumulate: bool = False, unsafe: bool = False
    ) -> Any:
        mask = indices[0]
        is_filling = len(indices) == 1 and _is_mask(mask) and updates.numel() == 1 and not accumulate
        if is_filling and mask.shape == x.shape[: mask.ndim]:  # the host need not wait for a count of the mask
            spread = mask.to(DEVICE, torch.bool).view((*mask.shape, *[1] * (x.ndim - mask.ndim)))
            return fill(x, spread, updates.view(()))
        return put(x, _as_positions(x, indices), updates, accumulate)

    return write


direct("index_put.default", "_unsafe_index_put.default")(_writer(_index_put, torch.Tensor.masked_fill))
direct("_index_put_impl_.default", "index_put_.default")(_writer(_index_put_in_place, torch.Tensor.masked_fill_))


@direct("nonzero")
def _nonzero(x: torch.Tensor) -> torch.Tensor:
    if not x.ndim:
        return x.new_empty((int(bool(x)), 0), dtype=torch.int64)
    return wrap(pn.stack(pn.nonzero(read(x)), axis=1))


@direct("nonzero_static")
def _nonzero_static(x: torch.Tensor, *, size: int, fill_value: int = -1) -> torch.Tensor:
    found = x.nonzero()[:size]
    return torch.cat([found, found.new_full((size - len(found), x.ndim), fill_value)])


@direct("masked_select")
def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@lowering("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (each.reshape(-1) for each in pn.broadcast_arrays(x, mask))
    # Rank 0 takes an element that is put in front, and a source that is too short is an index error.
    source, ranks = pn.concat([x[:1], source.reshape(-1)]), pn.cumulative_sum(mask)
    return pn.where(mask, source[ranks], x)


@direct("repeat_interleave.Tensor")
def _repeat_interleave(counts: torch.Tensor, *, output_size: int | None = None) -> torch.Tensor:
    if output_size is None and bool((counts < 0).any()):
        raise RuntimeError("repeats can not be negative")
    ends = counts.cumsum(0)
    places = torch.arange(int(counts.sum()) if output_size is None else output_size, device=DEVICE)
    return torch.searchsorted(ends, places, right=True).to(counts.dtype)


@decomposition("put.default")
def _put_flat(x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, accumulate: bool = False) -> torch.Tensor:
    return x.flatten().index_put((indices.flatten(),), updates.flatten(), accumulate).view(x.shape)


def _embedding_bag(
    weight: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    scales: torch.Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[torch.Tensor, ...]:
    """The bags, each index's bag, the bags' sizes, and for "max" the rows that won."""
    count, (_, width) = len(offsets) - has_last_offset, weight.shape
    places = torch.arange(len(indices), device=DEVICE)
    bags = torch.searchsorted(offsets.long(), places, right=True) - 1
    bags = torch.where(indices == padding, count, bags)  # one more bag takes what is left out
    rows = weight[indices] if scales is None else weight[indices] * scales[:, None]
    sizes = places.new_zeros(count + 1).index_add(0, bags, torch.ones_like(places))
    spread, zeros = bags[:, None].expand(-1, width), weight.new_zeros((count + 1, width))
    totals = zeros.scatter_reduce(0, spread, rows, ("sum", "mean", "amax")[mode], include_self=False)
    winners = sizes
    if mode == 2:
        candidates = torch.where(rows == totals[bags], places[:, None], len(indices))
        firsts = torch.full_like(zeros, len(indices), dtype=torch.int64).scatter_reduce(0, spread, candidates, "amin")
        winners = torch.cat([indices, indices.new_full((1,), -1)])[firsts]
    return totals[:count], bags, sizes[:count], winners[:count]


direct("_embedding_bag", "_embedding_bag_forward_only")(_embedding_bag)


@direct("_embedding_bag_backward")
def _embedding_bag_backward(
    grad: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    bags: torch.Tensor,
    sizes: torch.Tensor,
    winners: torch.Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: torch.Tensor | None,
    padding: int = -1,
) -> Any:
    if sparse:
        raise NotImplementedError("the portanet device has no sparse tensors; pass sparse=False")
    if mode == 2:
        return grad.new_zeros((rows, grad.shape[1])).scatter_add(0, winners.long().clamp(min=0), grad * (winners >= 0))
    shares = torch.nn.functional.pad(grad / sizes.clamp(min=1)[:, None] if mode == 1 else grad, (0, 0, 0, 1))[bags]
    shares = shares if scales is None else shares * scales[:, None]
    return torch.ops.aten.embedding_dense_backward(shares, indices, rows, padding, by_frequency)


@direct("_embedding_bag_per_sample_weights_backward")
def _embedding_bag_scales_backward(
    grad: torch.Tensor, weight: torch.Tensor, indices: torch.Tensor, _: Any, bags: torch.Tensor, *others: Any
) -> torch.Tensor:
    return (torch.nn.functional.pad(grad, (0, 0, 0, 1))[bags] * weight[indices]).sum(1)
