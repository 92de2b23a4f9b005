"""Checks an op under `vmap`: each example of a batch must give what the reference gives for it alone."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, TypeAlias

import numpy as np

import portanet as pn
from portanet.conformance.calls import Call, Input
from portanet.conformance.checks import compare
from portanet.conformance.expectation import MismatchError, expect
from portanet.conformance.gradients import Objective
from portanet.conformance.modes import Result, run
from portanet.conformance.record import Mode, Record
from portanet.conformance.records import RECORDS
from portanet.core.placement import as_device
from portanet.errors import TransformError

InAxes: TypeAlias = tuple[int | None, ...]
"""Repeated over a call's inputs: (0, None) maps the first, the third and so on."""

_SUM_TOLERANCE = 1e-5  # of the largest term, between two orders of adding in float32


class Batch:
    """Three examples, of which the middle one differs from `call` in the inputs that are mapped."""

    def __init__(self, name: str, call: Call, in_axes: InAxes) -> None:
        self.record, given = RECORDS[name], call.inputs()
        self.in_axes = tuple([axis for axis, _ in zip(cycle(in_axes), given)])
        if all(axis is None for axis in self.in_axes):
            self.in_axes = (0,) * len(given)
        others = iter(
            [
                each if axis is None else _varied(self.record, each)
                for each, axis in zip(given, self.in_axes, strict=True)
            ]
        )
        self.calls = [call, call.map(lambda leaf: next(others) if isinstance(leaf, Input) else leaf), call]
        self.inputs = [
            each[0] if axis is None else Input(np.stack([x.values for x in each], axis), each[0].dtype)
            for each, axis in zip(zip(*[each.inputs() for each in self.calls], strict=True), self.in_axes, strict=True)
        ]

    def mapped(self, function: Any) -> Any:
        return pn.vmap(function, self.in_axes, axis_size=len(self.calls))


def _varied(record: Record, x: Input) -> Input:
    """Other values that the op takes too. Halving keeps order, signs and definiteness, and reversing keeps a range."""
    if not x.operand:
        return Input(np.flip(x.values), x.dtype, operand=False) if record.free_indices else x
    if x.dtype.is_float:
        return Input(x.values / 2, x.dtype)
    return x if record.floating else Input(x.values // 2, x.dtype)  # rounding could make a matrix singular


def check_batched(name: str, call: Call, in_axes: InAxes, mode: Mode = "eager") -> None:
    """Under `vmap`, the op gives each example the reference's values, shapes and dtypes."""
    check_batched_together([(name, call)], in_axes, mode)


def check_batched_together(cases: Sequence[tuple[str, Call]], in_axes: InAxes, mode: Mode) -> None:
    """So does each of several ops in one program."""
    batches, subnormals = [Batch(name, call, in_axes) for name, call in cases], as_device().info.subnormals
    expected = [[expect(each.record, call, subnormals=subnormals) for call in each.calls] for each in batches]

    def results(batch: Batch, count: int, tensors: Sequence[pn.Tensor]) -> Any:
        return batch.mapped(lambda *given: batch.record.results(batch.calls[0], given, count))(*tensors)

    def program(*tensors: pn.Tensor) -> list[Any]:
        remaining = iter(tensors)
        return [
            results(batch, len(each[0]), [next(remaining) for _ in batch.inputs])
            for batch, each in zip(batches, expected, strict=True)
        ]

    stacks = run(mode, program, [x for batch in batches for x in batch.inputs])
    for example in range(3):
        titled = [
            (f"{name} under vmap, in example {example},", result)
            for (name, _), each in zip(cases, expected, strict=True)
            for result in each[example]
        ]
        compare(mode, [Result(values[example, ...], dtype) for values, dtype in stacks], titled)


def check_batched_gradient(name: str, call: Call, in_axes: InAxes, mode: Mode = "eager") -> None:
    """`vmap(grad(op))` gives each example the reference's gradient. `grad(vmap(op))` gives those, or their sum."""
    batch = Batch(name, call, in_axes)
    objectives = [Objective(batch.record, each, order=1) for each in batch.calls]
    objective, count = objectives[0], len(batch.inputs)

    def program(*tensors: pn.Tensor) -> Any:
        def value(*given: pn.Tensor) -> Any:
            return objective.value(given, tensors[count:])

        inside = batch.mapped(pn.grad(value, tuple(objective.varied)))
        outside = pn.grad(lambda *given: batch.mapped(value)(*given).sum(), tuple(objective.varied))
        return inside(*tensors[:count]), outside(*tensors[:count])

    results = [each.values for each in run(mode, program, [*batch.inputs, *objective.constants])]
    inside, outside = results[: len(objective.varied)], results[len(objective.varied) :]
    for at, example in enumerate(objectives):
        example.check(f"the {mode} vmap(grad) of {name} is wrong in example {at}", [x[at, ...] for x in inside])
    for at, each, whole in zip(objective.varied, inside, outside, strict=True):
        axis = batch.in_axes[at]
        expected = each.sum(0) if axis is None else np.moveaxis(each, 0, axis)
        slack = _SUM_TOLERANCE * (1 + np.abs(each[np.isfinite(each)]).max(initial=0))
        if whole.shape != expected.shape or not np.allclose(whole, expected, 0, slack, equal_nan=True):
            raise MismatchError(f"the {mode} grad(vmap) of {name} differs from vmap(grad) for input {at}")


def check_refusal_under_vmap(name: str, call: Call) -> None:
    """The op raises a `TransformError` that names it."""
    batch = Batch(name, call, (0,))
    try:
        run("eager", batch.mapped(lambda *given: call.apply(batch.record.op, given)), batch.inputs)
    except TransformError as raised:
        if not batch.record.through and batch.record.op.__name__ not in str(raised):
            raise MismatchError(f"{name} raised {raised!r}, which does not name the op") from raised
    else:
        raise MismatchError(f"{name} did not raise TransformError")
