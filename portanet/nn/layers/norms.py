"""Normalization layers."""

import warnings
from collections.abc import Sequence
from typing import ClassVar

from portanet.core.dispatch import Op
from portanet.core.parameter import Parameter
from portanet.core.placement import DeviceLike
from portanet.core.tensor import Tensor
from portanet.dtypes import int64
from portanet.errors import PortanetWarning, ShapeError
from portanet.layout import Shape
from portanet.nn import functional as F
from portanet.nn import init
from portanet.nn.functional.norms import group_size
from portanet.nn.module import Module
from portanet.nn.unregistered import user_stacklevel
from portanet.ops.creation import ones, zeros
from portanet.ops.faults import no_fault
from portanet.ops.operands import as_shape, as_tensor

__all__: list[str] = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
]

_count_batch = Op(lambda count: count + no_fault(count.device), "batch_norm")


class _Norm(Module):
    """If `affine`, it has a weight that starts at one and, if also `bias`, a bias that starts at zero."""

    def __init__(self, shape: int | Shape, affine: bool, bias: bool, device: DeviceLike | None) -> None:
        shape = as_shape(type(self).__name__, shape)
        self.weight = Parameter(ones(shape, device=device)) if affine else None
        self.bias = Parameter(zeros(shape, device=device)) if affine and bias else None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(_Norm):
    """(x − mean) / √(variance + eps) · weight + bias, over the last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike | None = None,
    ) -> None:
        self.normalized_shape = as_shape("LayerNorm", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, bias, device)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}, "
            f"bias={self.bias is not None}"
        )


class RMSNorm(_Norm):
    """x / √(mean(x²) + eps) · weight, over the last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike | None = None,
    ) -> None:
        self.normalized_shape = as_shape("RMSNorm", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, False, device)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class GroupNorm(_Norm):
    """(x − mean) / √(variance + eps) · weight + bias, over each example's groups of adjacent channels.

    x is (batch, num_channels, ...).
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_channels, affine, bias, device)
        group_size("GroupNorm", num_channels, num_groups)
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return (
            f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}, "
            f"bias={self.bias is not None}"
        )


class _Tracking(_Norm):
    """A norm of each channel, which can keep running statistics."""

    _SHAPES: ClassVar[dict[int, str]]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, affine, bias, device)
        self.num_features, self.eps, self.momentum, self.affine = num_features, eps, momentum, affine
        self.track_running_stats = track_running_stats
        wide = self.precision.stable.arithmetic  # in half precision, a running average would stall
        buffers = {
            "running_mean": zeros(num_features, dtype=wide, device=device),
            "running_var": ones(num_features, dtype=wide, device=device),
            "num_batches_tracked": zeros((), dtype=int64, device=device),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)

    def reset_running_stats(self) -> None:
        for buffer, start in (self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0):
            if buffer is not None:
                init.constant_(buffer, start)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()

    def _checked(self, x: Tensor) -> Tensor:
        name = type(self).__name__
        x = as_tensor(name, x)
        if x.ndim not in self._SHAPES:
            raise ShapeError(
                f"{name}: the input has shape {x.shape}; reshape it to {' or '.join(self._SHAPES.values())}"
            )
        return x

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_Tracking):
    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if mean is not None and not self.training:
            return F.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)
        if mean is None or count is None or not self.track_running_stats:
            return F.batch_norm(x, None, None, self.weight, self.bias, training=True, eps=self.eps)
        momentum = 1 / (count + 1).astype(mean.dtype) if self.momentum is None else self.momentum
        y = F.batch_norm(x, mean, variance, self.weight, self.bias, True, momentum, self.eps)
        _count_batch.update([count])
        return y


class BatchNorm1d(_BatchNorm):
    """(x − mean) / √(variance + eps) · weight + bias, for each channel of (batch, channels[, length]).

    Training uses the batch's statistics, and moves the buffers `running_mean` and `running_var` toward them by
    `momentum`; if that is None, they are the plain average of all batches. `eval()` uses those buffers. Without
    `track_running_stats` there are none, and the batch's statistics are always used.
    """

    _SHAPES: ClassVar = {2: "(batch, channels)", 3: "(batch, channels, length)"}


class BatchNorm2d(_BatchNorm):
    """As `BatchNorm1d`, for each channel of (batch, channels, height, width)."""

    _SHAPES: ClassVar = {4: "(batch, channels, height, width)"}


class BatchNorm3d(_BatchNorm):
    """As `BatchNorm1d`, for each channel of (batch, channels, depth, height, width)."""

    _SHAPES: ClassVar = {5: "(batch, channels, depth, height, width)"}


class _InstanceNorm(_Tracking):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        batch = x if x.ndim == max(self._SHAPES) else x[None]
        if batch.shape[1] != self.num_features and self.weight is None and self.running_mean is None:
            warnings.warn(  # with no tensor for each channel it still works, and PyTorch allows it
                f"{type(self).__name__}: an input of shape {x.shape} has {batch.shape[1]} channels, but num_features "
                f"is {self.num_features}; build the layer for that many, or permute the input",
                PortanetWarning,
                stacklevel=user_stacklevel(),
            )
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        use_input_stats = self.training or not self.track_running_stats
        y = F.instance_norm(batch, *tensors, use_input_stats, self.momentum or 0.0, self.eps)
        return y if batch is x else y.reshape(x.shape)


class InstanceNorm1d(_InstanceNorm):
    """(x − mean) / √(variance + eps) · weight + bias, for each channel of each example of ([batch,] channels, length).

    With `track_running_stats`, training moves the buffers `running_mean` and `running_var` toward the examples' average
    statistics by `momentum`, or if that is None, not at all. `eval()` then uses those buffers.
    """

    _SHAPES: ClassVar = {3: "(batch, channels, length)", 2: "(channels, length)"}


class InstanceNorm2d(_InstanceNorm):
    """As `InstanceNorm1d`, for ([batch,] channels, height, width)."""

    _SHAPES: ClassVar = {4: "(batch, channels, height, width)", 3: "(channels, height, width)"}


class InstanceNorm3d(_InstanceNorm):
    """As `InstanceNorm1d`, for ([batch,] channels, depth, height, width)."""

    _SHAPES: ClassVar = {5: "(batch, channels, depth, height, width)", 4: "(channels, depth, height, width)"}
