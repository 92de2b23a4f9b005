"""Affine maps."""

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.errors import ShapeError
from portanet.layout import Shape
from portanet.nn.quantized_weight import QuantizedWeight
from portanet.ops.operands import require, unify
from portanet.ops.operation import operation
from portanet.ops.pointwise import NUMBERS
from portanet.ops.primitives import cast

__all__ = ["linear"]


@operation(compute="operands")
def linear(input: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """input·weightᵀ + bias: (..., in) with weight (out, in) and bias (out,) gives (..., out)."""
    if isinstance(weight, QuantizedWeight):
        dtype, (x, *rest) = unify("linear", input, *([] if bias is None else [bias]), floats=True)
        check_features("linear", x.shape, weight.shape)
        return weight._affine(cast(x, dtype), *rest)
    dtype, (x, weight, *rest) = unify("linear", input, weight, *([] if bias is None else [bias]))
    require("linear", dtype, NUMBERS)
    check_features("linear", x.shape, weight.shape)
    return _affine(x, weight, *rest)


def check_features(name: str, input: Shape, weight: Shape) -> None:
    if len(weight) != 2 or input[-1:] != weight[1:]:
        raise ShapeError(
            f"{name}: an input of shape {input} does not fit a weight of shape {weight}, which is "
            "(out_features, in_features); reshape the input so that its last axis has in_features elements"
        )


@Op
def _affine(x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    return sum(bias, x @ weight.T)
