"""Causal self-attention, with or without a key-value (KV) cache of earlier tokens."""

from typing import NamedTuple

import portanet as pn
from portanet.nn import functional as F
from portanet.ops.gathering import checked, put_at
from portanet.ops.writes import overwrite


class LayerCache(NamedTuple):
    """One layer's keys and values, each (batch, heads, capacity, depth). The shape is fixed, so nothing recompiles."""

    keys: pn.Tensor
    values: pn.Tensor


def split_heads(x: pn.Tensor, depth: int) -> pn.Tensor:
    """(batch, length, heads · depth) as (batch, heads, length, depth)."""
    batch, length, width = x.shape
    return x.reshape(batch, length, width // depth, depth).swapaxes(1, 2)


def attend(
    query: pn.Tensor,
    key: pn.Tensor,
    value: pn.Tensor,
    positions: pn.Tensor,
    cache: LayerCache | None,
    dropout: float,
    scale: float | None = None,
    window: int | None = None,
) -> pn.Tensor:
    """Each token's attention to itself and those before it, from (batch, heads, length, depth) to (batch, length, ·).

    With a cache, the keys and values are written into it at `positions`, and the tokens also see what lies before.
    Those are (length,), or where each text has its own, (batch, length). A token sees at most `window` tokens.
    """
    start, places = None, pn.arange(query.shape[2], device=query.device)
    if cache is not None:
        _write(cache.keys, key, positions)
        _write(cache.values, value, positions)
        key, value, places = cache.keys, cache.values, positions if positions.ndim == 1 else positions[:, None]
        start = places[..., 0]
    is_near = None
    if window is not None and window < key.shape[2]:
        is_near = pn.arange(key.shape[2], device=key.device) > places[..., None] - window
    mixed = F.scaled_dot_product_attention(
        query, key, value, is_near, dropout, is_causal=True, scale=scale, enable_gqa=True, query_start=start
    )
    return mixed.swapaxes(1, 2).flatten(2)


def _write(table: pn.Tensor, new: pn.Tensor, positions: pn.Tensor) -> None:
    if positions.ndim == 1:
        table[:, :, positions] = new
    else:  # indexing by two arrays would rearrange the whole table
        places = checked(positions, name="the cache", length=table.shape[2])[:, None, :, None]
        overwrite(table, put_at, pn.broadcast_to(places, new.shape), new.astype(table.dtype), axis=2)
