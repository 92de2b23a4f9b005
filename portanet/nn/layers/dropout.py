"""Dropout as a layer."""

from portanet.core.tensor import Tensor
from portanet.nn import functional as F
from portanet.nn.functional.dropout import as_probability
from portanet.nn.module import Module

__all__ = ["Dropout"]


class Dropout(Module):
    """In training, zeroes each element with probability p and divides the others by 1 − p. After `eval()`, nothing.

    `inplace` is accepted and changes nothing.
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = as_probability("Dropout", p), inplace

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"
