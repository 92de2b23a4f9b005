"""Convolution layers."""

import math
from typing import ClassVar, Literal

from portanet.core.parameter import Parameter
from portanet.core.placement import DeviceLike
from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError
from portanet.nn import functional as F
from portanet.nn import init
from portanet.nn.functional.convolution import margins
from portanet.nn.functional.geometry import Sizes, per_axis
from portanet.nn.module import Module
from portanet.ops.convolution import weight_order
from portanet.ops.creation import zeros
from portanet.ops.joining import pad
from portanet.ops.primitives import arranged

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

_PAD_MODES: dict[str, Literal["reflect", "edge", "wrap"]] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


class _Filters(Module):
    """The weight and the bias start uniform in ±1/√n, where n is the size of the weight after its first axis."""

    _axes: ClassVar[int]
    _is_transposed: ClassVar[bool] = False
    padding: tuple[int, ...] | str

    def _build(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
        bias: bool,
        device: DeviceLike | None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"{type(self).__name__}: groups is {groups}, and must divide both in_channels, {in_channels}, and "
                f"out_channels, {out_channels}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.stride, self.dilation = self._per_axis("stride", stride), self._per_axis("dilation", dilation)
        whole, shared = (in_channels, out_channels) if self._is_transposed else (out_channels, in_channels)
        weight = zeros((whole, shared // groups, *self.kernel_size), device=device)
        self.weight = Parameter(arranged(weight, weight_order(weight.ndim)))
        self.bias = Parameter(zeros(out_channels, device=device)) if bias else None
        self.reset_parameters()

    def _per_axis(self, what: str, sizes: Sizes, least: int = 1) -> tuple[int, ...]:
        return per_axis(type(self).__name__, what, sizes, self._axes, least)

    def reset_parameters(self) -> None:
        init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None and (fan := math.prod(self.weight.shape[1:])):
            init.uniform_(self.bias, -1 / math.sqrt(fan), 1 / math.sqrt(fan))

    def extra_repr(self) -> str:
        usual = {"padding": (0,) * self._axes, "dilation": (1,) * self._axes, "output_padding": (0,) * self._axes}
        settings = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"]
        for name, default in (usual | {"groups": 1, "bias": True, "padding_mode": "zeros"}).items():
            value = self.bias is not None if name == "bias" else getattr(self, name, default)
            settings += [f"{name}={value}"] if value != default else []
        return ", ".join(settings)


class _Conv(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
    ) -> None:
        if padding_mode not in ("zeros", *_PAD_MODES):
            raise ArgumentError(
                f"{type(self).__name__}: padding_mode is {padding_mode!r}; use zeros, {', '.join(_PAD_MODES)}"
            )
        self._build(in_channels, out_channels, kernel_size, stride, dilation, groups, bias, device)
        self.padding = padding if isinstance(padding, str) else self._per_axis("padding", padding, least=0)
        self.padding_mode = padding_mode
        self._margins()  # to refuse a bad padding now

    def _margins(self) -> list[tuple[int, int]]:
        return margins(type(self).__name__, self.padding, self.kernel_size, self.stride, self.dilation)

    def forward(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            x = pad(x, [(0, 0)] * (x.ndim - self._axes) + self._margins(), _PAD_MODES[self.padding_mode])
            padding = "valid"
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self._axes - 1]
        return convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """From (batch, in_channels, length) to (batch, out_channels, windows). See `functional.conv2d`."""

    _axes = 1


class Conv2d(_Conv):
    """From (batch, in_channels, height, width) to (batch, out_channels, ...). See `functional.conv2d`."""

    _axes = 2


class Conv3d(_Conv):
    """From (batch, in_channels, depth, height, width) to (batch, out_channels, ...). See `functional.conv2d`."""

    _axes = 3


class _ConvTranspose(_Filters):
    _is_transposed = True
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
    ) -> None:
        if padding_mode != "zeros":
            raise ArgumentError(f"{type(self).__name__}: padding_mode is {padding_mode!r}, and can only be 'zeros'")
        self._build(in_channels, out_channels, kernel_size, stride, dilation, groups, bias, device)
        self.padding = self._per_axis("padding", padding, least=0)
        self.output_padding = self._per_axis("output_padding", output_padding, least=0)

    def forward(self, x: Tensor, output_size: Sizes | None = None) -> Tensor:
        """`output_size` picks one of the sizes that a convolution would bring to that of `x`."""
        extra = self.output_padding if output_size is None else self._padding_for(x, output_size)
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[self._axes - 1]
        return convolve(x, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)

    def _padding_for(self, x: Tensor, output_size: Sizes) -> tuple[int, ...]:
        sizes = self._per_axis(
            "output_size", output_size if isinstance(output_size, int) else output_size[-self._axes :]
        )
        axes = zip(x.shape[-self._axes :], self.stride, self.padding, self.dilation, self.kernel_size, strict=False)
        least = [
            (length - 1) * stride - 2 * cut + dilation * (taps - 1) + 1 for length, stride, cut, dilation, taps in axes
        ]
        extra = tuple([size - smallest for size, smallest in zip(sizes, least, strict=False)])
        if not all(0 <= each < stride for each, stride in zip(extra, self.stride, strict=False)):
            raise ArgumentError(
                f"{type(self).__name__}: an input of shape {x.shape} cannot give the output_size {output_size}; use "
                f"{tuple(least)}, or up to the stride less one more"
            )
        return extra


class ConvTranspose1d(_ConvTranspose):
    """From (batch, in_channels, length) to (batch, out_channels, ...). See `functional.conv_transpose2d`."""

    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    """From (batch, in_channels, height, width) to (batch, out_channels, ...). See `functional.conv_transpose2d`."""

    _axes = 2


class ConvTranspose3d(_ConvTranspose):
    """From (batch, in_channels, depth, height, width) to (batch, out_channels, ...). See `ConvTranspose2d`."""

    _axes = 3
