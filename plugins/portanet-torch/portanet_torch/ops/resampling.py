"""Resizing and sampling images. Gradients come from differentiating the forward pass in portanet."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import Any

import portanet as pn
from portanet import Tensor
from portanet.nn import functional as F
from portanet_torch.ops.shared import pulled_back
from portanet_torch.table import find, lowering
from portanet_torch.tensors import read, wrap


def _add_resampling_backward(name: str) -> None:
    @lowering(f"{name}_backward")
    def backward(grad: Tensor, size: Any, input_shape: Any, *options: Any) -> Any:
        def resample(x: Tensor) -> Tensor:
            return read(find(name)(wrap(x.copy()), size, *options))

        return pulled_back(resample, grad, pn.zeros(input_shape, dtype=grad.dtype))[0]


for _name in "linear1d", "bilinear2d", "bicubic2d", "trilinear3d", "nearest1d", "nearest2d", "nearest3d":
    _add_resampling_backward(f"upsample_{_name}")
for _axes in 1, 2, 3:
    _add_resampling_backward(f"_upsample_nearest_exact{_axes}d")


def _antialiased(x: Tensor, size: Sequence[int], align_corners: bool, *factors: float | None, radius: int) -> Tensor:
    """Pillow's resampling: a triangle or a cubic, stretched by the step if it shrinks, and normalized."""
    is_float, x = x.dtype.is_float, pn.astype(x, x.dtype.arithmetic if x.dtype.is_float else pn.float32)
    for axis, count, factor in zip((2, 3), size, factors, strict=True):
        length = x.shape[axis]
        step = (
            (length - 1) / max(count - 1, 1) * (count > 1)
            if align_corners
            else 1 / factor
            if factor
            else length / count
        )
        stretch = max(step, 1)
        centres = (pn.arange(count, dtype=x.dtype.arithmetic)[:, None] + 0.5) * step
        taps = pn.floor(centres - radius * stretch + 0.5) + pn.arange(2 * ceil(radius * stretch) + 1)
        t = abs(taps - centres + 0.5) / stretch
        curve = 1 - t if radius == 1 else pn.where(t < 1, (1.5 * t - 2.5) * t * t + 1, (((5 - t) * t - 8) * t + 4) / 2)
        weights = pn.where((t < radius) & (taps >= 0) & (taps < length), curve, 0)
        taken = pn.take(x, pn.astype(pn.clip(taps, 0, length - 1), pn.int64), axis=axis)
        x = (taken * (weights / weights.sum(1, keepdims=True)).reshape(*taps.shape, *[1] * (3 - axis))).sum(axis + 1)
    return x if is_float else pn.round(x)


for _name, _radius in ("_upsample_bilinear2d_aa", 1), ("_upsample_bicubic2d_aa", 2):
    lowering(_name)(partial(_antialiased, radius=_radius))
    _add_resampling_backward(_name)


@lowering("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes: Any = "bilinear", "nearest", "bicubic"
    paddings: Any = "zeros", "border", "reflection"
    return F.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


@lowering("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(grad: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> Any:
    return pulled_back(lambda x, grid: _grid_sample(x, grid, *settings[:-1]), grad, x, grid)
