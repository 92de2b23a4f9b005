"""Convolution, pooling, norms, resampling and recurrent cells, with their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, repeat
from math import ceil
from typing import Any

import torch

import portanet as pn
from portanet import Tensor
from portanet.nn import functional as F
from portanet_torch.calls import Result
from portanet_torch.table import decomposition, direct, find, lowering
from portanet_torch.tensors import read, wrap

aten = torch.ops.aten


def _pulled_back(function: Callable[..., Tensor], grad: Tensor, *operands: Tensor) -> Any:
    """The compiler drops whatever part of the forward pass the gradients do not need."""
    out, pullback = pn.vjp(function, *operands)
    return pullback(pn.astype(grad, out.dtype).reshape(out.shape))


def _per_axis(setting: Sequence[int]) -> Any:
    return setting[0] if len(setting) == 1 else tuple(setting)


@lowering("convolution")
def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    if any(each.dtype is not x.dtype for each in (weight, bias) if each is not None):
        raise RuntimeError(f"a convolution's input of {x.dtype} and its weights of {weight.dtype} must have one dtype")
    stride, padding, dilation = map(_per_axis, (stride, padding, dilation))
    if is_transposed:
        transposed = getattr(F, f"conv_transpose{x.ndim - 2}d")
        return transposed(x, weight, bias, stride, padding, _per_axis(output_padding), groups, dilation)
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


@lowering("convolution_backward")
def _convolve_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *settings: Any) -> list[Tensor]:
    gradients = _pulled_back(lambda x, weight: _convolve(x, weight, None, *settings[:-1]), grad, x, weight)
    return [*gradients, grad.sum((0, *range(2, grad.ndim)))]


def _average_pool(x: Tensor, size: Any, stride: Any, padding: Any, *options: Any, axes: int) -> Any:
    return getattr(F, f"avg_pool{axes}d")(x, *map(_per_axis, (size, stride or size, padding)), *options)


def _add_pooling(axes: int) -> None:
    def adaptive(x: Tensor, size: Sequence[int]) -> Any:
        return getattr(F, f"adaptive_avg_pool{axes}d")(x, tuple(size))

    lowering(f"avg_pool{axes}d")(lambda *args: _average_pool(*args, axes=axes))
    lowering(f"avg_pool{axes}d_backward")(
        lambda grad, x, *args: _pulled_back(lambda x: _average_pool(x, *args, axes=axes), grad, x)[0]
    )
    lowering(f"_adaptive_avg_pool{axes}d")(adaptive)
    lowering(f"_adaptive_avg_pool{axes}d_backward")(
        lambda grad, x: _pulled_back(lambda x: adaptive(x, grad.shape[-axes:]), grad, x)[0]
    )

    @decomposition(f"max_pool{axes}d_with_indices_backward", f"adaptive_max_pool{axes}d_backward")
    def to_the_winners(grad: torch.Tensor, x: torch.Tensor, *others: Any) -> torch.Tensor:
        winners, planes = others[-1].flatten(-axes), torch.zeros_like(x).flatten(-axes)
        return planes.scatter_add(-1, winners, grad.flatten(-axes)).view(x.shape)

    @lowering(f"adaptive_max_pool{axes}d")
    def adaptive_maximum(x: Tensor, size: Sequence[int]) -> list[Tensor]:
        def taps(length: int, count: int) -> Tensor:
            starts, ends = pn.arange(count) * length // count, -(pn.arange(1, count + 1) * -length // count)
            return pn.minimum(starts[:, None] + pn.arange(-(-length // count) + 1), ends[:, None] - 1)

        return _largest(x, list(map(taps, x.shape[-axes:], size)))

    @lowering(f"max_pool{axes}d_with_indices")
    def maximum(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, _: bool, result: Result) -> list[Tensor]:
        def taps(length: int, count: int, size: int, stride: int, padding: int, dilation: int) -> Tensor:
            starts = pn.arange(count)[:, None] * stride - padding
            places, first = starts + pn.arange(size) * dilation, pn.where(starts < 0, starts % dilation, starts)
            return pn.where((places < 0) | (places >= length), pn.minimum(first, length - 1), places)

        settings = [list(each) * (axes // len(each)) for each in (size, stride or size, padding, dilation)]
        return _largest(x, list(map(taps, x.shape[-axes:], result.shape[-axes:], *settings)))


def _largest(x: Tensor, taps: Sequence[Tensor]) -> list[Tensor]:
    """Each window's maximum and its place in the plane. `taps` has the positions (windows, size) along each axis."""
    places = pn.zeros((1, 1), dtype=pn.int64)
    for length, along in zip(x.shape[-len(taps) :], taps, strict=True):
        places = places[:, None, :, None] * length + along[None, :, None, :]
        places = places.flatten(2).flatten(0, 1)
    windows = pn.take(x.flatten(-len(taps)), places, axis=-1)
    winners = pn.argmax(windows, axis=-1, keepdims=True)
    return [windows.max(-1), pn.take_along_axis(pn.broadcast_to(places, windows.shape), winners)]


_add_pooling(2)
_add_pooling(3)

# Norms. PyTorch's decompositions fuse into portanet's row kernels.


@direct("native_batch_norm", "_native_batch_norm_legit.default")
def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float) -> Any:
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    if not training:
        out = aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)[0]
        return out, x.new_empty(0), x.new_empty(0)
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, training, momentum, eps
    )
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return tuple(results)


