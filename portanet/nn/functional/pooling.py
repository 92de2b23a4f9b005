"""Pooling of (batch, channels, ...), or of that without the batch. The stride is by default the kernel's size."""

from collections.abc import Sequence

from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError
from portanet.nn.functional.geometry import Sizes, as_given, batched, per_axis, stencil
from portanet.ops import pooling
from portanet.ops.adaptive_pooling import uneven_average_pool
from portanet.ops.operands import as_tensor, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS, NUMBERS
from portanet.ops.windows import Stencil, Stencils

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]


@operation()
def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` along the last axis."""
    return _max_pool("max_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode)


@operation()
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """y[n, c, p] = max input[n, c, p·stride + i·dilation − padding] over the taps i, or NaN if one is.

    The lengths are `conv2d`'s; `ceil_mode` rounds them up. Of ties, the first gets the gradient.
    """
    return _max_pool("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode)


@operation()
def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` along the last three axes of (batch, channels, depth, height, width)."""
    return _max_pool("max_pool3d", 3, input, kernel_size, stride, padding, dilation, ceil_mode)


@operation()
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`avg_pool2d` along the last axis."""
    return _average_pool("avg_pool1d", 1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


@operation()
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """y[n, c, p] = the mean of input[n, c, p·stride + i − padding] over the taps i.

    The lengths are `max_pool2d`'s. Padding counts as zeros, or unless `count_include_pad`, does not count.
    """
    return _average_pool(
        "avg_pool2d", 2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@operation()
def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d` along the last three axes of (batch, channels, depth, height, width)."""
    return _average_pool(
        "avg_pool3d", 3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@operation()
def adaptive_avg_pool1d(input: Tensor, output_size: Sizes) -> Tensor:
    """`adaptive_avg_pool2d` along the last axis."""
    return _adaptive_pool("adaptive_avg_pool1d", 1, input, output_size)


@operation()
def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of `output_size` windows: of n along a length l, number t runs from ⌊t·l / n⌋ up to ⌈(t + 1)·l / n⌉.

    A size of None keeps that length.
    """
    return _adaptive_pool("adaptive_avg_pool2d", 2, input, output_size)


@operation()
def adaptive_avg_pool3d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """`adaptive_avg_pool2d` along the last three axes of (batch, channels, depth, height, width)."""
    return _adaptive_pool("adaptive_avg_pool3d", 3, input, output_size)


def _max_pool(
    name: str, count: int, input: Tensor, taps: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> Tensor:
    x = _images(name, count, input, NUMBERS)
    return as_given(pooling.max_pool(x, stencils=_stencils(name, x, taps, stride, padding, dilation, ceil)), input)


def _average_pool(
    name: str,
    count: int,
    input: Tensor,
    taps: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    x = _images(name, count, input, FLOATS)
    if divisor == 0:
        raise ArgumentError(f"{name}: divisor_override is 0; pass another number, or None for the mean")
    stencils = _stencils(name, x, taps, stride, padding, 1, ceil)
    return as_given(pooling.average_pool(x, stencils=stencils, counts_padding=counts_padding, divisor=divisor), input)


def _adaptive_pool(name: str, count: int, input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    x = _images(name, count, input, FLOATS)
    lengths = x.shape[2:]
    given: Sizes = (
        [lengths[axis % count] if size is None else size for axis, size in enumerate(output_size)]
        if isinstance(output_size, Sequence)
        else output_size
    )
    sizes = per_axis(name, "output_size", given, count)
    if any(length % size for length, size in zip(lengths, sizes, strict=True)):
        return as_given(uneven_average_pool(x, sizes=sizes), input)
    stencils = [
        Stencil(length, size, length // size, length // size) for length, size in zip(lengths, sizes, strict=True)
    ]
    return as_given(pooling.average_pool(x, stencils=tuple(stencils), counts_padding=True, divisor=None), input)


def _images(name: str, count: int, input: Tensor, kinds: Sequence[str]) -> Tensor:
    x = as_tensor(name, input)
    require(name, x.dtype, kinds)
    return batched(name, x, count)


def _stencils(
    name: str, x: Tensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> Stencils:
    count = x.ndim - 2
    sizes = per_axis(name, "kernel_size", kernel_size, count)
    strides = sizes if stride is None else per_axis(name, "stride", stride, count)
    dilations, margins = per_axis(name, "dilation", dilation, count), per_axis(name, "padding", padding, count, least=0)
    stencils = []
    for length, taps, step, spacing, margin in zip(x.shape[2:], sizes, strides, dilations, margins, strict=True):
        if margin > taps // 2:
            raise ArgumentError(f"{name}: padding is {padding}, and must be at most half of the kernel, {kernel_size}")
        whole = stencil(name, length, taps, step, spacing, (margin, margin), overhang=step - 1 if ceil else 0)
        starts_outside = (whole.windows - 1) * step >= length + margin
        stencils.append(whole._replace(windows=whole.windows - starts_outside))
    return tuple(stencils)
