"""The tests that every record gives."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from portanet.conformance.batches import check_batched, check_batched_gradient, check_refusal_under_vmap
from portanet.conformance.checks import check_refusal, check_values
from portanet.conformance.drawing import Draw
from portanet.conformance.gradients import check_gradient, check_jvp
from portanet.conformance.record import ALL, Record
from portanet.conformance.records import DESCRIBED, RECORDS
from portanet.conformance.search import search, verify
from portanet.conformance.subject import Subject
from portanet.dtypes import float32

# test_elementwise.py compiles and differentiates the element-wise ops, many to a program.
STRUCTURED = {name: record for name, record in RECORDS.items() if record.arity is None}
TRACEABLE = [name for name, record in STRUCTURED.items() if "compiled" in record.modes]
DIFFERENTIABLE = [name for name, record in STRUCTURED.items() if record.differentiable and float32 in record.dtypes]


def cases(record: Record, *rest: Any) -> Callable[[Draw], tuple[Any, ...]]:
    return lambda d: (record.name, record.arguments(d), *rest)


@pytest.mark.parametrize("name", RECORDS)
def test_values(subject: Subject, name: str) -> None:
    search(subject, subject.value_plans(RECORDS[name]), check_values, cases(RECORDS[name]))


@pytest.mark.parametrize("name", TRACEABLE)
def test_compiled_and_symbolic(subject: Subject, name: str) -> None:
    record = RECORDS[name]
    for mode in record.modes[1:]:
        search(subject, subject.compiled_plans(record), check_values, cases(record, mode))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(subject: Subject, name: str) -> None:
    record = RECORDS[name]
    for mode, order in subject.derivatives(record):
        search(subject, subject.gradient_plans(record, mode), check_gradient, cases(record, mode, order))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_jvp(subject: Subject, name: str) -> None:
    record = RECORDS[name]
    for mode in subject.transform_modes(record):
        search(subject, subject.gradient_plans(record, mode), check_jvp, cases(record, mode))


@pytest.mark.parametrize("name", TRACEABLE)
def test_vmap(subject: Subject, name: str) -> None:
    record = RECORDS[name]
    for in_axes, mode in subject.batchings(record):
        search(subject, subject.batched_plans(record, mode), check_batched, cases(record, in_axes, mode))


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name in TRACEABLE])
def test_gradients_under_vmap(subject: Subject, name: str) -> None:
    record = RECORDS[name]
    for in_axes, mode in subject.batchings(record):
        plans = subject.gradient_plans(record, "compiled")
        search(subject, plans, check_batched_gradient, cases(record, in_axes, mode))


@pytest.mark.parametrize("name", [name for name in STRUCTURED if name not in TRACEABLE])
def test_a_shape_that_depends_on_data_is_refused_under_jit_and_vmap(subject: Subject, name: str) -> None:
    record = RECORDS[name]
    plan = subject.pinned(name, float32, "contiguous", 1)
    search(subject, [plan], check_refusal, cases(record, "TraceError", "compiled"))
    search(subject, [plan], check_refusal_under_vmap, cases(record))


@pytest.mark.parametrize("name", [name for name, record in DESCRIBED.items() if record.raises])
def test_bad_arguments_are_refused(subject: Subject, name: str) -> None:
    for error, calls in DESCRIBED[name].raises.items():
        for call in calls:
            verify(subject, check_refusal, name, call, error.__name__)


@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if record.dtypes != ALL])
def test_other_dtypes_are_refused(subject: Subject, name: str) -> None:
    record = RECORDS[name]
    others = [dtype for dtype in subject.dtypes if dtype not in record.dtypes]
    plans = [replace(subject.pinned(name, dtype, "contiguous", 1), plain=True) for dtype in others]
    search(subject, plans, check_refusal, cases(record, "TypeError"))
