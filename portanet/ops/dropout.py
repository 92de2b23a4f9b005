"""Dropout. Its mask is a function of a random key and each element's position, so a kernel can regenerate it."""

from math import ceil

import numpy as np

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import bool_, float32
from portanet.layout import Shape
from portanet.ops import counters
from portanet.ops.logic import where
from portanet.ops.primitives import cast
from portanet.ops.random import default_generator


def next_key(like: Tensor, p: float) -> Tensor | None:
    """The key of a new mask, from the default stream. None if p is 0 or 1, when nothing is random."""
    return default_generator._next_key(like.device) if 0 < p < 1 else None


def drop(x: Tensor, key: Tensor | None, p: float, mask_shape: Shape | None = None) -> Tensor:
    """With a `mask_shape` that broadcasts to that of `x`, elements are dropped together."""
    if key is None:
        return _dropout(x, literal(False, bool_, x.device), scale=1.0) if p else x
    return _dropout(x, _keep_mask(key, shape=mask_shape or x.shape, p=p), scale=1 / (1 - p))


def threshold(p: float) -> int:
    """The least random word that survives, or 2³² if none does. A mask compares its top 24 bits with a `float32`."""
    return ceil(float(np.float32(p)) * 2**24) << 8


@Op
def _keep_mask(key: Tensor, *, shape: Shape, p: float) -> Tensor:
    return counters.uniform(key, shape=shape, dtype=float32) >= p


@Op
def _dropout(x: Tensor, keep: Tensor, *, scale: float) -> Tensor:
    return cast(where(keep, cast(x, x.dtype.arithmetic) * scale, 0), x.dtype)


_dropout.derivatives(x=lambda grad, keep, scale: _dropout(grad, keep, scale=scale), keep=None)
