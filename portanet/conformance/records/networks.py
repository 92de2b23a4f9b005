"""The functions of `portanet.nn.functional`."""

import numpy as np

from portanet.conformance.calls import Call, integers, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import FLOATS, NUMBERS, Record
from portanet.conformance.records.elementwise import unary
from portanet.conformance.tolerances import CHOSEN, SOFTMAX, STATISTIC, SUM
from portanet.conformance.values import FINITE, MODERATE, TERMS, Domain
from portanet.dtypes import float32
from portanet.reference import networks

_HUGE_LOGITS = Domain(-100, 100, beyond="special")  # whose exponentials overflow `float32`
_PROBABILITIES = Domain(0, 1, beyond="nothing")


def _scores(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4)), MODERATE if d.smooth else d.option(MODERATE, _HUGE_LOGITS))
    return Call(x, **d.some(dim=d.axis(x.ndim)))


def _affine(d: Draw) -> Call:
    x, features = d.tensor(d.shape(range(1, 4)), TERMS), d.length(most=17)
    return Call(x, d.tensor((features, x.shape[-1]), TERMS), **d.some(bias=d.tensor((features,), TERMS)))


def _reduction(d: Draw) -> dict[str, str]:
    return d.some(reduction=d.option("sum", "none", "mean"))


def _estimates(d: Draw) -> Call:
    x = d.tensor(domain=MODERATE)
    return Call(x, d.tensor(x.shape, MODERATE), **_reduction(d))


def _classified(d: Draw) -> Call:
    logits = d.tensor(d.shape(range(1, 4), least=1), FINITE)
    classes = min(logits.ndim - 1, 1)
    others = tuple(length for axis, length in enumerate(logits.shape) if axis != classes)
    soft = d.option(False, False, True)
    target = (
        d.tensor(logits.shape, _PROBABILITIES) if soft else d.indices(others, logits.shape[classes], negative=False)
    )
    return Call(logits, target, **_reduction(d))


RECORDS = [
    unary("nn.functional.relu", lambda x: np.maximum(x, 0), CHOSEN, dtypes=NUMBERS),
    Record(
        "nn.functional.softmax",
        networks.softmax,
        _scores,
        SOFTMAX,
        floating=True,
        raises={ValueError: [Call(ones(2), dim=1)]},
    ),
    Record(
        "nn.functional.log_softmax",
        networks.log_softmax,
        _scores,
        STATISTIC,
        floating=True,
        raises={ValueError: [Call(ones(2), dim=1)]},
    ),
    Record(
        "nn.functional.linear",
        networks.linear,
        _affine,
        SUM,
        dtypes=NUMBERS,
        raises={ValueError: [Call(ones(2, 3), ones(3, 2))]},
    ),
    Record(
        "nn.functional.mse_loss",
        networks.mse_loss,
        _estimates,
        STATISTIC,
        floating=True,
        narrowest=float32,
        raises={ValueError: [Call(ones(3, 1), ones(3)), Call(ones(3), ones(3), reduction="max")]},
    ),
    Record(
        "nn.functional.cross_entropy",
        networks.cross_entropy,
        _classified,
        STATISTIC,
        dtypes=FLOATS,
        narrowest=float32,
        raises={IndexError: [Call(ones(1, 3), integers([3]))], ValueError: [Call(ones(2, 3), integers([0]))]},
    ),
]
