"""The immutable values that tensors are handles on."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from portanet.compiler import nodes
from portanet.dtypes import DType
from portanet.engines.device import Device
from portanet.engines.pool import Storage
from portanet.errors import TraceError, TransformError
from portanet.layout import Layout

if TYPE_CHECKING:
    from portanet.core.offload import OffloadedValue
    from portanet.core.tensor import Tensor
    from portanet.core.trace import Trace


class Stored:
    """Elements in a device buffer.

    Each tensor and each tape entry has a `Stored` of its own, and the storage counts them as its `holders`. That
    count drives copy-on-write: only a sole holder writes in place.
    """

    __slots__ = ("device", "dtype", "layout", "storage")

    def __init__(self, storage: Storage, dtype: DType, layout: Layout, device: Device) -> None:
        storage.holders += 1
        self.storage = storage
        self.dtype = dtype
        self.layout = layout
        self.device = device

    def __del__(self) -> None:
        try:  # noqa: SIM105 (`suppress` would slow every op)
            self.storage.holders -= 1
        except AttributeError:  # Ctrl-C came before `__init__`
            pass

    def view(self, layout: Layout) -> Stored:
        return Stored(self.storage, self.dtype, layout, self.device)

    def signature(self) -> Hashable:
        """What a program that reads this value depends on."""
        return self.dtype, self.layout.shape, self.layout.strides, self.device


class Literal:
    """One number on the host, broadcast. It reaches kernels as an argument."""

    __slots__ = ("device", "dtype", "layout", "number")

    def __init__(self, number: np.generic, dtype: DType, layout: Layout, device: Device) -> None:
        self.number = number
        self.dtype = dtype
        self.layout = layout
        self.device = device

    def view(self, layout: Layout) -> Literal:
        return Literal(self.number, self.dtype, layout, self.device)

    def signature(self) -> Hashable:
        return self.dtype, self.layout.shape, self.device


class Traced:
    """A node of the graph that is being recorded."""

    __slots__ = ("device", "dtype", "layout", "node", "trace")

    def __init__(self, node: nodes.Node, trace: Trace, device: Device) -> None:
        self.node = node
        self.dtype = node.dtype
        self.layout = node.layout
        self.trace = trace
        self.device = device

    def view(self, layout: Layout) -> Traced:
        return self if layout == self.layout else Traced(nodes.view(self.node, layout), self.trace, self.device)

    def signature(self) -> Hashable:
        raise escaped()


class Batched:
    """One example under `vmap`. If it `is_mapped`, `inner` holds all the examples along its first axis.

    Otherwise they are all `inner` itself. A tensor with such a value has two origins: its own on the tape inside this
    `level` of `vmap`, and that of `inner` on the tape outside.
    """

    __slots__ = ("device", "dtype", "inner", "is_mapped", "layout", "level")

    def __init__(self, level: Level, inner: Tensor, is_mapped: bool) -> None:
        whole = inner._value.layout
        self.level = level
        self.inner = inner
        self.is_mapped = is_mapped
        self.dtype: DType = inner._value.dtype
        self.layout: Layout = Layout(whole.shape[1:], whole.strides[1:], whole.offset) if is_mapped else whole
        self.device: Device = inner._value.device

    def view(self, layout: Layout) -> Batched:
        assert layout == self.layout, "a view of an example is an op"
        return self

    def signature(self) -> Hashable:
        raise escaped_vmap()


class Level(Protocol):
    def note_write(self, target: Tensor) -> None:
        """`target` is about to be given a value of this level."""


Value: TypeAlias = Stored | Literal | Traced | Batched


def share(value: Value | OffloadedValue) -> Value:
    """A new reference to the same data, which copy-on-write counts as one more holder."""
    return value.view(value.layout)


def unbatched(value: Value) -> Stored | Literal | Traced:
    """What holds the elements of all the examples."""
    return unbatched(value.inner._value) if isinstance(value, Batched) else value


def escaped_vmap() -> TransformError:
    return TransformError(
        "this tensor was made inside a function under vmap and kept outside it, where it is no one example's; "
        "return it from the function (in a tuple, list or dict)"
    )


def escaped() -> TraceError:
    return TraceError(
        "this tensor was made inside a function under jit or scan and kept outside it, where it has no value; "
        "return it from the function (in a tuple, list or dict), write it into an existing tensor, or if the backward "
        "of a custom_vjp reads it, pass it to that as an input"
    )
