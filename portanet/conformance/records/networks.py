"""Activations, and the plain layers of `portanet.nn.functional`."""

from collections.abc import Callable, Sequence
from functools import partial
from math import comb
from typing import Any

import numpy as np

import portanet as pn
from portanet.conformance.calls import Call, integers, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import FLOATS, NUMBERS, Described, RandomRecord, Record
from portanet.conformance.records.elementwise import unary
from portanet.conformance.tolerances import CHOSEN, LIBRARY, SOFTMAX, STATISTIC, SUM, ErrorContext, Tolerance, ulps
from portanet.conformance.values import FINITE, MODERATE, TERMS, Domain
from portanet.dtypes import DType
from portanet.layout import Shape
from portanet.nn import functional as F
from portanet.reference import images, networks

_HUGE_LOGITS = Domain(-100, 100, beyond="special")  # whose exponentials overflow `float32`
_AROUND_THE_IMAGE = Domain(-2, 2, beyond="nothing")
_TRIALS = 8  # of dropout, with a quarter's chance of surviving each
_SURVIVALS = np.cumsum([comb(_TRIALS, k) * 0.25**k * 0.75 ** (_TRIALS - k) for k in range(_TRIALS + 1)])


def _of_interpolation(seen: ErrorContext) -> float:
    x = seen.operands[0]
    return seen.epsilon * float(np.abs(x).max(initial=0)) * sum(2 + 4 * length for length in x.shape[2:])


_SCALED = ulps(2, "The factor is rounded, and then the product.")
_GATED = Tolerance(
    "gated",
    "8 ε of the result for `exp` and a division, plus ε², since the gate underflows before the product does.",
    lambda seen: seen.epsilon * (8 * np.abs(seen.result) + seen.epsilon),
)
_GELU = Tolerance(
    "gelu",
    "10 ε of the result plus \\|x\\| up to 10, since 1 + erf cancels for negative x, and `erf` may be 16 ulp off.",
    lambda seen: 10 * seen.epsilon * (np.abs(seen.result) + np.minimum(np.abs(seen.operands[0]), 10)),
)
_INTERPOLATION = Tolerance(
    "interpolation",
    "(2 + 4 n) ε of the largest operand for each axis of length n, since a weight comes from a rounded position.",
    _of_interpolation,
)


def _scores(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4)), MODERATE if d.smooth else d.option(MODERATE, _HUGE_LOGITS))
    return Call(x, **d.some(dim=d.axis(x.ndim)))


def _affine(d: Draw) -> Call:
    x, features = d.tensor(d.shape(range(1, 4)), TERMS), d.length(most=17)
    return Call(x, d.tensor((features, x.shape[-1]), TERMS), **d.some(bias=d.tensor((features,), TERMS)))


def _halves(d: Draw) -> Call:
    shape = list(d.shape(range(1, 4), elements=150))
    options = d.some(dim=d.axis(len(shape)))
    shape[options.get("dim", -1)] *= 2
    return Call(d.tensor(tuple(shape), MODERATE), **options)


def _lookup(d: Draw) -> Call:
    table = d.tensor(d.shape([2], least=1))
    rows = table.shape[0]
    padding = {} if d.smooth else d.some(padding_idx=d.integer(-rows, rows - 1))  # its row's gradient is withheld
    return Call(d.indices(d.shape(range(3), elements=20), rows, negative=False), table, **padding)


def _resampling(d: Draw, domain: Domain, ranks: Sequence[int] = range(3, 6)) -> tuple[Any, dict[str, Any]]:
    x = d.tensor(d.shape(ranks, least=1, elements=100), domain)
    size = tuple(d.integer(2 if d.plain else 1, 7) for _ in x.shape[2:])
    return x, d.option({"size": size}, {"size": size[0]}, {"scale_factor": 2})


def _nearest(d: Draw) -> Call:
    x, amount = _resampling(d, MODERATE)
    return Call(x, **amount, **d.some(mode=d.option("nearest", "nearest-exact")))


def _linear(d: Draw) -> Call:
    x, amount = _resampling(d, FINITE)
    return Call(x, **amount, mode=("linear", "bilinear", "trilinear")[x.ndim - 3], **d.some(align_corners=d.flag()))


def _cubic(d: Draw) -> Call:
    x, amount = _resampling(d, FINITE, [4])
    return Call(x, **amount, mode="bicubic", **d.some(align_corners=d.flag()))


