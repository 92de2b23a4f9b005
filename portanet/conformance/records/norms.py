"""The norms and position encodings."""

from math import prod
from typing import Any

import numpy as np

from portanet.conformance.calls import Call, integers, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.layouts import Array
from portanet.conformance.record import FLOATS, Record
from portanet.conformance.tolerances import STATISTIC, ErrorContext, Tolerance
from portanet.conformance.values import FINITE, MODERATE, Domain
from portanet.layout import Shape
from portanet.reference import norms, positions

_FAR_FROM_ZERO = Domain(1000, 1008, beyond="nothing")  # where mean(x²) − mean(x)² has no digit left
_STRETCHES = Domain(1, 32, beyond="nothing")
_VARIANCES = Domain(0.25, 4, beyond="nothing")


def _of_norm(seen: ErrorContext) -> Array:
    parameters = max([1, *[np.abs(each).max(initial=0) for each in seen.operands[1:]]])
    return np.asarray(seen.epsilon * (16 + 2 * np.sqrt(seen.result.size)) * (np.abs(seen.result) + parameters))


NORM = Tolerance(
    "norm",
    "(16 + 2 √n) ε of the result plus the largest parameter or 1, whatever the mean, since two sums round in turn.",
    _of_norm,
)
ANGLE = Tolerance(
    "angle",
    "(16 + 18 × 20) ε of twice the largest operand plus one, since `pow`'s 16 ulp go into angles of up to 20 radians.",
    lambda seen: (16 + 18 * 20) * seen.epsilon * (2 * np.abs(seen.operands[0]).max(initial=0) + 1),
)


def _affine(d: Draw, shape: Shape) -> dict[str, Any]:
    return d.some(weight=d.tensor(shape, FINITE), bias=d.tensor(shape, FINITE), eps=0.25)


def _domain(d: Draw) -> Domain:
    return MODERATE if d.smooth else d.option(MODERATE, _FAR_FROM_ZERO)


def _rows(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4)), _domain(d))
    shape = x.shape[d.option(*range(-1, -x.ndim - 1, -1)) :]
    return Call(x, shape, **_affine(d, shape))


def _uncentred_rows(d: Draw) -> Call:
    call = _rows(d)
    call.kwargs.pop("bias", None)
    return Call(
        *call.args, **{"eps": 1e-6} | call.kwargs
    )  # the default depends on a dtype that the reference never sees


def _groups(d: Draw) -> Call:
    batch, *rest = d.shape(range(1, 4), elements=24)
    groups = d.length(1, 3)
    channels = groups * d.length(most=4)
    return Call(d.tensor((batch, channels, *rest), _domain(d)), groups, **_affine(d, (channels,)))


def _batches(d: Draw) -> Call:
    batch, channels, *rest = d.shape(range(2, 5))
    if training := d.option(True, True, False):
        batch += batch * np.prod(rest) == 1
    x = d.tensor((int(batch), channels, *rest), _domain(d))
    running = [None if training else d.tensor((channels,), each, operand=False) for each in (FINITE, _VARIANCES)]
    return Call(x, *running, training=training, **_affine(d, (channels,)))


def _instances(d: Draw) -> Call:
    batch, channels, *rest = d.shape(range(3, 6))
    x = d.tensor((batch, channels, *rest[:-1], rest[-1] + (prod(rest) == 1)), _domain(d))
    if d.option(True, True, False):
        return Call(x, **_affine(d, (channels,)))
    running = [d.tensor((channels,), each, operand=False) for each in (FINITE, _VARIANCES)]
    return Call(x, *running, use_input_stats=False, **_affine(d, (channels,)))


def _along(d: Draw, ndim: int, dim: Any) -> dict[str, Any]:
    """The default `dim` needs two axes. The larger `eps` is above some norms."""
    return (d.some(dim=dim) if ndim > 1 else {"dim": dim}) | d.some(eps=2.0)


def _vectors(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4)), FINITE)
    dim = d.option(d.axis(x.ndim), d.order(x.ndim)[:2])
    return Call(x, **_along(d, x.ndim, dim), **d.some(p=d.option(1, 3, np.inf)))


def _pairs(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4)), FINITE)
    return Call(x, d.tensor(d.narrower(x.shape), FINITE), **_along(d, x.ndim, d.axis(x.ndim)))


