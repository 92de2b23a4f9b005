"""Affine maps with weights of −1, 0 and +1: BitNet's absmean quantization, with a straight-through estimator.

Compare `WeightQuant` in transformers/integrations/bitnet.py. That has one scale a matrix, and this has one a row.
"""

from math import prod

from portanet.core.dispatch import Like, Op
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import DType, float32, float64
from portanet.errors import ShapeError
from portanet.nn.functional.linear_maps import check_features, linear
from portanet.nn.quantized_weight import QuantizedWeight
from portanet.ops.operands import as_tensor, require, result_dtype, unify
from portanet.ops.operation import as_operand, operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.primitives import cast, reshape, total

__all__ = ["bit_linear"]


@operation(compute="nothing")
def bit_linear(input: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """τ·(input·qᵀ) + bias: (..., in) with latent weights (out, in) and bias (out,) gives (..., out).

    τ is the mean of |weight| over each row, and q is +1 above τ/2, −1 below −τ/2, else 0. Both come from `weight` as it
    is stored, and the result has the dtype of `input` and `bias`. The gradient goes straight through: `weight` gets
    that of τ·q. A weight that is already packed is used as it is.
    """
    if isinstance(weight, QuantizedWeight):
        return linear(input, weight, bias)
    _, (weight, _) = unify("bit_linear", as_tensor("bit_linear", weight), input)
    require("bit_linear", weight.dtype, FLOATS)
    x, bias, dtype = _operands(input, weight.shape, bias)
    return _bit_linear(x, weight, bias, dtype=float64 if weight.dtype is float64 else dtype)


def _operands(input: Tensor, weight_shape: tuple[int, ...], bias: Tensor | None) -> tuple[Tensor, Tensor, DType]:
    """The input and the bias as a `forward` reads them, and the result's dtype."""
    _, given = unify("bit_linear", input, *([] if bias is None else [bias]), floats=True)
    x, *rest = [as_operand(each if each.dtype.is_float else cast(each, float32)) for each in given]
    check_features("bit_linear", x.shape, weight_shape)
    if rest and rest[0].shape != weight_shape[:1]:
        raise ShapeError(f"bit_linear: a bias of shape {rest[0].shape} does not fit; it needs {weight_shape[:1]}")
    return x, rest[0] if rest else literal(0, x.dtype, x.device, weight_shape[:1]), result_dtype([x, *rest])


def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """q (out, in) and τ (out,), in `float32` or wider."""
    wide = cast(weight, weight.dtype.arithmetic)
    scale = total(abs(wide), axes=(1,)) / max(weight.shape[1], 1)
    threshold = reshape(scale / 2, (len(scale), 1))
    return cast(wide > threshold, wide.dtype) - cast(wide < -threshold, wide.dtype), scale


@Op
def _bit_linear(x: Tensor, weight: Tensor, bias: Tensor, *, dtype: DType) -> Tensor:
    """It rounds once: x·qᵀ alone is 1/τ times too large, and could overflow half precision."""
    x, signs, scale, bias = (cast(each, dtype.arithmetic) for each in (x, *quantized(weight), bias))
    return cast((x @ signs.T) * scale + bias, dtype)


@Op
def _effective(weight: Tensor, *, dtype: DType) -> Tensor:
    signs, scale = quantized(weight)
    return cast(signs * reshape(scale, (len(scale), 1)), dtype)


def _rows(x: Tensor) -> Tensor:
    return reshape(x, (prod(x.shape[:-1]), x.shape[-1]))


def _to_input(grad: Tensor, weight: Tensor, like: Like) -> Tensor:
    return cast(grad @ _effective(weight, dtype=grad.dtype), like.dtype)


_effective.derivatives(weight=lambda grad, like: cast(grad, like.dtype))
_bit_linear.derivatives(
    x=_to_input,
    weight=lambda grad, x, like: cast(_rows(grad).T @ _rows(x), like.dtype),
    bias=lambda grad, like: cast(total(_rows(grad), axes=(0,)), like.dtype),
)
