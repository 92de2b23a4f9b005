"""Attention, with every score written out."""

from typing import Any

import numpy as np

from portanet.reference import Array


def attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    query_start: Array | int = 0,
) -> Any:
    if enable_gqa:
        key, value = (np.repeat(each, query.shape[-3] // each.shape[-3], axis=-3) for each in (key, value))
    scores = np.einsum("...qd,...kd->...qk", query, key) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + (np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask)
    if is_causal:
        queries, keys = np.indices(scores.shape[-2:])
        scores = np.where(keys <= queries + np.asarray(query_start)[..., None, None], scores, -np.inf)
    logarithms = scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True, initial=-np.inf)
    return np.einsum("...qk,...kv->...qv", np.where(scores == -np.inf, 0, np.exp(logarithms)), value)