def _sequence(d: Draw, width: int, **options: Any) -> Call:
    leading, length = d.shape(range(3), elements=6), d.length(most=9)
    shape = d.option((), (length,), (*[d.option(each, 1) for each in leading], length))
    places = d.option(d.indices(shape, 11), d.integer(0, 11))
    return Call(d.tensor((*leading, length, width), FINITE), **d.some(positions=places, base=50.0, **options))


def _rotated(d: Draw) -> Call:
    pairs = d.length(most=5)
    return _sequence(d, 2 * pairs, interleaved=True, divisors=d.tensor((pairs,), _STRETCHES, operand=False))


_NOT_POSITIONS: dict[type[Exception], list[Call]] = {
    ValueError: [
        Call(ones(4)),
        Call(ones(3, 4), integers([0])),
        Call(ones(2, 2, 3, 4), integers([[0, 1, 2]] * 2)),
        Call(ones(2, 1, 4), integers([[0]] * 3)),
        Call(ones(3, 4), base=0.0),
    ],
    TypeError: [Call(ones(3, 4), ones(3)), Call(ones(3, 4), 0.5), Call(ones(3, 4), [0, 1, 2])],
}
_NOT_ROWS = [Call(ones(2, 3), (2,)), Call(ones(3), ()), Call(ones(3), (3,), ones(1)), Call(ones(3), (3,), eps=-1.0)]

RECORDS = [
    Record("nn.functional.layer_norm", norms.layer_norm, _rows, NORM, dtypes=FLOATS, raises={ValueError: _NOT_ROWS}),
    Record(
        "nn.functional.rms_norm", norms.rms_norm, _uncentred_rows, NORM, dtypes=FLOATS, raises={ValueError: _NOT_ROWS}
    ),
    Record(
        "nn.functional.group_norm",
        norms.group_norm,
        _groups,
        NORM,
        dtypes=FLOATS,
        raises={ValueError: [Call(ones(2, 3), 2), Call(ones(2, 3), 0), Call(ones(4), 2), Call(ones(2, 4), 2, ones(2))]},
    ),
    Record(
        "nn.functional.batch_norm",
        norms.batch_norm,
        _batches,
        NORM,
        dtypes=FLOATS,
        raises={
            ValueError: [
                Call(ones(1, 3), None, None, training=True),
                Call(ones(2, 3), None, None),
                Call(ones(2, 3), ones(3), None, training=True),
                Call(ones(2, 3), ones(2), ones(2)),
                Call(ones(3), ones(3), ones(3)),
            ]
        },
    ),
    Record(
        "nn.functional.instance_norm",
        norms.instance_norm,
        _instances,
        NORM,
        dtypes=FLOATS,
        brief=True,
        raises={
            ValueError: [
                Call(ones(2, 3)),
                Call(ones(2, 3, 1)),
                Call(ones(2, 3, 4), ones(3)),
                Call(ones(2, 3, 4), use_input_stats=False),
                Call(ones(2, 3, 4), weight=ones(4)),
            ]
        },
    ),
    Record(
        "nn.functional.normalize",
        norms.normalize,
        _vectors,
        NORM,
        dtypes=FLOATS,
        brief=True,
        raises={ValueError: [Call(ones(3)), Call(ones(2, 3), eps=-1.0)]},
    ),
    Record(
        "nn.functional.cosine_similarity",
        norms.cosine_similarity,
        _pairs,
        STATISTIC,
        dtypes=FLOATS,
        brief=True,
        raises={ValueError: [Call(ones(3), ones(3)), Call(ones(2, 3), ones(2, 4)), Call(ones(3), ones(3), 0, -1.0)]},
    ),
    Record(
        "nn.functional.rotary",
        positions.rotary,
        _rotated,
        ANGLE,
        dtypes=FLOATS,
        raises=_NOT_POSITIONS
        | {ValueError: [Call(ones(2, 3)), Call(ones(2, 4), divisors=ones(4)), *_NOT_POSITIONS[ValueError]]},
    ),
    Record(
        "nn.functional.sinusoidal_positions",
        positions.sinusoidal_positions,
        lambda d: _sequence(d, d.length(most=9)),
        ANGLE,
        dtypes=FLOATS,
        raises=_NOT_POSITIONS,
    ),
]