def _warping(d: Draw) -> Call:
    mode = d.option("bilinear", "nearest", "bicubic")
    x = d.tensor(d.shape([4] if mode == "bicubic" else [4, 5], least=1, elements=100), FINITE)
    shape = (x.shape[0], *[d.length(most=3) for _ in x.shape[2:]], x.ndim - 2)
    points = d.values(shape, _AROUND_THE_IMAGE)
    if mode == "nearest" and not d.smooth:  # places that are exact, since rounding one could pick another pixel
        points = np.round(points.astype(np.float64) * 16) / 16
    options = d.some(padding_mode=d.option("border", "reflection", "zeros"), align_corners=d.option(True, True, False))
    return Call(x, d.holding(points), **({} if mode == "bilinear" else {"mode": mode}), **options)


def _transform(d: Draw) -> Call:
    batch, lengths = d.length(most=3), [d.length(1, 5) for _ in range(d.option(2, 3))]
    theta = d.tensor((batch, len(lengths), len(lengths) + 1), FINITE)
    return Call(theta, (batch, 3, *lengths), **d.some(align_corners=d.option(True, True, False)))


def _blocks(d: Draw, *powers: int) -> Call:
    """The channels, height and width are multiples of these powers of the factor."""
    factor, (*leading, channels, height, width) = d.option(2, 1, 3), d.shape(range(3, 6), elements=24)
    lengths = [length * factor**power for length, power in zip((channels, height, width), powers, strict=True)]
    return Call(d.tensor((*leading, *lengths)), factor)


def _surviving_channels(count: int, op: Callable[..., pn.Tensor], dtype: DType, **_: Any) -> pn.Tensor:
    """A channel has two elements, so one that is half dropped makes a count that is not whole."""
    x = pn.full((3001, _TRIALS, *[1] * (count - 1), 2), 0.125, dtype=dtype)
    return op(x, 0.75).reshape(3001, -1).sum(1)


def _dropout(name: str, sample: Callable[..., pn.Tensor], shape: Shape, *misshapen: Call) -> RandomRecord:
    return RandomRecord(
        f"nn.functional.{name}",
        sample,
        distribution=lambda x: _SURVIVALS[x.astype(int)],
        allowed=lambda x: np.isin(x, range(_TRIALS + 1)),
        dtypes=FLOATS,
        raises={
            ValueError: [Call(ones(*shape), 1.5), Call(ones(*shape), -0.1), *misshapen],
            TypeError: [Call(ones(*shape, dtype="int32"))],
        },
    )


def _survivors(op: Callable[..., pn.Tensor], dtype: DType, **_: Any) -> pn.Tensor:
    """Dropout takes no generator. Each survivor is scaled to 1."""
    return op(pn.full((3001, _TRIALS), 0.25, dtype=dtype), 0.75).sum(1)


def _activation(
    name: str, reference: Callable[..., Any], tolerance: Tolerance, *refused: Call, **settings: Any
) -> Record:
    """With `settings`, a second record for the op."""
    form = ", ".join(f"{setting}={value!r}" for setting, value in settings.items())
    if settings:
        through = partial(getattr(F, name), **settings)
        return unary(f"nn.functional.{name}(x, {form})", reference, tolerance, floating=True, through=through)
    raises = {ValueError: refused} if refused else {}
    return unary(f"nn.functional.{name}", reference, tolerance, floating=True, raises=raises)


