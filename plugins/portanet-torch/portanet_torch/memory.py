"""What a PyTorch storage holds on this device.

PyTorch's tensors are views that share a mutable storage, and portanet's are values. So a storage holds one portanet
tensor with all its elements. Reading a view cuts it out of that, and writing to a view replaces that. The strides that
PyTorch sees only say which elements a view has: portanet orders them in memory as suits its kernels.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import portanet as pn
from portanet_torch.strides import Layout, covers, extent, inverse, order_of, row_major, window


class _Mode(threading.local):
    is_tracing = False
    """Whether tensors hold the stand-ins of a trace by `pn.fuse` or `pn.jit`."""
    is_deferring = False


mode = _Mode()


@contextmanager
def tracing() -> Iterator[None]:
    before = mode.is_tracing, mode.is_deferring
    try:
        mode.is_tracing, mode.is_deferring = True, False
        yield
    finally:
        mode.is_tracing, mode.is_deferring = before


class Memory:
    """`value` lies in the storage as `layout` says, with no gap. It is None until something is written."""

    __slots__ = ("dtype", "is_arranged", "layout", "nbytes", "value")

    def __init__(self, nbytes: int, dtype: pn.DType, layout: Layout, value: pn.Tensor | None = None) -> None:
        self.nbytes, self.dtype, self.layout, self.value = nbytes, dtype, layout, value
        self.is_arranged = False

    @classmethod
    def unwritten(cls, layout: Layout, dtype: pn.DType) -> "Memory":
        size = extent(layout)
        return cls(size * dtype.itemsize, dtype, layout if covers(layout, size) else row_major((size,)))

    def read(self, layout: Layout, dtype: pn.DType) -> pn.Tensor:
        """The result may be `value` itself, so the caller must not write to it."""
        if layout == self.layout and dtype is self.dtype and self.value is not None:
            return self.value
        shape, strides, _ = layout
        if self.value is None or 0 in shape:
            return pn.broadcast_to(pn.zeros((), dtype=dtype), shape)
        size = self.nbytes // dtype.itemsize
        if (cut := window(layout, size)) is None:
            return pn.take(self._reshaped((size,), dtype), _positions(layout))
        view = self._reshaped(cut.grid, dtype)
        view = _permuted(view if cut.key is None else view[cut.key], cut.axes)
        unexpanded = _unexpanded(shape, strides)
        view = view if view.shape == unexpanded else view.reshape(unexpanded)
        return view if unexpanded == shape else pn.broadcast_to(view, shape)

    def write(self, layout: Layout, value: pn.Tensor) -> None:
        """`value` has the layout's shape, and becomes this memory's own."""
        (shape, strides, _), dtype = layout, value.dtype
        size = self.nbytes // dtype.itemsize
        if covers(layout, size) and size * dtype.itemsize == self.nbytes:
            self.dtype, self.layout, self.value, self.is_arranged = dtype, layout, value, False
            return
        if 0 in shape:
            return
        if dtype is not self.dtype and (dtype is pn.bool or self.nbytes % dtype.itemsize):
            self.write(_in_bytes(layout, dtype.itemsize), _as_bytes(value).reshape(*shape, dtype.itemsize))
            return
        cut = window(layout, size)
        whole = self._reshaped((size,) if cut is None else cut.grid, dtype)
        self.dtype, self.layout, self.value = dtype, row_major(whole.shape), whole
        if cut is None:
            whole[_positions(layout)] = value
        else:
            moving = tuple(
                [slice(None) if length > 1 and stride else 0 for length, stride in zip(shape, strides, strict=True)]
            )
            whole[cut.key or ...] = _permuted(value[moving], inverse(cut.axes))
        self.value = whole.copy()  # or portanet would warn of a write that nothing reads

    def arrange(self, layout: Layout, dtype: pn.DType, order: tuple[int, ...]) -> None:
        """Have portanet hold the axes of a view of everything in that order, as updates in place then keep it."""
        if not self.is_arranged and not mode.is_tracing and covers(layout, self.nbytes // dtype.itemsize):
            ordered = self.read(layout, dtype).permute(order)
            self.write(layout, ordered.reshape(-1).reshape(ordered.shape).permute(inverse(order)))
            self.is_arranged = True

    def resize(self, nbytes: int) -> None:
        """The bytes that it had stay where they are."""
        if self.value is not None:
            self.value = pn.pad(self._reshaped((self.nbytes,), pn.uint8), (0, nbytes - self.nbytes))
        self.nbytes, self.dtype, self.layout = nbytes, pn.uint8, row_major((nbytes,))

    def _reshaped(self, shape: tuple[int, ...], dtype: pn.DType) -> pn.Tensor:
        """All the elements, in the order of the storage."""
        if self.value is None:
            return pn.zeros(shape, dtype=dtype)
        ordered = _permuted(self.value, order_of(self.layout[1]))
        if dtype is self.dtype and ordered.shape == shape:
            return ordered
        if dtype is not self.dtype:
            width, kept = dtype.itemsize, prod(shape) * dtype.itemsize
            octets = _as_bytes(ordered).reshape(-1)[:kept]
            ordered = pn.bitcast_convert(octets.reshape(-1, width) if width > 1 else octets, dtype)
        reshaped = ordered.reshape(shape)
        is_lossless = dtype is self.dtype or (dtype is not pn.bool and not self.nbytes % dtype.itemsize)
        if is_lossless and not mode.is_tracing:  # it may have taken a copy, which the next read is then spared
            self.dtype, self.layout, self.value = dtype, row_major(shape), reshaped
        return reshaped


def _permuted(x: pn.Tensor, axes: tuple[int, ...]) -> pn.Tensor:
    return x if axes == tuple(range(len(axes))) else x.permute(axes)


def _unexpanded(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([length if stride else 1 for length, stride in zip(shape, strides, strict=True)])


def _as_bytes(x: pn.Tensor) -> pn.Tensor:
    return pn.bitcast_convert(x, pn.uint8)


def _in_bytes(layout: Layout, width: int) -> Layout:
    shape, strides, offset = layout
    return (*shape, width), (*[stride * width for stride in strides], 1), offset * width


def _positions(layout: Layout) -> pn.Tensor:
    """Of each element in the storage."""
    shape, strides, offset = layout
    positions = pn.full((), offset)
    for length, stride in zip(shape, strides, strict=True):
        positions = positions[..., None] + pn.arange(length) * stride
    return positions
