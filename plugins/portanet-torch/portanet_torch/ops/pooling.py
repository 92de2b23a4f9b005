"""Pooling in two and three dimensions, and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch

import portanet as pn
from portanet import Tensor
from portanet.nn import functional as F
from portanet_torch.ops.shared import per_axis, pulled_back
from portanet_torch.results import Result
from portanet_torch.table import decomposition, lowering


def _average_pool(x: Tensor, size: Any, stride: Any, padding: Any, *options: Any, axes: int) -> Any:
    return getattr(F, f"avg_pool{axes}d")(x, *map(per_axis, (size, stride or size, padding)), *options)


def _add_pooling(axes: int) -> None:
    def adaptive(x: Tensor, size: Sequence[int]) -> Any:
        return getattr(F, f"adaptive_avg_pool{axes}d")(x, tuple(size))

    lowering(f"avg_pool{axes}d")(lambda *args: _average_pool(*args, axes=axes))
    lowering(f"avg_pool{axes}d_backward")(
        lambda grad, x, *args: pulled_back(lambda x: _average_pool(x, *args, axes=axes), grad, x)[0]
    )
    lowering(f"_adaptive_avg_pool{axes}d")(adaptive)
    lowering(f"_adaptive_avg_pool{axes}d_backward")(
        lambda grad, x: pulled_back(lambda x: adaptive(x, grad.shape[-axes:]), grad, x)[0]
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
    def maximum(
        x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, _: bool, result: Result
    ) -> list[Tensor]:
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
