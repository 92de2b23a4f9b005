"""Random ops: what a few thousand draws must look like."""

from collections.abc import Callable
from math import sqrt
from typing import Any

import numpy as np

import portanet as pn
from portanet.conformance.calls import Call, ones
from portanet.conformance.record import FLOATS, INTEGERS, RandomRecord
from portanet.dtypes import DType
from portanet.reference.elementwise import erf

_SHAPE = (67, 61)
_WEIGHTS = np.array([1, 0, 4, 2, 1])


def _categories(op: Callable[..., pn.Tensor], dtype: DType, **options: Any) -> pn.Tensor:
    """Each row is drawn from without replacement, but its first draw follows the weights."""
    weights = pn.asarray(np.tile(_WEIGHTS, (1000, 1)), dtype=dtype)
    with_replacement = op(weights, 3, replacement=True, **options)
    return pn.concat([with_replacement, op(weights, 4, **options)[:, :1]], axis=1)


def _permutations(op: Callable[..., pn.Tensor], dtype: DType, **options: Any) -> pn.Tensor:
    return op(100, dtype=dtype, **options)


RECORDS = [
    RandomRecord(
        "rand",
        lambda op, dtype, **options: op(_SHAPE, dtype=dtype, **options),
        distribution=lambda x: x,
        allowed=lambda x: (x >= 0) & (x < 1),
        dtypes=FLOATS,
        raises={ValueError: [Call((-1,))]},
    ),
    RandomRecord(
        "randn",
        lambda op, dtype, **options: op(_SHAPE, dtype=dtype, **options),
        distribution=lambda x: (1 + erf(x / sqrt(2))) / 2,
        allowed=lambda x: np.abs(x) < 7,
        dtypes=FLOATS,
        raises={ValueError: [Call((-1,))]},
    ),
    RandomRecord(
        "randint",
        lambda op, dtype, **options: op(3, 10, _SHAPE, dtype=dtype, **options),
        distribution=lambda x: (x - 2) / 7,
        allowed=lambda x: (x >= 3) & (x < 10),
        dtypes=INTEGERS,
        raises={ValueError: [Call(3, 3, (2,)), Call(0, 300, (2,), dtype=pn.uint8)]},
    ),
    RandomRecord(
        "randperm",
        _permutations,
        distribution=lambda x: (x + 1) / 100,
        allowed=lambda x: np.sort(x) == np.arange(100),
        dtypes=INTEGERS,
        raises={ValueError: [Call(-1), Call(300, dtype=pn.uint8)]},
    ),
    RandomRecord(
        "multinomial",
        _categories,
        distribution=lambda x: (np.cumsum(_WEIGHTS) / _WEIGHTS.sum())[x.astype(int)],
        allowed=lambda x: np.isin(x, np.flatnonzero(_WEIGHTS)),
        dtypes=FLOATS,
        raises={ValueError: [Call(ones(3), 4), Call(ones(), 1)]},
    ),
]
