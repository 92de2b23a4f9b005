"""Matrix products."""

from collections.abc import Sequence
from math import prod
from operator import mul
from typing import NamedTuple

from portanet.compiler import nodes
from portanet.compiler.node_ops import Padding
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Like, Op, Primitive
from portanet.core.tensor import Tensor, TensorLike
from portanet.dtypes import DType
from portanet.engines.optional_specs import Bound, ContractionSpec
from portanet.errors import ShapeError
from portanet.layout import Axes, Layout, Shape, Strides, reach
from portanet.ops.operands import common_shape, require, unify
from portanet.ops.operation import operation
from portanet.ops.pointwise import NUMBERS
from portanet.ops.primitives import broadcast, cast, copy, merge_examples, reshape

_product = Primitive(nodes.matmul).derivatives(
    a=lambda grad, b, like: _laid_out_like(like, grad, b.mT),
    b=lambda grad, a, like: _laid_out_like(like, a.mT, grad),
)


@_product.batching
def _multiply_examples(a: Tensor, b: Tensor, *, mapped: tuple[bool, bool]) -> Tensor:
    """A matrix that the examples share makes one tall product, whose gradient needs no sum over them."""
    if not mapped[1] and b.ndim == 2:
        return reshape(_product(merge_examples(a), b), (*a.shape[:2], b.shape[1]))
    if not mapped[0] and a.ndim == 2:
        return reshape(_product(merge_examples(b.mT), a.mT), (len(b), b.shape[2], len(a))).mT
    batch = (a if mapped[0] else b).shape[:-2]
    a, b = broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:])
    return copy(a * b) if a.shape[-1] == 1 else _product(a, b)  # outer products fuse with what reads them


class Windows(NamedTuple):
    """An array of `shape` whose point p is the image's element at `starts[i]` + dot(p, `steps[i]`) on axis i."""

    shape: Shape
    starts: tuple[int, ...]
    steps: tuple[Strides, ...]

    def permute(self, axes: Axes) -> "Windows":
        def reordered(each: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([each[axis] for axis in axes])

        return Windows(reordered(self.shape), self.starts, tuple(map(reordered, self.steps)))


_contraction = Primitive(nodes.matmul, "contraction").batched_as_it_is()


def contract(a: Tensor, b: Tensor, *, row_axes: int, depth_axes: int) -> Tensor:
    """(*batch, *rows, *depth) by (*batch, *depth, *columns), as (*batch, rows, columns). It has no derivative.

    For an engine without `ContractionSpec`, the operands are copied into matrices: for a convolution, im2col.
    """
    if ContractionSpec in a.device.info.optional_families:
        return _contraction(a, b, row_axes=row_axes, depth_axes=depth_axes)
    rows_at, depth_at = a.ndim - depth_axes - row_axes, a.ndim - depth_axes
    batch, rows, depth = a.shape[:rows_at], prod(a.shape[rows_at:depth_at]), prod(a.shape[depth_at:])
    columns = prod(b.shape[rows_at + depth_axes :])
    return _contraction(reshape(a, (*batch, rows, depth)), reshape(b, (*batch, depth, columns)))


@Primitive
def contract_padded(image: Node, b: Node, *, windows: Windows, row_axes: int, depth_axes: int) -> Node:
    """`contract` with the windows of a zero-padded image, for an engine that has `PaddedContractionSpec`."""
    image = nodes.in_memory(image)
    strides = [_dot(image.layout.strides, steps) for steps in zip(*windows.steps, strict=True)]
    places = zip(windows.starts, windows.steps, image.shape, strict=True)
    bounds = [
        Bound(start, steps, length)
        for start, steps, length in places
        if start < 0 or start + reach(windows.shape, steps) >= length
    ]
    shift = _dot(image.layout.strides, windows.starts)
    padding, offset = (Padding(shift, tuple(bounds)), 0) if bounds else (None, shift)
    a = nodes.view(image, Layout(windows.shape, tuple(strides), image.layout.offset + offset))
    return nodes.matmul(a, b, row_axes=row_axes, depth_axes=depth_axes, padding=padding)


@contract_padded.batching
def _contract_examples(image: Tensor, b: Tensor, *, windows: Windows, row_axes: int, depth_axes: int) -> Tensor:
    steps = (int(len(image) > 1), *(0,) * len(windows.shape)), *[(0, *each) for each in windows.steps]
    windows = Windows((len(image), *windows.shape), (0, *windows.starts), steps)
    return contract_padded(image, b, windows=windows, row_axes=row_axes, depth_axes=depth_axes)


def _dot(strides: Strides, steps: Sequence[int]) -> int:
    return sum(map(mul, strides, steps))


def _laid_out_like(operand: Like, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, transposed in memory if the operand is, so that the gradient of W in `x @ W.T` is contiguous."""
    row_step, column_step = operand.layout.strides[-2:]
    return _product(right.mT, left.mT).mT if row_step == 1 and column_step > 1 else _product(left, right)


@operation(compute="operands")
def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 @ x2: (..., m, k) by (..., k, n) gives (..., m, n), and the leading axes broadcast.

    A vector counts as one row on the left, or one column on the right, and that axis is dropped.
    """
    dtype, (a, b) = unify("matmul", x1, x2)
    require("matmul", dtype, NUMBERS)
    return _matmul(a, b, dtype=dtype)


@Op
def _matmul(a: Tensor, b: Tensor, *, dtype: DType) -> Tensor:
    if not (a.ndim and b.ndim):
        raise ShapeError(f"matmul: the shapes {a.shape} and {b.shape} include a 0-d one; multiply by a number with *")
    depth, other_depth = a.shape[-1], b.shape[-2 if b.ndim > 1 else 0]
    if depth != other_depth:
        raise ShapeError(
            f"matmul: cannot multiply {a.shape} by {b.shape}, since the first has {depth} columns and the second "
            f"{other_depth} rows; transpose or reshape one so that they match"
        )
    batch = common_shape("matmul", a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    a, b = cast(a, dtype), cast(b, dtype)
    if b.ndim <= 2:  # one tall product beats a batch of short ones, and its gradient needs no sum over the batch
        a, b = reshape(a, (prod(a.shape[:-1]), depth)), reshape(b, (depth, prod(columns)))
    else:
        a, b = broadcast(a, (*batch, prod(rows), depth)), broadcast(b, (*batch, depth, *columns))
    return reshape(_product(a, b), (*batch, *rows, *columns))
