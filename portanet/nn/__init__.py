"""Layers and losses, with PyTorch's names, defaults, initial weights and `state_dict` keys."""

from portanet.core.parameter import Parameter
from portanet.nn import functional, init
from portanet.nn.containers import Sequential
from portanet.nn.layers import CrossEntropyLoss, Linear, LogSoftmax, MSELoss, ReLU, Softmax
from portanet.nn.module import Module

__all__ = [
    "CrossEntropyLoss", "Linear", "LogSoftmax", "MSELoss", "Module", "Parameter", "ReLU", "Sequential", "Softmax",
    "functional", "init",
]  # fmt: skip
