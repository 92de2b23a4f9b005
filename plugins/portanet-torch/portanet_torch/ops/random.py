"""Random numbers, all computed on the device."""

import math
from typing import Any

import portanet as pn
from portanet import Tensor
from portanet_torch.device import generator
from portanet_torch.results import Result
from portanet_torch.table import lowering


def _uniform(shape: tuple[int, ...], dtype: pn.DType) -> Tensor:
    return pn.rand(shape, dtype=dtype if dtype.is_float else pn.float32, generator=generator)


def _wide_uniform(x: Tensor) -> Tensor:
    return _uniform(x.shape, x.dtype.arithmetic)


def _normal(x: Tensor, mean: float, std: float, _: None) -> Tensor:
    return mean + std * pn.randn(x.shape, dtype=x.dtype.arithmetic, generator=generator)


def _integers(x: Tensor, low: int, high: int | None) -> Tensor:
    """With no upper limit, up to the largest that the dtype holds exactly."""
    if high is None and x.dtype.is_float:
        high = int(2 / pn.finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype is pn.bool else min(pn.iinfo(x.dtype).max + 1, 2**63)
    return pn.randint(low, high, x.shape, generator=generator)


lowering("uniform_")(
    lambda x, low, high, _: low + (high - low) * pn.astype(_uniform(x.shape, x.dtype), x.dtype.arithmetic)
)
lowering("normal_")(_normal)
lowering("log_normal_")(lambda *args: pn.exp(_normal(*args)))
lowering("exponential_")(lambda x, rate, _: -pn.log1p(-pn.maximum(_wide_uniform(x), 2.0**-25)) / rate)
lowering("cauchy_")(lambda x, median, sigma, _: median + sigma * pn.tan(math.pi * (_wide_uniform(x) - 0.5)))
lowering("geometric_")(lambda x, p, _: pn.floor(pn.log1p(-_wide_uniform(x)) / math.log1p(-p)) + 1)
lowering("bernoulli_")(lambda x, p, _: _wide_uniform(x) < p)
lowering("random_.default")(lambda x, _: _integers(x, 0, None))
lowering("random_.to")(lambda x, high, _: _integers(x, 0, high))
lowering("random_.from")(lambda x, low, high, _: _integers(x, low, high))
lowering("multinomial")(lambda x, count, replacement, _: pn.multinomial(x, count, replacement, generator=generator))


@lowering("randperm")
def _permutation(n: int, *options: Any, result: Result) -> Tensor:
    return pn.randperm(n, generator=generator)


@lowering("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    if train is False:
        return [x, pn.ones(x.shape, dtype=pn.bool)]
    keep = _uniform(x.shape, pn.float32) >= p
    return [_scaled(x, keep, 1 / (1 - p) if p < 1 else 0), keep]


@lowering("native_dropout_backward")
def _scaled(x: Tensor, keep: Tensor, scale: float) -> Tensor:
    return pn.astype(x, x.dtype.arithmetic) * (pn.astype(keep, x.dtype.arithmetic) * scale)
