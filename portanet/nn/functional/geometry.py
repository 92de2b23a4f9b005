"""Checks the arguments that convolution and pooling share."""

from collections.abc import Sequence
from typing import TypeAlias

from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError, ShapeError
from portanet.ops.operands import as_integers
from portanet.ops.primitives import reshape
from portanet.ops.windows import Stencil

Sizes: TypeAlias = int | Sequence[int]

_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def per_axis(name: str, what: str, sizes: Sizes, count: int, least: int = 1) -> tuple[int, ...]:
    """A number for each of `count` axes."""
    numbers = as_integers(name, what, sizes)
    if len(numbers) not in (1, count) or min(numbers) < least:
        several = f", or {count} of them" if count > 1 else ""
        raise ArgumentError(f"{name}: {what} is {sizes}, and must be a number from {least} up{several}")
    return numbers * (count // len(numbers))


def batched(name: str, x: Tensor, count: int) -> Tensor:
    """(batch, channels, *lengths), for an image of `count` axes that may come without a batch."""
    if x.ndim - count not in (1, 2) or 0 in x.shape[-count:]:
        raise ShapeError(
            f"{name}: the shape {x.shape} is not (batch, channels, {_AXES[count]}), or that without the batch, with "
            "something in each channel; reshape the input, as x[:, None] does to add a channel"
        )
    return reshape(x, (1,) * (count + 2 - x.ndim) + x.shape)


def as_given(result: Tensor, given: Tensor) -> Tensor:
    """`result` without its batch, if `given` had none."""
    return reshape(result, result.shape[-given.ndim :])


def stencil(
    name: str, length: int, taps: int, stride: int, dilation: int, padding: tuple[int, int], overhang: int = 0
) -> Stencil:
    """As many windows as fit in the padded axis, of which the last may hang over its end by up to `overhang`."""
    extent, room = (taps - 1) * dilation + 1, length + sum(padding)
    if extent > room + overhang:
        raise ShapeError(
            f"{name}: a window that spans {extent} does not fit in an axis of length {length} with padding "
            f"{padding[0]}; use a larger input, more padding or a smaller kernel"
        )
    return Stencil(length, (room + overhang - extent) // stride + 1, taps, stride, dilation, padding[0])
