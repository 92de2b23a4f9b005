"""Checks of values and of refusals, on the current device."""

from collections.abc import Sequence

import portanet as pn
from portanet.conformance.calls import Call
from portanet.conformance.expectation import Expected, MismatchError, expect
from portanet.conformance.modes import Result, run
from portanet.conformance.record import Mode, Record
from portanet.conformance.records import DESCRIBED, RECORDS
from portanet.core.placement import as_device


def check_values(name: str, call: Call, mode: Mode = "eager") -> None:
    """The op gives the reference's values, shapes and dtypes."""
    check_together([(name, call)], mode)


def check_together(cases: Sequence[tuple[str, Call]], mode: Mode) -> None:
    """So does each of several ops in one program. They may share inputs."""
    subnormals = as_device().info.subnormals
    expected = [expect(RECORDS[name], call, subnormals=subnormals) for name, call in cases]
    inputs = list(dict.fromkeys(each for _, call in cases for each in call.inputs()))

    def program(*tensors: pn.Tensor) -> list[list[pn.Tensor]]:
        given = dict(zip(inputs, tensors, strict=True))
        return [
            RECORDS[name].results(call, [given[each] for each in call.inputs()], len(results))
            for (name, call), results in zip(cases, expected, strict=True)
        ]

    titled = [(name, each) for (name, _), results in zip(cases, expected, strict=True) for each in results]
    compare(mode, run(mode, program, inputs, [each.dtype for _, each in titled]), titled)


def compare(mode: Mode, results: Sequence[Result], expected: Sequence[tuple[str, Expected]]) -> None:
    if len(results) != len(expected):
        raise MismatchError(f"there are {len(results)} {mode} results, not {len(expected)}")
    for result, (name, each) in zip(results, expected, strict=True):
        each.check(f"{mode} {name}", *result)


def check_refusal(name: str, call: Call, error: str, mode: Mode = "eager") -> None:
    """The op raises a `PortanetError` that is also the class named `error`, and that names the op."""
    record = DESCRIBED[name]
    try:
        run(mode, lambda *tensors: call.apply(record.op, tensors), call.inputs())
    except pn.PortanetError as raised:
        if error not in [base.__name__ for base in type(raised).__mro__]:
            raise MismatchError(f"{name} raised {raised!r}, which is no {error}") from raised
        is_operator = isinstance(record, Record) and record.through
        if not is_operator and record.op.__name__ not in str(raised):
            raise MismatchError(f"{name} raised {raised!r}, which does not name the op") from raised
    else:
        raise MismatchError(f"{name} did not raise {error}")
