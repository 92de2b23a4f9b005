"""The losses."""

from collections.abc import Callable
from functools import partial
from typing import Any

from portanet.conformance.calls import Call, Input, integers, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import FLOATS, Record
from portanet.conformance.tolerances import STATISTIC, SUM
from portanet.conformance.values import FINITE, MODERATE, Domain
from portanet.dtypes import float32
from portanet.layout import Shape
from portanet.reference import losses

_PROBABILITIES = Domain(0, 1, beyond="nothing")
_UNCERTAIN = Domain(0.1, 0.9, beyond="nothing")  # clear of the poles of a logarithm
_LOGARITHMS = Domain(-4, 0, beyond="nothing")
_WEIGHTS = Domain(0.25, 1.5, beyond="nothing")

_MISFITS = [Call(ones(3, 1), ones(3)), Call(ones(3), ones(3), reduction="max")]
_NO_CLASS = [Call(ones(1, 3), integers([3])), Call(ones(1, 3), integers([-1]), reduction="none")]
_CLASS_MISFITS = [Call(ones(2, 3), integers([0])), Call(ones(1, 3), integers([0]), ones(2))]


def _reduction(d: Draw) -> dict[str, str]:
    return d.some(reduction=d.option("sum", "none", "mean"))


def _weight(d: Draw, shape: Shape) -> Input:
    return d.tensor(shape, _WEIGHTS, operand=False)


def _estimates(d: Draw, **settings: float) -> Call:
    x = d.tensor(domain=MODERATE)
    return Call(x, d.tensor(x.shape, MODERATE), **_reduction(d), **d.some(**settings))


def _binary(d: Draw) -> Call:
    logits = d.tensor(domain=FINITE)
    weights = d.some(weight=_weight(d, d.narrower(logits.shape)), pos_weight=_weight(d, logits.shape[-1:]))
    return Call(logits, d.tensor(logits.shape, _PROBABILITIES), **weights, **_reduction(d))


def _probabilities(d: Draw, shape: Shape) -> Input:
    return d.tensor(shape, _UNCERTAIN if d.smooth else _PROBABILITIES)


def _predicted(d: Draw) -> Call:
    x = _probabilities(d, d.shape())
    return Call(x, _probabilities(d, x.shape), **d.some(weight=_weight(d, d.narrower(x.shape))), **_reduction(d))


def _distributions(d: Draw) -> Call:
    x, options = d.tensor(domain=_LOGARITHMS), d.some(reduction=d.option("batchmean", "sum", "none"), log_target=True)
    return Call(x, d.tensor(x.shape, _LOGARITHMS) if "log_target" in options else _probabilities(d, x.shape), **options)


def _classified(d: Draw, *, may_be_soft: bool = False) -> Call:
    x = d.tensor(d.shape(range(1, 4), least=1), FINITE)
    axis = min(x.ndim - 1, 1)
    count, others = x.shape[axis], x.shape[:axis] + x.shape[axis + 1 :]
    options = _reduction(d) | d.some(weight=_weight(d, (count,)), **({"label_smoothing": 0.2} if may_be_soft else {}))
    if may_be_soft and d.option(False, False, True):
        return Call(x, d.tensor(x.shape, _PROBABILITIES), **options)
    ignoring = d.some(ignore_index=d.option(0, count))  # a class, or one past them
    return Call(x, d.indices(others, count + (count in ignoring.values()), negative=False), **options, **ignoring)


def _loss(name: str, arguments: Callable[[Draw], Call], **options: Any) -> Record:
    usual: dict[str, Any] = {"tolerance": STATISTIC, "narrowest": float32, "floating": "dtypes" not in options}
    return Record(f"nn.functional.{name}", getattr(losses, name), arguments, **(usual | options))


RECORDS = [
    _loss("mse_loss", _estimates, raises={ValueError: _MISFITS}),
    _loss("l1_loss", _estimates, raises={ValueError: _MISFITS}),
    _loss(
        "huber_loss", partial(_estimates, delta=2.5), raises={ValueError: [*_MISFITS, Call(ones(), ones(), delta=0)]}
    ),
    _loss(
        "smooth_l1_loss",
        lambda d: _estimates(d, beta=d.option(2.5, 0.0)),
        brief=True,
        raises={ValueError: [*_MISFITS, Call(ones(), ones(), beta=-1)]},
    ),
    _loss("kl_div", _distributions, brief=True, raises={ValueError: _MISFITS}),
    _loss(
        "binary_cross_entropy",
        _predicted,
        brief=True,
        raises={
            ValueError: [
                *_MISFITS,
                Call(ones(3), ones(3), ones(2, 3)),
                Call(Input([0.5, 1.5]), ones(2)),
                Call(ones(2), Input([0.5, -1])),
            ]
        },
    ),
    _loss(
        "binary_cross_entropy_with_logits",
        _binary,
        raises={
            ValueError: [*_MISFITS, Call(ones(3), ones(3), ones(2, 3)), Call(ones(3), ones(3), pos_weight=ones(2))]
        },
    ),
    _loss(
        "nll_loss",
        _classified,
        tolerance=SUM,
        dtypes=FLOATS,
        raises={IndexError: _NO_CLASS, ValueError: _CLASS_MISFITS, TypeError: [Call(ones(1, 3), ones(1, 3))]},
    ),
    _loss(
        "cross_entropy",
        partial(_classified, may_be_soft=True),
        dtypes=FLOATS,
        raises={
            IndexError: _NO_CLASS,
            ValueError: [
                *_CLASS_MISFITS,
                Call(ones(1, 3), integers([0]), label_smoothing=1.5),
                Call(ones(1, 3), ones(1, 3), ignore_index=0),
            ],
        },
    ),
]
