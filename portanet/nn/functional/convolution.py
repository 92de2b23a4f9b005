"""Convolutions. As in PyTorch they are cross-correlations, and an input may come without its batch axis."""

from collections.abc import Sequence

from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError, ShapeError
from portanet.nn.functional.geometry import Sizes, as_given, batched, per_axis, stencil
from portanet.ops.convolution import convolve, convolve_transposed
from portanet.ops.operands import require, unify
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.primitives import cast, zero
from portanet.ops.windows import Stencil

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


@operation(compute="operands")
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` along one axis: (batch, in, length) with a weight (out, in / groups, taps)."""
    return _convolution("conv1d", 1, input, weight, bias, stride, padding, dilation, groups)


@operation(compute="operands")
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """y[n, o, p] = bias[o] + Σ weight[o, c, i] · input[n, c, p·stride + i·dilation − padding], over taps i and the
    channels c of o's group, with zeros outside the input.

    (batch, in, height, width) with a weight (out, in / groups, taps down, taps across) gives (batch, out, ...), where a
    length becomes ⌊(length + 2·padding − dilation·(taps − 1) − 1) / stride⌋ + 1. `padding` may be "valid" or "same".

    On a CPU, wide 3×3 convolutions go by Winograd's algorithm, whose rounding differs: see docs/precision.md.
    """
    return _convolution("conv2d", 2, input, weight, bias, stride, padding, dilation, groups)


@operation(compute="operands")
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` along three axes: (batch, in, depth, height, width) with a weight (out, in / groups, *taps)."""
    return _convolution("conv3d", 3, input, weight, bias, stride, padding, dilation, groups)


@operation(compute="operands")
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`conv_transpose2d` along one axis: (batch, in, length) with a weight (in, out / groups, taps)."""
    return _transposed("conv_transpose1d", 1, input, weight, bias, stride, padding, output_padding, groups, dilation)


@operation(compute="operands")
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`: weight[c, o, i] · input[n, c, p] is added at y[n, o, p·stride + i·dilation − padding].

    (batch, in, height, width) with a weight (in, out / groups, taps down, taps across) gives (batch, out, ...), where a
    length becomes (length − 1)·stride − 2·padding + dilation·(taps − 1) + 1 + output_padding.
    """
    return _transposed("conv_transpose2d", 2, input, weight, bias, stride, padding, output_padding, groups, dilation)


@operation(compute="operands")
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`conv_transpose2d` along three axes: (batch, in, depth, height, width) and a weight (in, out / groups, *taps)."""
    return _transposed("conv_transpose3d", 3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def margins(
    name: str, padding: Sizes | str, taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> list[tuple[int, int]]:
    """The padding before and after each axis."""
    if not isinstance(padding, str):
        return [(each, each) for each in per_axis(name, "padding", padding, len(taps), least=0)]
    if padding not in ("valid", "same") or (padding == "same" and max(strides) > 1):
        raise ArgumentError(f"{name}: padding is {padding!r}; use numbers, 'valid', or with a stride of 1, 'same'")
    totals = [(size - 1) * dilation * (padding == "same") for size, dilation in zip(taps, dilations, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _convolution(
    name: str,
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    x, weight, bias = _operands(name, count, input, weight, bias, groups, is_transposed=False)
    strides, dilations = per_axis(name, "stride", stride, count), per_axis(name, "dilation", dilation, count)
    taps = weight.shape[2:]
    axes = zip(x.shape[2:], taps, strides, dilations, margins(name, padding, taps, strides, dilations), strict=True)
    return as_given(
        convolve(x, weight, bias, stencils=tuple([stencil(name, *axis) for axis in axes]), groups=groups), input
    )


def _transposed(
    name: str,
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    y, weight, bias = _operands(name, count, input, weight, bias, groups, is_transposed=True)
    strides, dilations = per_axis(name, "stride", stride, count), per_axis(name, "dilation", dilation, count)
    cuts, extras = (
        per_axis(name, "padding", padding, count, 0),
        per_axis(name, "output_padding", output_padding, count, 0),
    )
    stencils = []
    for axis, extra in enumerate(extras):
        uncut = Stencil(0, y.shape[2 + axis], weight.shape[2 + axis], strides[axis], dilations[axis], cuts[axis])
        if extra >= max(uncut.stride, uncut.dilation):
            raise ArgumentError(f"{name}: output_padding is {output_padding}, and must be under the stride or dilation")
        if (length := uncut.span - 2 * uncut.before + extra) < 1:
            raise ShapeError(f"{name}: a padding of {padding} cuts away all that an input of {input.shape} gives")
        stencils.append(uncut._replace(length=length))
    return as_given(convolve_transposed(y, weight, bias, stencils=tuple(stencils), groups=groups), input)


def _operands(
    name: str, count: int, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *, is_transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, (x, weight, *biases) = unify(name, input, weight, *([] if bias is None else [bias]))
    require(name, dtype, FLOATS)
    x, (groups,) = batched(name, x, count), per_axis(name, "groups", groups, 1)
    form = "(in, out / groups, *kernel)" if is_transposed else "(out, in / groups, *kernel)"
    if weight.ndim != count + 2 or weight.shape[0] % groups or 0 in weight.shape[2:]:
        raise ShapeError(f"{name}: the weight's shape {weight.shape} is not {form} with groups={groups}")
    channels, features = (weight.shape[1] * groups, weight.shape[0])[:: -1 if is_transposed else 1]
    if x.shape[1] != channels:
        raise ShapeError(
            f"{name}: an input of shape {input.shape} has {x.shape[1]} channels, and a weight of {weight.shape}, which "
            f"is {form}, takes {channels}; put the channels straight after the batch, with permute"
        )
    bias = biases[0] if biases else zero(weight, (features,))
    if bias.shape != (features,):
        raise ShapeError(f"{name}: a bias of shape {bias.shape} does not fit {features} output channels")
    return cast(x, dtype), cast(weight, dtype), cast(bias, dtype)
