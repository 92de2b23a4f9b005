"""Holds back the ops of `torch._foreach_*` calls, so that an optimizer's whole step runs as one fused program.

They are run when anything else reads or writes a tensor. PyTorch has checked each by then, and made its results.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import portanet as pn
from portanet_torch.memory import Memory, mode, tracing
from portanet_torch.strides import Layout

_MOST_PENDING = 4096  # ops


class Place(NamedTuple):
    """A tensor, without the reference to its storage that would keep a temporary alive."""

    storage: Callable[[], Any]
    memory: Memory
    layout: Layout
    dtype: pn.DType

    @classmethod
    def of(cls, storage: Any, layout: Layout, dtype: pn.DType) -> "Place":
        return cls(weakref.ref(storage), storage.memory, layout, dtype)


pending: list[tuple[pn.fuse, Sequence[Any], Sequence[Place]]] = []
"""Each op, with its operands (places or numbers) and its results."""
_lock = threading.RLock()


@contextmanager
def deferring() -> Iterator[None]:
    before = mode.is_deferring
    try:
        mode.is_deferring = not mode.is_tracing  # a trace fuses them anyway
        yield
    finally:
        mode.is_deferring = before


def defer(op: pn.fuse, operands: Sequence[Any], results: Sequence[Place]) -> None:
    with _lock:
        pending.append((op, operands, results))
    if len(pending) >= _MOST_PENDING:
        flush()


def flush() -> None:
    """`pending` empties only afterwards, so that another thread waits here rather than read what is not yet written."""
    if pending and not mode.is_tracing:  # a trace's inputs were flushed before it began
        with _lock:
            try:
                if pending:
                    _run(pending)
            finally:
                pending.clear()


def _run(ops: Sequence[tuple[pn.fuse, Sequence[Any], Sequence[Place]]]) -> None:
    slots: dict[Memory, int] = {}
    numbers = []

    def described(operand: Any) -> Hashable:
        if type(operand) is not Place:
            numbers.append(operand)
            return None
        return slots.setdefault(operand.memory, len(slots)), operand.layout, operand.dtype

    steps = tuple([(op, tuple(map(described, given)), tuple(map(described, made))) for op, given, made in ops])
    # Nothing can see a result whose storage is gone, so it need not be stored.
    kept = {place.memory: None for _, _, made in ops for place in made if place.storage() is not None}
    updated = [memory for memory in kept if memory.value is not None]
    created = [memory for memory in kept if memory.value is None]
    read = [memory for memory in slots if memory.value is not None and memory not in kept]
    program = _program(
        steps,
        tuple([(memory.nbytes, memory.dtype, memory.layout) for memory in slots]),
        tuple([slots[memory] for memory in (*updated, *read)]),
        tuple([slots[memory] for memory in (*updated, *created)]),
    )
    targets: list[Any] = [memory.value for memory in updated]
    operands: list[Any] = [memory.value for memory in read]
    for memory, value in zip(created, program.update(targets, *operands, *numbers), strict=True):
        memory.value = value


@lru_cache(maxsize=64)
def _program(
    steps: tuple[Any, ...], kinds: tuple[Any, ...], inputs: tuple[int, ...], outputs: tuple[int, ...]
) -> pn.fuse:
    """The steps on stand-ins for the memories of those `kinds`. Its operands are the `inputs`, then the numbers."""

    def foreach(*operands: pn.Tensor) -> list[pn.Tensor]:
        memories, numbers = [Memory(*kind) for kind in kinds], iter(operands[len(inputs) :])
        for slot, value in zip(inputs, operands, strict=False):
            memories[slot].value = value
        with tracing():
            for op, given, made in steps:
                values = op(*[next(numbers) if each is None else memories[each[0]].read(*each[1:]) for each in given])
                for (slot, layout, _), value in zip(made, values, strict=True):
                    memories[slot].write(layout, value)
            return [memories[slot].read(kinds[slot][2], kinds[slot][1]) for slot in outputs]

    return pn.fuse(foreach)
