"""Affine layers."""

import math

from portanet.core.parameter import Parameter
from portanet.core.placement import DeviceLike
from portanet.core.precision import Precision
from portanet.core.tensor import Tensor
from portanet.nn import functional as F
from portanet.nn import init
from portanet.nn.module import Module
from portanet.ops.creation import zeros

__all__ = ["Linear"]


class Linear(Module):
    """y = x·Wᵀ + b, from (..., in_features) to (..., out_features).

    W is (out_features, in_features). W and b start uniform in ±1/√in_features. Under `param="ternary"` it computes
    as `BitLinear` does.
    """

    lora: Module | None = None
    """The adapter from `add_lora`, whose output is added to the layer's."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: DeviceLike | None = None
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(init.blank((out_features, in_features), self.precision.param, device))
        self.bias = Parameter(zeros(out_features, device=device)) if bias else None
        self.weight._convert(self.precision, self._storage_dtype("weight", self.precision))
        self.reset_parameters()

    @classmethod
    def _weights_are_ternary(cls, precision: Precision) -> bool:
        return precision.ternary

    def reset_parameters(self) -> None:
        init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
            init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        y = (F.bit_linear if self._weights_are_ternary(self._precision) else F.linear)(x, self.weight, self.bias)
        return y if self.lora is None else y + self.lora(x)

    def extra_repr(self) -> str:
        settings = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return settings + (", ternary=True" if self.precision.ternary else "")
