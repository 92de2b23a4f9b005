"""Joining, flipping and padding. Views are PyTorch's own business, and reach this device only as strides."""

from collections.abc import Sequence
from typing import Any

import portanet as pn
from portanet import Tensor
from portanet_torch.ops.shared import pulled_back
from portanet_torch.results import Result
from portanet_torch.table import lowering


@lowering("cat")
def _concatenate(parts: Sequence[Tensor], dim: int, result: Result) -> Tensor:
    return pn.concat([pn.astype(each, result.dtype) for each in parts if each.size], axis=dim)


lowering("stack")(lambda parts, dim, result: pn.stack([pn.astype(each, result.dtype) for each in parts], axis=dim))
lowering("flip")(lambda x, dims: pn.flip(x, axis=tuple(dims)) if x.ndim else x)
lowering("repeat")(lambda x, counts: pn.tile(x, tuple(counts)))
lowering("tril")(lambda x, diagonal: pn.tril(x, k=diagonal))
lowering("triu")(lambda x, diagonal: pn.triu(x, k=diagonal))
lowering("eye")(lambda *args, result: pn.eye(*result.shape, dtype=result.dtype))


def _padded(x: Tensor, amounts: Sequence[int], mode: Any, **options: Any) -> Tensor:
    """`amounts` has a pair for each of the last axes, the last first. A negative one cuts."""
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    padded = pn.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], mode, **options) if pairs else x
    return padded[tuple([slice(max(-before, 0), min(after, 0) or None) for before, after in pairs])]


@lowering("constant_pad_nd")
def _pad_with_a_constant(x: Tensor, amounts: Sequence[int], value: float) -> Tensor:
    fill = value if x.dtype.is_float else bool(value) if x.dtype is pn.bool else int(value)
    return _padded(x, amounts, "constant", constant_values=fill)


for _kind, _mode in ("reflection", "reflect"), ("replication", "edge"):
    _names = [f"{_kind}_pad{axes}d" for axes in (1, 2, 3)]
    lowering(*_names)(lambda x, amounts, mode=_mode: _padded(x, amounts, mode))
    lowering(*[f"{name}_backward" for name in _names])(
        lambda grad, x, amounts, mode=_mode: pulled_back(lambda x: _padded(x, amounts, mode), grad, x)[0]
    )


@lowering("slice_backward")
def _slice_backward(grad: Tensor, shape: Sequence[int], dim: int, *limits: int) -> Tensor:
    whole = pn.zeros(shape, dtype=grad.dtype)
    whole[(*[slice(None)] * (dim % len(shape)), slice(*limits))] = grad
    return whole


@lowering("select_backward")
def _select_backward(grad: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    whole = pn.zeros(shape, dtype=grad.dtype)
    whole[(*[slice(None)] * (dim % len(shape)), index)] = grad
    return whole