@lowering("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def _batch_norm_in_evaluation(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *settings: float) -> Any:
    out = F.batch_norm(x, mean, variance, weight, bias, False, *settings)
    return chain([out], repeat(None))  # the statistics of the batch are for training


direct("_batch_norm_with_update")(
    lambda x, *args: (*_batch_norm(x, *args[:4], True, *args[4:]), x.new_empty(0, dtype=torch.uint8))
)

for _name in (
    "native_layer_norm",
    "native_group_norm",
    "_native_batch_norm_legit_functional",
    "_batch_norm_with_update_functional",
    "_safe_softmax",
):
    decomposition(_name)(torch._decomp.decomposition_table[find(_name)])

# Resampling. Its gradients come from differentiating PyTorch's decompositions in portanet.


def _add_resampling_backward(name: str) -> None:
    @lowering(f"{name}_backward")
    def backward(grad: Tensor, size: Any, input_shape: Any, *options: Any) -> Any:
        def resample(x: Tensor) -> Tensor:
            return read(find(name)(wrap(x.copy()), size, *options))

        return _pulled_back(resample, grad, pn.zeros(input_shape, dtype=grad.dtype))[0]


for _name in "linear1d", "bilinear2d", "bicubic2d", "trilinear3d", "nearest1d", "nearest2d", "nearest3d":
    _add_resampling_backward(f"upsample_{_name}")
for _axes in 1, 2, 3:
    _add_resampling_backward(f"_upsample_nearest_exact{_axes}d")


def _antialiased(x: Tensor, size: Sequence[int], align_corners: bool, *factors: float | None, radius: int) -> Tensor:
    """Pillow's resampling: a triangle or a cubic, stretched by the step when it shrinks, with its weights normalized."""
    for axis, count, factor in zip((2, 3), size, factors, strict=True):
        length = x.shape[axis]
        step = (length - 1) / max(count - 1, 1) * (count > 1) if align_corners else 1 / factor if factor else length / count
        stretch = max(step, 1)
        centres = (pn.arange(count, dtype=x.dtype.arithmetic)[:, None] + 0.5) * step
        taps = pn.floor(centres - radius * stretch + 0.5) + pn.arange(2 * ceil(radius * stretch) + 1)
        t = abs(taps - centres + 0.5) / stretch
        curve = 1 - t if radius == 1 else pn.where(t < 1, (1.5 * t - 2.5) * t * t + 1, (((5 - t) * t - 8) * t + 4) / 2)
        weights = pn.where((t < radius) & (taps >= 0) & (taps < length), curve, 0)
        taken = pn.take(x, pn.astype(pn.clip(taps, 0, length - 1), pn.int64), axis=axis)
        x = (taken * (weights / weights.sum(1, keepdims=True)).reshape(*taps.shape, *[1] * (3 - axis))).sum(axis + 1)
    return x


for _name, _radius in ("_upsample_bilinear2d_aa", 1), ("_upsample_bicubic2d_aa", 2):
    lowering(_name)(partial(_antialiased, radius=_radius))
    _add_resampling_backward(_name)


@lowering("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    settings: Any = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return F.grid_sample(x, grid, *settings, align_corners)


@lowering("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(grad: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> Any:
    return _pulled_back(lambda x, grid: _grid_sample(x, grid, *settings[:-1]), grad, x, grid)


# Recurrent cells. The workspace that PyTorch keeps for the backward pass holds the gates.


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return pn.astype(x, x.dtype.arithmetic) if bias is None else pn.astype(x, x.dtype.arithmetic) + bias


@lowering("_thnn_fused_lstm_cell")
def _lstm_cell(from_x: Tensor, from_h: Tensor, c: Tensor, x_bias: Any, h_bias: Any) -> list[Tensor]:
    i, f, g, o = pn.split(_biased(from_x, x_bias) + _biased(from_h, h_bias), 4, axis=1)
    i, f, g, o = F.sigmoid(i), F.sigmoid(f), pn.tanh(g), F.sigmoid(o)
    new_c = f * c + i * g
    return [o * pn.tanh(new_c), new_c, pn.concat([i, f, g, o], axis=1)]


@lowering("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(grad_h: Any, grad_c: Any, c: Tensor, new_c: Tensor, gates: Tensor, has_bias: bool) -> list[Tensor]:
    (i, f, g, o), squashed = pn.split(gates, 4, axis=1), pn.tanh(new_c)
    grad_h = 0 if grad_h is None else grad_h
    total = grad_h * o * (1 - squashed * squashed) + (0 if grad_c is None else grad_c)
    parts = [total * g * i * (1 - i), total * c * f * (1 - f), total * i * (1 - g * g), grad_h * squashed * o * (1 - o)]
    grad_gates = pn.concat(parts, axis=1)
    return [grad_gates, total * f, grad_gates.sum(0)]


@direct("_thnn_fused_gru_cell")
def _gru_cell(from_x: Any, from_h: Any, h: Any, x_bias: Any = None, h_bias: Any = None) -> tuple[Any, Any]:
    x_r, x_z, x_n = (from_x if x_bias is None else from_x + x_bias).chunk(3, 1)
    h_r, h_z, h_n = (from_h if h_bias is None else from_h + h_bias).chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = x_n.addcmul(r, h_n).tanh()
    return n.lerp(h, z), torch.cat([r, z, n, h, h_n], 1)


@direct("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Any, workspace: Any, has_bias: bool) -> tuple[Any, ...]:
    r, z, n, h, h_n = workspace.chunk(5, 1)
    grad_n = aten.tanh_backward(grad * (1 - z), n)
    gates = [aten.sigmoid_backward(grad_n * h_n, r), aten.sigmoid_backward(grad * (h - n), z)]
    grad_x, grad_h = torch.cat([*gates, grad_n], 1), torch.cat([*gates, grad_n * r], 1)
    return grad_x, grad_h, grad * z, *[each.sum(0) if has_bias else None for each in (grad_x, grad_h)]
