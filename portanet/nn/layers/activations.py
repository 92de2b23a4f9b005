"""Activations as layers."""

from portanet.core.tensor import Tensor
from portanet.nn import functional as F
from portanet.nn.module import Module

__all__: list[str] = ["LogSoftmax", "ReLU", "Softmax"]


class ReLU(Module):
    """max(x, 0). `inplace` is accepted and changes nothing: no op overwrites a value that is still held."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x)


class _AlongAxis(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Softmax(_AlongAxis):
    """exp(x) / Σ exp(x) along `dim`."""

    def forward(self, x: Tensor) -> Tensor:
        return F.softmax(x, self.dim)


class LogSoftmax(_AlongAxis):
    """x − log Σ exp(x) along `dim`."""

    def forward(self, x: Tensor) -> Tensor:
        return F.log_softmax(x, self.dim)
