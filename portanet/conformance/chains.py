"""Random programs of several ops, which is what tests fusion.

Values are kept to whole numbers that every dtype holds, so that any order of evaluation must give the same result.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np

import portanet as pn
from portanet.conformance.calls import Call, Input
from portanet.conformance.checks import compare
from portanet.conformance.drawing import Draw
from portanet.conformance.expectation import Expected, expect, operand_dtype
from portanet.conformance.layouts import LAYOUTS_OF_ANY_VALUES
from portanet.conformance.modes import run
from portanet.conformance.record import Mode
from portanet.conformance.records import RECORDS
from portanet.conformance.values import Domain, sample
from portanet.dtypes import bfloat16, float16, float32, int32
from portanet.layout import Shape

# An op's name, and its call. There, "$3" stands for the result of step 3.
Step: TypeAlias = tuple[str, Call]

_LARGEST = 256  # whole numbers up to this are exact in bfloat16
_SMALL = Domain(-2, 2, beyond="nothing")
_MOST_ELEMENTS = 3000


def check_chain(steps: Sequence[Step], mode: Mode) -> None:
    """Every third result and every unused one is the reference's."""
    known: list[Input] = []
    for step in steps:
        known.append(_reference(step, known))
    used = {leaf for _, call in steps for leaf in call.leaves() if isinstance(leaf, str)}
    outputs = [at for at in range(len(steps)) if f"${at}" not in used or at % 3 == 2]

    def program(*tensors: pn.Tensor) -> list[pn.Tensor]:
        remaining = iter(tensors)
        results: list[pn.Tensor] = []
        for name, call in steps:
            results.append(_resolved(call, results).apply(RECORDS[name].op, [next(remaining) for _ in call.inputs()]))
        return [results[at] for at in outputs]

    expected = [(f"step {at}, {steps[at][0]},", Expected(known[at].values, known[at].dtype)) for at in outputs]
    inputs = [each for _, call in steps for each in call.inputs()]
    compare(mode, run(mode, program, inputs, [each.dtype for _, each in expected]), expected)


def draw_chain(d: Draw, length: int) -> list[Step]:
    chain = _Chain(d)
    for _ in range(length):
        chain.grow()
    return chain.steps


class _Chain:
    def __init__(self, d: Draw) -> None:
        self._d = d
        self.steps: list[Step] = [("asarray", Call(self._fresh(d.shape(range(1, 4), least=1))))]
        self._known = [_reference(self.steps[0], [])]

    def grow(self) -> None:
        """Add a step on a recent result, unless it would be refused or its values would not be exact."""
        d, latest = self._d, len(self.steps) - 1
        source = d.option(latest, latest, latest, d.option(*range(latest + 1)))
        moves = [self._map, self._map, self._combine, self._combine, self._combine]
        if self._known[source].ndim:
            moves += [self._view, self._view, self._reduce, self._reduce, self._multiply, self._gather]
        if self._wider_than(self._known[source].shape):
            moves += [self._spread] * 4
        move: Callable[[str, Shape], Step] = d.option(*moves)
        name, call = step = move(f"${source}", self._known[source].shape)
        if operand_dtype(RECORDS[name], _resolved(call, self._known)) in RECORDS[name].dtypes:
            result = _reference(step, self._known)
            if result.values.size <= _MOST_ELEMENTS and np.all(np.abs(result.values.astype(np.float64)) <= _LARGEST):
                self.steps.append(step)
                self._known.append(result)

    def _map(self, x: str, shape: Shape) -> Step:
        if self._d.option(False, False, True):
            return "astype", Call(x, self._d.option(float32, int32, float16, bfloat16))
        return self._d.option("negative", "abs", "square", "nn.functional.relu"), Call(x)

    def _combine(self, x: str, shape: Shape) -> Step:
        d = self._d
        fitting = [f"${at}" for at, each in enumerate(self._known) if _broadcast_together(shape, each.shape)]
        other = d.option(*fitting) if d.flag() else self._fresh(d.narrower(shape))
        name = d.option("add", "subtract", "multiply", "maximum", "minimum", "less", "where")
        return name, Call(d.mask(d.narrower(shape)), x, other) if name == "where" else Call(x, other)

    def _wider_than(self, shape: Shape) -> list[str]:
        shapes = enumerate(each.shape for each in self._known)
        return [f"${at}" for at, other in shapes if prod(other) > prod(shape) and _broadcast_together(shape, other)]

    def _spread(self, x: str, shape: Shape) -> Step:
        """Most often a reduction meets its own terms again, as in a softmax or a norm."""
        return self._d.option("subtract", "multiply", "less"), Call(self._wider_than(shape)[-1], x)

    def _view(self, x: str, shape: Shape) -> Step:
        d, cut = self._d, self._d.option(*range(len(shape)))
        return d.option(
            ("permute_dims", Call(x, d.order(len(shape)))),
            ("reshape", Call(x, (prod(shape[cut:]), *shape[:cut]))),
            ("reshape", Call(x, (*shape[:cut], -1))),
            ("broadcast_to", Call(x, (2, *shape))),
            ("x[slices]", Call(x, (*[slice(None)] * cut, d.option(slice(None, None, -1), slice(None, None, 2), -1)))),
        )

    def _reduce(self, x: str, shape: Shape) -> Step:
        d = self._d
        return d.option("sum", "sum", "max", "min"), Call(
            x, axis=d.axes(len(shape)), keepdims=d.option(True, True, False)
        )

    def _multiply(self, x: str, shape: Shape) -> Step:
        length = self._d.length(1)
        if self._d.flag():
            return "matmul", Call(self._fresh((length, shape[max(len(shape) - 2, 0)])), x)
        return "matmul", Call(x, self._fresh((shape[-1], length)))

    def _gather(self, x: str, shape: Shape) -> Step:
        axis = self._d.axis(len(shape))
        return "take", Call(x, self._d.indices((self._d.length(1),), shape[axis]), axis=axis)

    def _fresh(self, shape: Shape) -> Input:
        d = self._d
        return Input(sample(d.rng, d.dtype, shape, _SMALL, "whole"), d.dtype, None, d.option(*LAYOUTS_OF_ANY_VALUES))


def _broadcast_together(left: Shape, right: Shape) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(left[::-1], right[::-1], strict=False))


def _resolved(call: Call, results: Sequence[Any]) -> Call:
    return call.map(lambda leaf: results[int(leaf[1:])] if isinstance(leaf, str) else leaf)


def _reference(step: Step, known: Sequence[Input]) -> Input:
    name, call = step
    (result,) = expect(RECORDS[name], _resolved(call, known))
    return Input(result.values, result.dtype)
