"""The compiler's graph. Nodes are immutable, and trust their arguments: ops validate, promote and broadcast.

A computed node is always row-major. To keep another memory order, such as channels last, a builder here transposes the
operands into that order, computes, and returns the view that transposes back. So the passes see only one order.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portanet.compiler import node_ops as ops
from portanet.dtypes import DType, bool_, int32, int64
from portanet.engines.axis_specs import Sliding
from portanet.engines.faults import Fault
from portanet.engines.scalar import Constant, Reduction
from portanet.engines.specs import KernelSpec, identity
from portanet.layout import Axes, Layout, Shape, contiguous, dense, inverse

next_serial = itertools.count().__next__


class Site(NamedTuple):
    """Where a node was asked for."""

    layer: str = ""
    phase: int = 0
    """Zero in the forward pass, and higher in a backward pass. Nodes of different phases are never merged, nor is a
    large one fused into an earlier phase: either would keep in memory what a checkpoint means to recompute."""
    is_offloaded: bool = False
    """Whether the value is to wait in host memory for a later phase."""


NOWHERE = Site()


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op: ops.NodeOp
    dtype: DType
    layout: Layout
    inputs: tuple["Node", ...] = ()
    after: tuple["Node", ...] = ()
    """Effects that must happen first, though their values are not read."""
    site: Site = NOWHERE
    serial: int = field(default_factory=next_serial)
    """Grows with time, so sorting by it gives a topological order."""

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def base(self) -> "Node":
        return self.inputs[0] if isinstance(self.op, ops.ViewOp) else self

    @property
    def nbytes(self) -> int:
        return self.layout.size * self.dtype.itemsize

    @property
    def is_computed(self) -> bool:
        return isinstance(self.op, ops.Computed)

    @property
    def is_whole(self) -> bool:
        """Whether this is all of its base, in the order that it lies in: for a computed base, at most a reshape."""
        layout, base = self.layout, self.base.layout
        is_run = layout.offset == 0 and layout.is_contiguous and layout.size == base.size
        return is_run and base.is_dense and self.dtype is self.base.dtype


COPY = ops.ApplyOp("copy")
FAULT_WORD = Node(ops.InputOp(), int64, contiguous(()))


def given(dtype: DType, layout: Layout) -> Node:
    """An input. Its offset comes with its buffer at each run, so that slices of one tensor share a plan."""
    return Node(ops.InputOp(), dtype, Layout(layout.shape, layout.strides))


def scalar(dtype: DType) -> Node:
    return Node(ops.ScalarOp(), dtype, contiguous(()))


def constant(value: Any, dtype: DType, shape: Shape = ()) -> Node:
    number = Constant(dtype.arithmetic, np.asarray(value, dtype.arithmetic.numpy).tobytes())
    return broadcast(Node(number, dtype, contiguous(())), shape)


def iteration(number: int) -> Node:
    return Node(ops.IterationOp(np.int64(number)), int64, contiguous(()))


def undefined(dtype: DType, shape: Shape) -> Node:
    return broadcast(Node(ops.UndefinedOp(), dtype, contiguous(())), shape)


def index(length: int) -> Node:
    return Node(ops.IndexOp(), int64, contiguous((length,)))


def view(node: Node, layout: Layout) -> Node:
    """`layout` is relative to the node's base, as the node's own is."""
    base = node.base
    is_base = layout == base.layout and node.dtype is base.dtype
    return base if is_base else Node(ops.ViewOp(), node.dtype, layout, (base,))


def reinterpret(node: Node, dtype: DType, shape: Shape) -> Node:
    """The node's bytes as another dtype. An input whose elements keep their size is read where it lies.

    Anything else is copied first, so that it is rounded, is contiguous and starts its buffer.
    """
    if 0 in shape:
        return constant(0, dtype, shape)
    if isinstance(node.base.op, ops.InputOp) and dtype.itemsize == node.dtype.itemsize:
        return Node(ops.ViewOp(), dtype, node.layout, (node.base,))
    return Node(ops.ViewOp(), dtype, contiguous(shape), (copy(node),))


def broadcast(node: Node, shape: Shape) -> Node:
    return view(node, node.layout.broadcast(shape))


def permute(node: Node, axes: Axes) -> Node:
    layout = node.layout.permute(axes)
    return node if layout == node.layout else view(node, layout)


def order_of(*nodes: Node) -> Axes:
    """The order of axes in memory for a result of these nodes: that of the first with the most distinct elements."""
    layouts = [node.layout for node in nodes]
    return max(layouts, key=lambda each: prod(itertools.compress(each.shape, each.strides))).order


def apply(primitive: str, dtype: DType, *inputs: Node, after: tuple[Node, ...] = (), order: Axes | None = None) -> Node:
    """A scalar primitive, or "copy", on inputs of one shape."""
    return _pointwise(ops.ApplyOp(primitive), dtype, inputs, after, order)


def barrier(node: Node) -> Node:
    return _pointwise(ops.BarrierOp(), node.dtype, (node,))


def copy(node: Node, *, order: Axes | None = None) -> Node:
    """The same values with no gap, in row-major order unless another is given."""
    return apply("copy", node.dtype, node, order=order or tuple(range(len(node.shape))))


def arranged(node: Node, order: Axes) -> Node:
    """`copy`, unless the node already lies so."""
    return node if node.layout.permute(order).is_contiguous else copy(node, order=order)


def check(holds: Node, value: Node, fault: Fault, after: tuple[Node, ...]) -> Node:
    """`value` where `holds`, and elsewhere zero and `fault`."""
    code = constant(fault.code, int32, value.shape)
    return _computed(ops.CheckOp(), int64, value.shape, (holds, value, code), after)


def no_fault(after: tuple[Node, ...]) -> Node:
    return apply("equal", bool_, FAULT_WORD, constant(0, int64), after=after)


def reduce(reduction: Reduction, node: Node, axes: Axes) -> Node:
    kept = [axis for axis in range(len(node.shape)) if axis not in axes]
    if 0 in node.shape:
        return constant(identity(reduction, node.dtype), node.dtype, tuple([node.shape[axis] for axis in kept]))
    node = _folded(node)
    order = order_of(node)
    kept_order = tuple([kept.index(axis) for axis in order if axis in kept])
    shape = tuple([node.shape[axis] for axis in order if axis in kept])
    op = ops.ReduceOp(reduction, tuple([place for place, axis in enumerate(order) if axis in axes]))
    return permute(_computed(op, node.dtype, shape, (permute(node, order),)), inverse(kept_order))


def matmul(a: Node, b: Node, *, row_axes: int = 1, depth_axes: int = 1, padding: ops.Padding | None = None) -> Node:
    """(*batch, *rows, *depth) by (*batch, *depth, *columns). The result has one axis of rows, and one of columns."""
    rows_at, depth_at = len(a.shape) - depth_axes - row_axes, len(a.shape) - depth_axes
    rows, depth, columns = a.shape[rows_at:depth_at], a.shape[depth_at:], b.shape[rows_at + depth_axes :]
    shape = (*a.shape[:rows_at], prod(rows), prod(columns))
    if 0 in depth:
        return constant(0, a.dtype, shape)
    return _computed(ops.MatmulOp(rows, depth, columns, padding), a.dtype, shape, (in_memory(a), in_memory(b)))


def quantized_matmul(a: Node, blocks: Node, width: int, quantization: ops.Quantization) -> Node:
    """A matrix by one that has `width` weights in each row of `blocks`, or by its transpose."""
    rows, depth = a.shape
    columns = blocks.shape[0] if quantization.blocks_along_depth else width
    op = ops.MatmulOp((rows,), (depth,), (columns,), None, quantization)
    return _computed(op, a.dtype, (rows, columns), (in_memory(a), in_memory(blocks)))


def winograd(images: Node, b: Node, *, windows: Shape, padding: Shape, is_gradient: bool) -> Node:
    """The product of a `WinogradSpec`."""
    form = ops.Winograd(images.shape[-4:], windows, padding, is_gradient)
    places, taps = (form.images[0], *windows), (3, 3, form.images[-1])
    rows, depth = (taps, places) if is_gradient else (places, taps)
    op = ops.MatmulOp(rows, depth, b.shape[-1:], None, convolution=form)
    return _computed(op, b.dtype, (*b.shape[:-4], prod(rows), b.shape[-1]), (in_memory(images), in_memory(b)))


def depthwise(images: Node, b: Node, *, down: Sliding, across: Sliding, band: int | None) -> Node:
    """The sums of a `DepthwiseSpec`, in the arithmetic dtype."""
    *batch, count, _, _, channels = images.shape
    rows, depth = (count, down.windows, across.windows), (down.taps, across.taps)
    if band:
        rows, depth = (-(-count * down.windows // band), *depth), (band, across.windows)
    op = ops.MatmulOp(rows, depth, (channels,), None, convolution=ops.Depthwise(images.shape[-4:], down, across, band))
    return _computed(op, images.dtype.arithmetic, (*batch, prod(rows), channels), (in_memory(images), in_memory(b)))


def gather(source: Node, indices: Node, axis: int) -> Node:
    return _computed(ops.GatherOp(axis), source.dtype, indices.shape, (in_memory(source), in_memory(indices)))


def scatter(target: Node, indices: Node, updates: Node, axis: int, *, accumulate: bool) -> Node:
    """A copy of `target` with `updates` written, or added, at `indices` along `axis`."""
    if 0 in updates.shape:
        return target
    inputs = (_folded(target), in_memory(indices), in_memory(updates))
    return _computed(ops.ScatterOp(axis, accumulate), target.dtype, target.shape, inputs)


def insert(target: Node, updates: Node, locate: Callable[[Layout], Layout], order: Axes) -> Node:
    """A copy of `target` that lies in `order`, with `updates` written at `locate(layout of that copy)`."""
    if 0 in updates.shape:
        return target
    place = locate(dense(target.shape, order))
    inputs = permute(_folded(target), order), permute(_folded(updates), place.order)
    op = ops.InsertOp(place.permute(place.order))
    return permute(_computed(op, target.dtype, inputs[0].shape, inputs), inverse(order))


def adjoining(pieces: Sequence[Node], axis: int) -> Node | None:
    """The view of which the pieces are the consecutive slices along `axis`, if there is one."""
    first, lengths = pieces[0].layout, [piece.shape[axis] for piece in pieces]
    if len(pieces) < 2 or any(piece.base is not pieces[0].base or not piece.layout.size for piece in pieces):
        return None
    shape, strides = list(first.shape), list(first.strides)
    shape[axis], strides[axis] = sum(lengths), (pieces[1].layout.offset - first.offset) // lengths[0]
    whole, ranges = Layout(tuple(shape), tuple(strides), first.offset), list(map(range, shape))
    for piece, end in zip(pieces, itertools.accumulate(lengths), strict=True):
        ranges[axis] = range(end - piece.shape[axis], end)
        if piece.layout != whole.select(ranges) or piece.dtype is not pieces[0].dtype:
            return None
    return view(pieces[0], whole)


def kernel(
    build: Callable[..., KernelSpec],
    inputs: Sequence[Node],
    results: Sequence[tuple[DType, Layout]],
    parts: Sequence[Layout] = (),
) -> list[Node]:
    """The results of a `KernelOp`. Each one's layout may order its axes in any way, but is dense and not empty."""
    (dtype, layout), *further = results
    op = ops.KernelOp(build, tuple(results), tuple(parts))
    first = Node(op, dtype, contiguous(layout.shape), tuple(map(in_memory, inputs)))
    others = [
        Node(ops.ResultOp(at), dtype, contiguous(each.shape), (first,)) for at, (dtype, each) in enumerate(further, 1)
    ]
    return [view(node, layout) for node, (_, layout) in zip((first, *others), results, strict=True)]


