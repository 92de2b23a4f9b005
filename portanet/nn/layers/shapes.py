"""Layers that only rearrange or resize."""

from typing import Any

from portanet.core.tensor import Tensor
from portanet.nn.module import Module
from portanet.ops.operands import as_tensor

__all__ = ["Flatten", "Identity"]


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can be built in the place of any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, inclusive: by default (batch, ...) gives (batch, the rest)."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        return as_tensor("Flatten", x).flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return f"start_dim={self.start_dim}, end_dim={self.end_dim}"
