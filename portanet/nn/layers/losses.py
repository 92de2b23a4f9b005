"""Losses as layers."""

from portanet.core.tensor import Tensor
from portanet.nn import functional as F
from portanet.nn.module import Module

__all__: list[str] = ["CrossEntropyLoss", "MSELoss"]


class _Loss(Module):
    def __init__(self, *, reduction: F.Reduction = "mean") -> None:
        self.reduction = reduction


class MSELoss(_Loss):
    """The mean of (input − target)². See `functional.mse_loss`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(input, target, reduction=self.reduction)


class CrossEntropyLoss(_Loss):
    """The mean of −log softmax(input)[target], for logits. See `functional.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(input, target, reduction=self.reduction)