def loop(op: ops.LoopOp, inputs: Sequence[Node], after: tuple[Node, ...]) -> tuple[Node, list[Node]]:
    """The loop's node, and its results: the last carries, then the stacks."""
    anchor = Node(op, bool_, contiguous(()), tuple(inputs), after)

    def result(position: int, output: Node) -> Node:
        shape, order = output.shape, output.layout.order
        if position >= op.carries:
            shape, order = (len(op.steps), *shape), (0, *[axis + 1 for axis in order])
        if 0 in shape:
            return constant(0, output.dtype, shape)
        return view(Node(ops.ResultOp(position), output.dtype, contiguous(shape), (anchor,)), dense(shape, order))

    return anchor, [result(position, output) for position, output in enumerate(op.outputs)]


def host_call(
    function: Callable[..., NDArray[Any]], dtype: DType, shape: Shape, *inputs: Node, after: tuple[Node, ...]
) -> Node:
    """An effect: at each run, `function` gets what fills an array with each input. Its result is uploaded."""
    whole = tuple(in_memory(node if node.is_whole else copy(node)) for node in inputs)
    return Node(ops.HostCallOp(function), dtype, contiguous(shape), whole, after)


def in_memory(node: Node) -> Node:
    """The same values, from a base that has a buffer."""
    base = node.base
    if not isinstance(base.op, ops.Immediate):
        return node
    if isinstance(base.op, ops.UndefinedOp) or 0 in base.shape:
        base = constant(0, base.dtype)
    return view(Node(COPY, base.dtype, base.layout, (base,)), node.layout)


def _pointwise(
    op: ops.Pointwise, dtype: DType, inputs: Sequence[Node], after: tuple[Node, ...] = (), order: Axes | None = None
) -> Node:
    inputs = tuple(map(_folded, inputs))
    order = order_of(*inputs) if order is None else order
    inputs = tuple([permute(each, order) for each in inputs])
    return permute(_computed(op, dtype, inputs[0].shape, inputs, after), inverse(order))


def _computed(
    op: ops.Computed, dtype: DType, shape: Shape, inputs: tuple[Node, ...], after: tuple[Node, ...] = ()
) -> Node:
    if prod(shape) == 0:  # so that engines never see an empty launch
        return view(constant(0, dtype), contiguous(shape))
    return Node(op, dtype, contiguous(shape), inputs, after)


def _folded(node: Node) -> Node:
    """Constant propagation: a buffer that was filled with one number reads as that number."""
    base = node.base
    if base.op == COPY and base.dtype is node.dtype and isinstance(base.inputs[0].base.op, Constant | ops.ScalarOp):
        return broadcast(base.inputs[0].base, node.shape)
    return node
