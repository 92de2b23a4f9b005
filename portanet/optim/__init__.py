"""Optimizers and learning-rate schedules, with PyTorch's names, defaults and `state_dict` keys."""

from portanet.optim import lr_scheduler
from portanet.optim.adam import Adam
from portanet.optim.optimizer import Optimizer
from portanet.optim.sgd import SGD

__all__ = ["SGD", "Adam", "Optimizer", "lr_scheduler"]
