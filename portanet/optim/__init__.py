"""Optimizers, learning-rate schedules and loss scaling, with PyTorch's names, defaults and `state_dict` keys."""

from portanet.optim import lr_scheduler
from portanet.optim.adam import Adam, AdamW
from portanet.optim.grad_scaler import GradScaler
from portanet.optim.muon import Muon
from portanet.optim.optimizer import Optimizer
from portanet.optim.rmsprop import RMSprop
from portanet.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "GradScaler", "Muon", "Optimizer", "RMSprop", "lr_scheduler"]
