"""Dropout."""

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import bool_, float32
from portanet.errors import ArgumentError
from portanet.layout import Shape
from portanet.nn.functional.activations import refuse_inplace
from portanet.ops import counters
from portanet.ops.logic import where
from portanet.ops.operands import as_real, as_tensor, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.primitives import cast, reshape
from portanet.ops.random import default_generator

__all__ = ["dropout"]


def as_probability(name: str, p: float) -> float:
    if not 0 <= as_real(name, p) <= 1:
        raise ArgumentError(f"{name}: {p} is not a probability of dropping an element; use 0 to 1")
    return float(p)


@operation()
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In `training`, each element becomes 0 with probability p, and the others are divided by 1 − p.

    The mask comes from the default stream on the device, which is the same on every engine, but is not PyTorch's.
    """
    refuse_inplace("dropout", inplace)
    x, p = as_tensor("dropout", input), as_probability("dropout", p)
    require("dropout", x.dtype, FLOATS)
    if p == 0 or not training:
        return reshape(x, x.shape)
    if p == 1:
        return _dropout(x, literal(False, bool_, x.device), scale=1.0)
    return _dropout(x, _survivors(default_generator._next_key(x.device), shape=x.shape, p=p), scale=1 / (1 - p))


@Op
def _survivors(key: Tensor, *, shape: Shape, p: float) -> Tensor:
    return counters.uniform(key, shape=shape, dtype=float32) >= p


@Op
def _dropout(x: Tensor, survivors: Tensor, *, scale: float) -> Tensor:
    return cast(where(survivors, cast(x, x.dtype.arithmetic) * scale, 0), x.dtype)


_dropout.derivatives(x=lambda grad, survivors, scale: _dropout(grad, survivors, scale=scale), survivors=None)
