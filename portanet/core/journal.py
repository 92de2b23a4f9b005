"""Rematerialization for `checkpoint`: a log of the ops that a function ran, from which to recompute its values.

Replaying runs none of the code, so it sees the same random keys and the same parameters, and writes to nothing.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from portanet.core.interpreter import Interpreter
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.values import Stored, Traced, Value, share
from portanet.engines.pool import Storage

if TYPE_CHECKING:
    from portanet.core.dispatch import Op


class _OpCall(NamedTuple):
    op: Op
    operands: Sequence[int]
    params: dict[str, Hashable]
    results: Sequence[int]
    layer: str


class Journal(Interpreter):
    """Numbers each value that the ops read or make. It keeps only the inputs alive, not the intermediates."""

    def __init__(self) -> None:
        self._calls: list[_OpCall] = []
        self._outside: dict[int, Value] = {}
        self._count = 0
        self._stored: WeakKeyDictionary[Storage, dict[Hashable, int]] = WeakKeyDictionary()
        self._traced: dict[Hashable, int] = {}

    def number(self, value: Value) -> int:
        """The value's number. Call it before an op can overwrite the value: an unknown one is kept as an input."""
        numbers, key = self._entry_for(value)
        if key not in numbers:
            self._outside[self._renumber(value)] = share(value)
            return self._count - 1
        return numbers[key]

    def apply(self, op: Op, operands: Sequence[Tensor], params: dict[str, Hashable], overwrite: int) -> list[Tensor]:
        given = [self.number(each._value) for each in operands]
        results = op.apply(operands, params, overwrite)
        self._calls.append(_OpCall(op, given, params, [self._renumber(each._value) for each in results], scope.layer))
        return results

    def recipe(self, wanted: Sequence[int]) -> tuple[Recipe, list[Value]]:
        """The calls that recompute the values with these numbers, and the inputs that they need."""
        needed, steps = set(wanted), []
        for call in reversed(self._calls):
            if not needed.isdisjoint(call.results):
                steps.append((call, {*call.operands, *call.results} - needed))
                needed.update(call.operands)
        given = {number: value for number, value in self._outside.items() if number in needed}
        return Recipe(list(given), steps[::-1], wanted), list(given.values())

    def _renumber(self, value: Value) -> int:
        numbers, key = self._entry_for(value)
        numbers[key] = self._count
        self._count += 1
        return numbers[key]

    def _entry_for(self, value: Value) -> tuple[dict[Hashable, int], Hashable]:
        if isinstance(value, Stored):
            return self._stored.setdefault(value.storage, {}), (value.dtype, value.layout)
        return (self._traced, value.node) if isinstance(value, Traced) else ({}, None)


class Recipe(NamedTuple):
    given: Sequence[int]
    steps: Sequence[tuple[_OpCall, set[int]]]
    """Each call, with the numbers of the values that can be freed after it."""
    wanted: Sequence[int]

    def make(self, given: Sequence[Value]) -> list[Value]:
        values = dict(zip(self.given, given, strict=True))
        with scope.set(layer=scope.layer):
            for call, finished in self.steps:
                scope.layer = call.layer
                results = call.op.apply([Tensor._of(values[number]) for number in call.operands], call.params)
                values.update(zip(call.results, [each._value for each in results], strict=True))
                del results
                for number in finished:
                    del values[number]
        return [values[number] for number in self.wanted]
