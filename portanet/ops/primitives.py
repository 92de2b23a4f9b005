"""The ops that rearrange, convert and add up. They are each other's derivatives, so they stand together.

They trust their arguments: the public ops that call them check those.
"""

from collections.abc import Hashable

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Like, Op, Primitive, View
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.core.values import Traced, unbatched
from portanet.dtypes import DType, int64
from portanet.engines.device import Device
from portanet.engines.scalar import Reduction
from portanet.layout import Axes, Layout, Shape, inverse

Ranges = tuple[range, ...]


def after_examples(axes: Axes) -> Axes:
    """One example's axes, as those of a batch."""
    return tuple([axis + 1 for axis in axes])


def examples_first(order: Axes | None) -> Axes | None:
    """One example's order of axes, as that of a batch."""
    return None if order is None else (0, *after_examples(order))


copy = Primitive(nodes.copy).derivatives(x=lambda grad: grad)
copy.batching(lambda x, order=None: copy(x, order=examples_first(order)))


def arranged(x: Tensor, order: Axes) -> Tensor:
    """`x` with no gap, and its axes in `order` from the slowest in memory to the fastest."""
    return x if x._live()._value.layout.permute(order).is_contiguous else copy(x, order=order)


def order_of(x: Tensor) -> Axes:
    return x._live()._value.layout.order


@Primitive
def _cast(x: Node, *, dtype: DType) -> Node:
    return nodes.apply("cast", dtype, x)


_cast.derivatives(x=lambda grad, like: cast(grad, like.dtype)).batched_as_it_is()


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else _cast(x, dtype=dtype)


@Primitive
def barrier(x: Node) -> Node:
    """`x`, hidden from common subexpression elimination. Kernels then recompute a cheap value and do not store it."""
    return nodes.barrier(x)


barrier.derivatives(x=lambda grad: grad).batched_as_it_is()


def rounded(x: Tensor) -> Tensor:
    """`x` rounded to its dtype. Under jit, a half-precision value that was just computed may still be `float32`."""
    value = unbatched(x._live()._value)
    is_wider = isinstance(value, Traced) and value.node.base.is_computed and x.dtype.arithmetic is not x.dtype
    return _cast(x, dtype=x.dtype) if is_wider else x


_reshape = View(Layout.reshape).derivatives(x=lambda grad, like: reshape(grad, like.layout.shape))
_reshape.batching(lambda x, shape: reshape(x, (len(x), *shape)))


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """A new tensor, which copies only if no strides can describe it."""
    return _reshape(x, shape=shape)


permute = View(Layout.permute)
permute.derivatives(x=lambda grad, axes: permute(grad, axes=inverse(axes)))
permute.batching(lambda x, axes: permute(x, axes=examples_first(axes)))


def with_examples_merged(op: Op, *operands: Tensor, **params: Hashable) -> list[Tensor]:
    """The rule for `vmap` of an op with a batch axis of its own, which comes first. It has no derivative."""
    count, batch = operands[0].shape[:2]
    results = op.several(*map(merge_examples, operands), **params)
    return [reshape(each, (count, batch, *each.shape[1:])) for each in results]


def merge_examples(x: Tensor) -> Tensor:
    return reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def _sum_to_shape(grad: Tensor, like: Like) -> Tensor:
    shape = like.layout.shape
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != grad.shape[axis])
    return reshape(total(grad, axes=axes) if axes else grad, shape)


_broadcast = View(Layout.broadcast).derivatives(x=_sum_to_shape)
_broadcast.batching(
    lambda x, shape: broadcast(reshape(x, (len(x), *(1,) * (len(shape) + 1 - x.ndim), *x.shape[1:])), (len(x), *shape))
)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else _broadcast(x, shape=shape)


def reducer(reduction: Reduction) -> Primitive:
    """An op that combines along `axes`, in order, and drops them."""
    op = Primitive(lambda x, *, axes: nodes.reduce(reduction, x, axes), reduction)
    return op.batching(lambda x, axes: op(x, axes=after_examples(axes)))


def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple([1 if axis in axes else length for axis, length in enumerate(shape)])


def spread(reduced: Tensor, shape: Shape, axes: tuple[int, ...]) -> Tensor:
    """Repeat a reduction's result along the axes that it dropped."""
    return broadcast(reshape(reduced, kept_shape(shape, axes)), shape)


total = reducer("add").derivatives(x=lambda grad, like, axes: spread(grad, like.layout.shape, axes))


select = View(Layout.select)
select.batching(lambda x, ranges: select(x, ranges=(range(len(x)), *ranges)))


def ranges_of(shape: Shape, axis: int, cut: slice) -> Ranges:
    return tuple([range(length)[cut] if at == axis else range(length) for at, length in enumerate(shape)])


def part(x: Tensor, axis: int, cut: slice) -> Tensor:
    """A slice along one axis."""
    return select(x, ranges=ranges_of(x.shape, axis, cut))


@Primitive
def insert(target: Node, updates: Node, *, ranges: Ranges, order: Axes | None = None) -> Node:
    """`target`, with `updates` where `select` would read."""
    return nodes.insert(target, updates, lambda whole: whole.select(ranges), order or nodes.order_of(target, updates))


select.derivatives(
    x=lambda grad, like, ranges: insert(zero(grad, like.layout.shape), grad, ranges=ranges, order=like.layout.order)
)
insert.derivatives(
    target=lambda grad, ranges: insert(grad, zero(grad, tuple(map(len, ranges))), ranges=ranges),
    updates=lambda grad, ranges: select(grad, ranges=ranges),
)
insert.batching(
    lambda target, updates, ranges, order=None: insert(
        target, updates, ranges=(range(len(target)), *ranges), order=examples_first(order)
    )
)


def zero(like: Tensor, shape: Shape | None = None) -> Tensor:
    """Zeros as an operand, with no buffer."""
    return literal(0, like.dtype, like.device, like.shape if shape is None else shape)


@Primitive
def _positions(anywhere: Node, *, length: int) -> Node:
    return nodes.index(length)


def positions(length: int, device: Device) -> Tensor:
    """0, 1, ..., length − 1 as `int64`. Inside another op's body it takes no buffer."""
    return _positions(literal(0, int64, device), length=length)


@Primitive
def _iteration(anywhere: Node, *, step: int) -> Node:
    return nodes.iteration(step)


def step_number(step: int, device: Device) -> Tensor:
    """An iteration's step as an `int64` operand. Unlike a literal, it is not compiled into kernels under jit."""
    return literal(step, int64, device) if scope.trace is None else _iteration(literal(0, int64, device), step=step)


def positions_along(like: Tensor, axis: int) -> Tensor:
    """Each element's position along `axis`, in a shape that broadcasts with `like`."""
    return along(positions(like.shape[axis], like.device), axis % like.ndim, like.ndim)


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """The elements of `vector` laid along one axis, ready to broadcast along the others."""
    return reshape(vector, tuple([vector.size if each == axis else 1 for each in range(ndim)]))
