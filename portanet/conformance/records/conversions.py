"""Changes of dtype, and of an image's size."""

from typing import Any

import numpy as np

from portanet.conformance.calls import Call, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import NUMBERS, Record
from portanet.conformance.tolerances import STATISTIC
from portanet.conformance.values import FINITE, Domain
from portanet.dtypes import float32, float64, int8
from portanet.reference import Array, conversions, images

_PIXELS = Domain(-100, 100, beyond="nothing")


def _converted(d: Draw) -> Call:
    return Call(d.tensor(), d.other_dtype([float32, float64]) if d.smooth else d.other_dtype())


def _astype(x: Array, dtype: np.dtype[Any]) -> Array:
    """Floats are left for the comparison to round, since differences of rounded values would show no derivative."""
    return x if x.dtype.kind == "f" and dtype.kind not in "biu" else conversions.astype(x, dtype)


def _reinterpreted(d: Draw) -> Call:
    dtype = d.other_dtype()
    ratio = dtype.itemsize // d.dtype.itemsize
    return Call(d.tensor((*d.shape(range(3)), ratio) if ratio > 1 else None), dtype)


def _resized(d: Draw) -> Call:
    x = d.tensor((d.length(most=2), d.length(most=3), d.length(1, 9), d.length(1, 9)), FINITE if d.smooth else _PIXELS)
    return Call(x, (d.length(1), d.length(1)), **d.some(mode=d.option("nearest", "bilinear", "NEAREST")))


def _resized_smoothly(d: Draw) -> Call:
    mode = d.option(*["bicubic"] * d.dtype.is_float, "trilinear")
    lengths = [d.length(1, 5) for _ in range(2 if mode == "bicubic" else 3)]
    x = d.tensor((d.length(most=2), d.length(most=2), *lengths), FINITE if d.smooth else _PIXELS)
    return Call(x, tuple([d.length(1, 9) for _ in lengths]), mode)


RECORDS = [
    Record("astype", _astype, _converted, raises={TypeError: [Call(ones(2), "complex64")]}),
    Record("stable", np.asarray, lambda d: Call(d.tensor()), floating=True, narrowest=float32),
    Record(
        "bitcast_convert",
        conversions.bitcast_convert,
        _reinterpreted,
        widened=False,
        differentiable=False,
        raises={ValueError: [Call(ones(3, dtype=int8), float32), Call(ones(dtype=int8), float32)]},
    ),
    Record(
        "resize",
        images.resize,
        _resized,
        STATISTIC,
        dtypes=NUMBERS,
        raises={
            ValueError: [
                Call(ones(2, 2), (3, 3)),
                Call(ones(1, 1, 2, 2), (3, 3), mode="cubic"),
                Call(ones(1, 1, 2, 2), (3, 3), mode="trilinear"),
                Call(ones(1, 1, 2, 2, 2), (3, 3), mode="trilinear"),
            ],
            TypeError: [Call(ones(1, 1, 2, 2, dtype=int8), (3, 3), mode="bicubic")],
        },
    ),
    Record(
        "resize(x, mode='bicubic' or 'trilinear')",
        images.resize,
        _resized_smoothly,
        STATISTIC,
        dtypes=NUMBERS,
        brief=True,
    ),
]
