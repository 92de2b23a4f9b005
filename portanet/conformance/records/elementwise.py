"""The two forms that nearly every element-wise record takes."""

from collections.abc import Callable
from typing import Any

from portanet.conformance.calls import Call, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import ALL, Record
from portanet.conformance.tolerances import EXACT, Tolerance
from portanet.conformance.values import ANY, Domain
from portanet.dtypes import DType, uint64


def unary(
    name: str, reference: Callable[..., Any], tolerance: Tolerance = EXACT, domain: Domain = ANY, **options: Any
) -> Record:
    return Record(name, reference, lambda d: Call(d.tensor(domain=domain)), tolerance, arity=1, **options)


def binary(
    name: str,
    reference: Callable[..., Any],
    tolerance: Tolerance = EXACT,
    domains: tuple[Domain, Domain] = (ANY, ANY),
    dtypes: tuple[DType, ...] = ALL,
    **options: Any,
) -> Record:
    """The operands broadcast. Either may be a Python number, or the second of another dtype."""

    def arguments(d: Draw) -> Call:
        shape, (first, second) = d.shape(), domains
        form = "alike" if d.plain else d.option("alike", "alike", "mixed", "number second", "number first")
        other = d.other_dtype(partners(d.dtype, dtypes)) if form == "mixed" and not d.smooth else None
        left = d.number(first) if form == "number first" else d.tensor(d.narrower(shape), first)
        return Call(left, d.number(second) if form == "number second" else d.tensor(d.narrower(shape), second, other))

    misfits = Call(ones(2, 3, dtype=dtypes[0]), ones(2, dtype=dtypes[0]))
    return Record(
        name, reference, arguments, tolerance, arity=2, dtypes=dtypes, raises={ValueError: [misfits]}, **options
    )


def partners(dtype: DType, among: tuple[DType, ...]) -> list[DType]:
    """The dtypes that promote with `dtype`."""
    return [other for other in among if not (uint64 in (dtype, other) and "int" in (dtype.kind, other.kind))]
