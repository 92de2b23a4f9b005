"""The stack of interpreters, as in JAX: what gives ops their meaning under `jit`, `checkpoint`, `vmap` and `scan`.

Four things pass down the stack: an op, its derivative, a tensor to differentiate by, and a draw of random numbers. The
top interpreter gets each one, with itself taken off the stack, and passes it on as it is or transformed. With the stack
empty, the op is launched, the derivative joins the tape, and the numbers are uploaded.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portanet.core.scope import scope
from portanet.core.tape import Entry, Origin, Pullback, Saved, identity_entry
from portanet.core.tensor import Tensor
from portanet.core.values import share
from portanet.dtypes import DType
from portanet.engines.device import Device
from portanet.layout import Shape

if TYPE_CHECKING:
    from portanet.core.dispatch import Op


class Derivative(NamedTuple):
    """How cotangents flow from `results`, which are new and have no origin yet, back to `operands`."""

    results: Sequence[Tensor]
    operands: Sequence[Tensor | None]
    """None for one that has no gradient."""
    pullback: Pullback
    saved: Sequence[Tensor | int] = ()
    """What the pullback is given. A number stands for the result at that position."""
    kind: type[Entry] = Entry


class Sample(NamedTuple):
    """Random numbers: each call of `numbers` on the host gives the next."""

    numbers: Callable[[], NDArray[Any]]
    dtype: DType
    shape: Shape
    device: Device

    def repeated(self, count: int) -> Sample:
        """`count` draws along a new first axis."""
        return self._replace(
            numbers=lambda: np.array([self.numbers() for _ in range(count)]), shape=(count, *self.shape)
        )


class Interpreter:
    """Passes everything on unchanged."""

    def apply(self, op: Op, operands: Sequence[Tensor], params: dict[str, Hashable], overwrite: int) -> list[Tensor]:
        return op.apply(operands, params, overwrite)

    def differentiate(self, derivative: Derivative) -> None:
        join_tape(derivative)

    def track(self, x: Tensor) -> Tensor:
        return tracked(x)

    def draw(self, sample: Sample, proceed: Callable[[Sample], Tensor]) -> Tensor:
        return proceed(sample)


def join_tape(derivative: Derivative) -> None:
    if stack := scope.interpreters:
        with scope.set(interpreters=stack[:-1]):
            return stack[-1].differentiate(derivative)
    return add_entry(derivative)


def add_entry(derivative: Derivative) -> None:
    results, operands, pullback, saved, kind = derivative
    parents = [None if operand is None else operand._origin for operand in operands]
    if not any(parents):
        return
    kept = [
        Saved(share(results[each]._value), each) if isinstance(each, int) else Saved(share(each._value), each._origin)
        for each in saved
    ]
    entry = kind(pullback if scope.detector is None else scope.detector.placed(pullback), parents, kept)
    for at, result in enumerate(results):
        if result._value.dtype.is_float:
            result._origin = Origin(entry, at)


def tracked(x: Tensor) -> Tensor:
    """A new handle on a live tensor, with a tape entry of its own for a backward pass to stop at.

    While ops are recorded, gradients still reach `x`.
    """
    if stack := scope.interpreters:
        with scope.set(interpreters=stack[:-1]):
            return stack[-1].track(x)
    return with_own_entry(x)


def with_own_entry(x: Tensor) -> Tensor:
    x = x if scope.recording else x._detached()
    return Tensor._of(share(x._value), Origin(identity_entry(x._origin)))
