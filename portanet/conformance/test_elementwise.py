"""Every element-wise op in every dtype. A family shares one program, so that it costs an engine a kernel or two."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pytest

from portanet.conformance.batches import check_batched_together
from portanet.conformance.calls import Call, Input
from portanet.conformance.checks import check_together, check_values
from portanet.conformance.drawing import Draw, SearchPlan
from portanet.conformance.expectation import MismatchError
from portanet.conformance.gradients import check_gradient, check_gradients_together, check_jvps_together
from portanet.conformance.layouts import LAYOUTS_OF_ANY_VALUES
from portanet.conformance.record import ALL, FLOATS, MODES, Mode, Record
from portanet.conformance.records import FAMILIES, RECORDS
from portanet.conformance.search import search, verify
from portanet.conformance.subject import Subject
from portanet.conformance.values import ANY, edges, float_info, rounded, sample
from portanet.dtypes import DType, bool_, float32, int32

FAMILY = "conversions"  # of the tests that have no other


def members(family: str, dtype: DType) -> list[Record]:
    records = [RECORDS.get(record.name) for record in FAMILIES[family]]
    return [record for record in records if record and record.arity and dtype in record.dtypes]


def differentiable(family: str) -> list[Record]:
    return [record for record in members(family, float32) if record.differentiable]


def smooth_plan(subject: Subject, family: str) -> SearchPlan:
    return replace(subject.pinned(family, float32, "contiguous", 1), fixed_sizes=True, smooth=True, shape=(19,))


def cases(family: str, *rest: Any) -> Callable[[Draw], tuple[Any, ...]]:
    return lambda d: ([(record.name, record.arguments(d)) for record in differentiable(family)], *rest)


def operands(dtype: DType, noise: int, layout: str = "contiguous") -> Call:
    """Every pair of edge values, and then noise."""
    rng, special = np.random.default_rng(0), edges(dtype)
    first, second = np.repeat(special, special.size), np.tile(special, special.size)
    columns = (first, second, second[rng.permutation(second.size)])
    return Call(
        *[Input(np.append(each, sample(rng, dtype, (noise,), ANY, "noise")), dtype, None, layout) for each in columns]
    )


def applied(records: list[Record], shared: Call) -> list[tuple[str, Call]]:
    return [(record.name, Call(*shared.args[: record.arity])) for record in records]


def part(start: int, length: int, argument: Any) -> Any:
    return Input(argument.values[start : start + length], argument.dtype) if isinstance(argument, Input) else argument


def verify_together(subject: Subject, cases: list[tuple[str, Call]], mode: Mode) -> None:
    """If the program fails, look for one op that fails alone, on the wrong element or its vector, and report that."""
    try:
        check_together(cases, mode)
    except MismatchError as error:
        suspects = [(name, call) for name, call in cases if f"{mode} {name} " in str(error)]
        for at, width in product(error.position, [1, 16]):
            for name, call in suspects:
                verify(subject, check_values, name, call.map(partial(part, at // width * width, width)), mode)
        verify(subject, check_together, cases, mode)
        raise


@pytest.mark.parametrize(
    ("family", "dtype"), [(family, dtype) for family in FAMILIES for dtype in ALL if members(family, dtype)], ids=str
)
def test_edge_values_and_noise(subject: Subject, family: str, dtype: DType) -> None:
    subject.require(dtype)
    for layout in LAYOUTS_OF_ANY_VALUES if subject.thorough else ["contiguous"]:
        call = operands(dtype, 3001 if subject.thorough else 601, layout)
        for mode in MODES[1:] if subject.is_quick else MODES:
            verify_together(subject, applied(members(family, dtype), call), mode)


@pytest.mark.parametrize("family", [family for family in FAMILIES if differentiable(family)])
@pytest.mark.parametrize("order", [1, 2])
def test_gradients(subject: Subject, family: str, order: int) -> None:
    def alone(record: Record, d: Draw) -> tuple[Any, ...]:
        return record.name, record.arguments(d), "eager", order

    for mode in MODES[1:2] if subject.is_quick else MODES[1:]:
        search(subject, [smooth_plan(subject, family)], check_gradients_together, cases(family, mode, order))
    for record in [] if subject.is_quick else differentiable(family):  # alone, with operands that broadcast
        search(subject, subject.gradient_plans(record, "eager"), check_gradient, partial(alone, record))


@pytest.mark.parametrize("family", [family for family in FAMILIES if differentiable(family)])
def test_jvp(subject: Subject, family: str) -> None:
    for mode in MODES[1:2] if subject.is_quick else MODES[:2]:
        search(subject, [smooth_plan(subject, family)], check_jvps_together, cases(family, mode))


@pytest.mark.parametrize("family", [family for family in FAMILIES if any(members(family, dtype) for dtype in ALL)])
def test_vmap(subject: Subject, family: str) -> None:
    """Each op in `float32`, or if it takes none, in `int32` or else `bool`."""
    done: list[Record] = []
    for dtype in float32, int32, bool_:
        records = [record for record in members(family, dtype) if record not in done]
        done += records
        for in_axes, mode in (
            [((0, None), "compiled")] if subject.is_quick else product([(0, None), (None, -1)], MODES[:2])
        ):
            if records:
                verify(subject, check_batched_together, applied(records, operands(dtype, 19)), in_axes, mode)
    assert {record for dtype in ALL for record in members(family, dtype)} == set(done)


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_every_cast(subject: Subject, dtype: DType) -> None:
    subject.require(dtype)
    values = operands(dtype, 601).args[1]
    verify_together(subject, [("astype", Call(values, target)) for target in subject.dtypes], "compiled")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_subnormals_are_kept(subject: Subject, dtype: DType) -> None:
    subject.require(dtype)
    if not subject.device.info.subnormals:
        pytest.skip(f"{subject.engine} declares that it flushes subnormals")
    tiny = Input(rounded(np.arange(-9, 10) * float(float_info(dtype).smallest_subnormal), dtype), dtype)
    records = [RECORDS[name] for name in ("add", "subtract", "less", "abs", "sign", "sqrt", "nextafter")]
    verify_together(subject, applied(records, Call(tiny, Input(np.roll(tiny.values, 3), dtype))), "compiled")
