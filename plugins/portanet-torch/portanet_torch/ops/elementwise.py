"""Arithmetic, comparisons, activations and their gradients."""

import math
from collections.abc import Callable
from typing import Any

import portanet as pn
from portanet import Tensor
from portanet.nn import functional as F
from portanet_torch.ops.shared import pulled_back
from portanet_torch.results import Result
from portanet_torch.table import lowering, pointwise, predicate

_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    ceil copysign cos cosh erf exp expm1 floor floor_divide hypot log log10 log1p log2 logaddexp maximum minimum
    reciprocal remainder rsqrt sin sinh sqrt tan tanh trunc
"""
for _name in _SAME_NAME.split():
    pointwise(_name)(getattr(pn, _name))

_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "__lshift__": pn.bitwise_left_shift,
    "__rshift__": pn.bitwise_right_shift,
    "add": lambda x, y, alpha: x + _scaled(y, alpha),
    "addcdiv": lambda x, a, b, value: x + _scaled(a, value) / b,
    "addcmul": lambda x, a, b, value: x + _scaled(a, value) * b,
    "angle": lambda x: pn.where(pn.isnan(x), x, pn.astype(x < 0, x.dtype) * math.pi),
    "clamp": pn.clip,
    "clamp_max": pn.minimum,
    "clamp_min": pn.maximum,
    "elu": lambda x, alpha, scale, inner: scale * pn.where(x > 0, x, alpha * pn.expm1(pn.minimum(x, 0) * inner)),
    "exp2": lambda x: 2**x,
    "fill": lambda x, value: value,
    "fmax": lambda x, y: pn.where((x != x) | (y > x), y, x),
    "fmin": lambda x, y: pn.where((x != x) | (y < x), y, x),
    "hardtanh": pn.clip,
    "leaky_relu": lambda x, slope: pn.where(x > 0, x, x * slope),
    "lerp": lambda a, b, t: pn.where(abs(t) < 0.5, a + t * (b - a), b - (b - a) * (1 - t)),
    "masked_fill": lambda x, mask, value: pn.where(mask, value, x),
    "mul": pn.multiply,
    "neg": pn.negative,
    "relu": lambda x: pn.maximum(x, 0),
    "round.default": pn.round,
    "rsub": lambda x, y, alpha: y - _scaled(x, alpha),
    "sigmoid": F.sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "silu": F.silu,
    "sub": lambda x, y, alpha: x - _scaled(y, alpha),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold_backward": lambda grad, x, threshold: pn.where(x <= threshold, 0, grad),
    "where.self": lambda condition, x, y: pn.where(pn.astype(condition, pn.bool), x, y),
    "zero": pn.zeros_like,
}
for _name, _function in _ARITHMETIC.items():
    pointwise(_name)(_function)

_PREDICATES: dict[str, Callable[..., Tensor]] = {
    "eq": pn.equal,
    "ne": pn.not_equal,
    "lt": pn.less,
    "le": pn.less_equal,
    "gt": pn.greater,
    "ge": pn.greater_equal,
    "isnan": lambda x: x != x,
    "isinf": lambda x: pn.isinf(x) if x.dtype.is_float else x != x,
    "signbit": lambda x: pn.signbit(x) if x.dtype.is_float else x < 0,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda x, y: (x != 0) & (y != 0),
    "logical_or": lambda x, y: (x != 0) | (y != 0),
    "logical_xor": lambda x, y: (x != 0) ^ (y != 0),
    "bitwise_not": pn.bitwise_invert,
    "nextafter": pn.nextafter,  # like a predicate, it must not be widened
}
for _name, _function in _PREDICATES.items():
    predicate(_name)(_function)


def _scaled(x: Tensor, factor: Tensor | float) -> Tensor:
    """A factor that the caller left out is the number 1."""
    return x * factor if isinstance(factor, Tensor) else x


@pointwise("div")
def _divide(x: Tensor, y: Tensor, rounding: str | None = None) -> Tensor:
    if rounding is None:
        return x / y
    if rounding == "floor":
        return x // y
    if x.dtype.is_float:
        return pn.trunc(x / y)
    return x // y + pn.astype((x % y != 0) & ((x < 0) != (y < 0)), x.dtype)


@pointwise("fmod")
def _truncated_remainder(x: Tensor, y: Tensor) -> Tensor:
    return pn.copysign(abs(x) % abs(y), x) if x.dtype.is_float else x - _divide(x, y, "trunc") * y


pointwise("sgn", "sign")(lambda x: pn.astype(x > 0, x.dtype) - pn.astype(x < 0, x.dtype))
pointwise("hardshrink_backward", "softshrink_backward")(lambda grad, x, limit: pn.where(abs(x) <= limit, 0, grad))
pointwise("pow.Tensor_Tensor", "pow.Scalar")(pn.pow)


@pointwise("pow.Tensor_Scalar", constants=["exponent"])
def _power(x: Tensor, exponent: float) -> Tensor:
    cheaper: dict[float, Callable[[Tensor], Tensor]] = {
        1: lambda x: x,
        2: pn.square,
        3: lambda x: x * x * x,
        0.5: pn.sqrt,
        -0.5: pn.rsqrt,
        -1: pn.reciprocal,
    }
    if exponent < 0 and not x.dtype.is_float:
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    return cheaper[exponent](x) if exponent in cheaper else x**exponent


@pointwise("gelu")
def _gelu(x: Tensor, approximate: Any) -> Tensor:
    return F.gelu(x, approximate=approximate)


pointwise("gelu_backward")(lambda grad, x, approximate: pulled_back(lambda x: _gelu(x, approximate), grad, x)[0])
pointwise("silu_backward.default")(lambda grad, x: pulled_back(F.silu, grad, x)[0])

# Factories

pointwise("full.default", "full_like.default")(lambda like, value, *options: value)
pointwise("scalar_tensor")(lambda value, *options: value)


@lowering("arange.default", "arange.start", "arange.start_step")
def _arange(*args: Any, result: Result) -> Tensor:
    numbers = args[:-4]
    start, step = numbers[0] if len(numbers) > 1 else 0, numbers[2] if len(numbers) > 2 else 1
    if not result.dtype.is_float:
        return int(start) + pn.arange(result.shape[0]) * int(step)
    return start + pn.astype(pn.arange(result.shape[0]), result.dtype.arithmetic) * step
