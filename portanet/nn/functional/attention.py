"""Attention."""

from math import sqrt

from portanet.core.tensor import Tensor
from portanet.dtypes import bool_, int64, promote, uint32
from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.ops.attention import attend, weights
from portanet.ops.casting import stable_dtype
from portanet.ops.dropout import next_key
from portanet.ops.operands import as_real, common_shape, on_device_of, require, result_dtype, unify
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.primitives import broadcast, cast, reshape
from portanet.ops.views import fitted

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


@operation(compute="operands")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    query_start: Tensor | int | None = None,
    dropout_key: Tensor | None = None,
) -> Tensor:
    """softmax(scale · query·keyᵀ + attn_mask) · value, where `scale` is by default 1/√depth.

    `query` (..., heads, queries, depth), `key` (..., heads, keys, depth) and `value` (..., heads, keys, value_depth)
    give (..., heads, queries, value_depth). `attn_mask` broadcasts to (..., heads, queries, keys). Floats are added,
    and bools are true where a query may look. `is_causal` also hides the keys after number i from query i. A query that
    sees no key gives zeros. `enable_gqa` is grouped-query attention: adjacent query heads share a key and value head.

    With `is_causal`, `query_start` puts query i at key number `query_start` + i. It is an integer, or a tensor of them
    that broadcasts to (..., heads). As a tensor it lets one compiled step attend to the filled part of a key-value
    cache, however full it is. The rest of the cache must be finite.

    The softmax is computed in the `stable` slot. No score is kept for the backward pass, with or without dropout.
    `dropout_key`, two words of `uint32`, decides what is dropped. By default a new one is drawn.
    """
    dtype, (query, key, value) = unify(_NAME, query, key, value)
    require(_NAME, dtype, FLOATS)
    if not 0 <= as_real(_NAME, dropout_p) <= 1:
        raise ArgumentError(f"{_NAME}: dropout_p is {dropout_p}, and must be a probability from 0 to 1")
    if (
        min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise ShapeError(
            f"{_NAME}: a query of shape {query.shape}, a key of {key.shape} and a value of {value.shape} do not fit; "
            "pass (..., heads, queries, depth), (..., heads, keys, depth) and (..., heads, keys, value_depth)"
        )
    groups = _groups(query, key, value) if enable_gqa else 1
    shared = [(*each.shape[:-3], query.shape[-3]) if groups > 1 else each.shape[:-2] for each in (key, value)]
    batch = common_shape(_NAME, query.shape[:-2], *shared)
    mask = _mask(attn_mask, query, (*batch, query.shape[-2], key.shape[-2]))
    start = _start(query_start, query, batch, is_causal)

    # The heads that share a key get an axis of their own, along which that key is broadcast and never copied.
    split = (*batch[:-1], batch[-1] // groups, groups) if groups > 1 else batch
    query = reshape(broadcast(cast(query, dtype), batch + query.shape[-2:]), split + query.shape[-2:])
    key, value = (
        broadcast(cast(each, dtype)[..., None, :, :] if groups > 1 else cast(each, dtype), split + each.shape[-2:])
        for each in (key, value)
    )
    mask, start = (None if each is None else reshape(each, split + each.shape[-2:]) for each in (mask, start))
    p, settings = float(dropout_p), _settings(query, is_causal, scale)
    out = attend(query, key, value, mask, start, _dropout_key(dropout_key, query, p), p=p, **settings)[0]
    return reshape(out, batch + out.shape[-2:])


def attention_weights(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """The softmax inside `scaled_dot_product_attention`: (..., queries, keys), in the query's dtype."""
    mask = _mask(attn_mask, query, (*query.shape[:-1], key.shape[-2]))
    limits = [] if mask is None else [mask]
    return cast(weights(query, key, *limits, **_settings(query, is_causal, scale)), query.dtype)


def _settings(query: Tensor, is_causal: bool, scale: float | None) -> dict[str, object]:
    return {
        "scale": 1 / sqrt(query.shape[-1] or 1) if scale is None else float(as_real(_NAME, scale)),
        "is_causal": bool(is_causal),
        "working": promote(stable_dtype(query), query.dtype).arithmetic,
    }


def _dropout_key(given: Tensor | None, query: Tensor, p: float) -> Tensor | None:
    if given is None:
        return next_key(query, p)
    if not isinstance(given, Tensor) or (given.dtype, given.shape) != (uint32, (2,)):
        raise DTypeError(f"{_NAME}: a dropout_key is a tensor of two uint32 words, as from pn.randint")
    return given if 0 < p < 1 else None


def _groups(query: Tensor, key: Tensor, value: Tensor) -> int:
    heads, fewer = query.shape[-3], key.shape[-3]
    if fewer != value.shape[-3] or (heads != fewer and (not heads or not fewer or heads % fewer)):
        raise ShapeError(
            f"{_NAME}: {heads} query heads cannot be shared out among {fewer} key heads and {value.shape[-3]} value "
            "heads; the last two must be equal, and divide the first"
        )
    return heads // fewer if fewer else 1


def _start(start: Tensor | int | None, query: Tensor, batch: tuple[int, ...], is_causal: bool) -> Tensor | None:
    if start is None:
        return None
    if not is_causal:
        raise ArgumentError(f"{_NAME}: query_start moves the causal mask, and there is none; pass is_causal=True")
    if not (dtype := result_dtype([start])).is_integer:
        raise DTypeError(
            f"{_NAME}: a query_start of {dtype} is not a key's number; pass an integer, or a tensor of them"
        )
    start = cast(on_device_of(_NAME, query, start, int64), int64)
    return reshape(broadcast(start, fitted(f"{_NAME}: query_start", start, batch)), (*batch, 1, 1))


def _mask(mask: Tensor | None, query: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    if mask is None:
        return None
    mask = on_device_of(_NAME, query, mask, result_dtype([mask]))
    if mask.dtype is not bool_ and not mask.dtype.is_float:
        raise DTypeError(f"{_NAME}: a mask of {mask.dtype} is ambiguous; pass bools (true to attend) or floats to add")
    return broadcast(mask, fitted(f"{_NAME}: attn_mask", mask, shape))