RECORDS: list[Described] = [
    unary("nn.functional.relu", lambda x: np.maximum(x, 0), CHOSEN, dtypes=NUMBERS),
    _activation("leaky_relu", networks.leaky_relu, _SCALED),
    _activation("leaky_relu", partial(networks.leaky_relu, negative_slope=0.3), _SCALED, negative_slope=0.3),
    _activation("elu", networks.elu, LIBRARY),
    _activation("elu", partial(networks.elu, alpha=0.7), LIBRARY, alpha=0.7),
    _activation("gelu", networks.gelu, _GELU, Call(ones(2), approximate="sigmoid")),
    _activation("gelu", networks.tanh_gelu, _GELU, approximate="tanh"),
    _activation("silu", networks.silu, _GATED),
    _activation("sigmoid", networks.sigmoid, LIBRARY),
    _activation("tanh", np.tanh, LIBRARY),
    _activation("softplus", networks.softplus, LIBRARY, Call(ones(2), beta=0)),
    _activation("softplus", partial(networks.softplus, beta=2, threshold=5), LIBRARY, beta=2, threshold=5),
    Record(
        "nn.functional.swiglu",
        networks.swiglu,
        _halves,
        _GATED,
        floating=True,
        raises={ValueError: [Call(ones(2, 3)), Call(ones(2), dim=1)]},
    ),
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
        "nn.functional.embedding",
        networks.embedding,
        _lookup,
        raises={
            IndexError: [
                Call(integers([4]), ones(4, 2)),
                Call(integers([-1]), ones(4, 2)),
                Call(integers([0]), ones(0, 2)),
            ],
            TypeError: [Call(ones(1), ones(4, 2))],
            ValueError: [
                Call(integers([0]), ones(4)),
                Call(integers([0]), ones(4, 2), padding_idx=4),
                Call(integers([0]), ones(4, 2), max_norm=1.0),
            ],
        },
    ),
    Record(
        "nn.functional.interpolate",
        networks.interpolate,
        _nearest,
        raises={
            ValueError: [
                Call(ones(2, 2), 4),
                Call(ones(1, 1, 2)),
                Call(ones(1, 1, 2), 4, 2.0),
                Call(ones(1, 1, 2), (4, 4)),
                Call(ones(1, 1, 2), scale_factor=0.25),
                Call(ones(1, 1, 2), scale_factor=-1.0),
                Call(ones(1, 1, 2), 4, align_corners=True),
                Call(ones(1, 1, 2), 4, mode="bilinear"),
                Call(ones(1, 1, 2), 4, mode="bicubic"),
                Call(ones(1, 1, 2, 2), 4, mode="area"),
            ]
        },
    ),
    Record("nn.functional.interpolate(x, mode='linear')", networks.interpolate, _linear, _INTERPOLATION, dtypes=FLOATS),
    Record(
        "nn.functional.interpolate(x, mode='bicubic')",
        networks.interpolate,
        _cubic,
        _INTERPOLATION,
        dtypes=FLOATS,
        brief=True,
    ),
    Record(
        "nn.functional.grid_sample",
        images.grid_sample,
        _warping,
        _INTERPOLATION,
        dtypes=FLOATS,
        brief=True,
        raises={
            ValueError: [
                Call(ones(1, 2, 2), ones(1, 2, 1)),
                Call(ones(1, 1, 2, 2), ones(2, 2, 2, 2)),
                Call(ones(1, 1, 2, 2), ones(1, 2, 2, 3)),
                Call(ones(1, 1, 0, 2), ones(1, 2, 2, 2)),
                Call(ones(1, 1, 2, 2), ones(1, 2, 2, 2), mode="linear"),
                Call(ones(1, 1, 2, 2), ones(1, 2, 2, 2), padding_mode="reflect"),
                Call(ones(1, 1, 2, 2, 2), ones(1, 2, 2, 2, 3), mode="bicubic"),
            ]
        },
    ),
    Record(
        "nn.functional.affine_grid",
        images.affine_grid,
        _transform,
        STATISTIC,
        dtypes=FLOATS,
        brief=True,
        raises={
            ValueError: [
                Call(ones(1, 2, 3), (2, 2)),
                Call(ones(1, 2, 3), (2, 1, 2, 2)),
                Call(ones(1, 2, 3), (1, 1, 2, 2, 2)),
                Call(ones(1, 2, 3), (1, 1, 0, 2)),
            ]
        },
    ),
    Record(
        "nn.functional.pixel_shuffle",
        images.pixel_shuffle,
        lambda d: _blocks(d, 2, 0, 0),
        brief=True,
        raises={ValueError: [Call(ones(4, 4), 2), Call(ones(6, 2, 2), 2), Call(ones(4, 2, 2), 0)]},
    ),
    Record(
        "nn.functional.pixel_unshuffle",
        images.pixel_unshuffle,
        lambda d: _blocks(d, 0, 1, 1),
        brief=True,
        raises={ValueError: [Call(ones(4, 4), 2), Call(ones(1, 2, 3), 2), Call(ones(4, 2, 2), 0)]},
    ),
    _dropout("dropout", _survivors, (2,)),
    *[
        _dropout(f"dropout{count}d", partial(_surviving_channels, count), (2,) * (count + 2), Call(ones(*[2] * count)))
        for count in (1, 2, 3)
    ],
]
