"""Learning-rate schedules. Step one outside the compiled function: the new rate is followed without compiling."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from portanet.core.trace import forbid
from portanet.errors import ArgumentError
from portanet.optim.optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "LRScheduler"]


class LRScheduler(ABC):
    """Sets each group's `lr` from `get_lr`, at once and at every `step`. `last_epoch` counts the steps."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = optimizer
        self.base_lrs: list[float] = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self.step()

    @abstractmethod
    def get_lr(self) -> list[float]:
        """Each group's rate after `last_epoch` steps."""

    def step(self) -> None:
        forbid("stepping a scheduler", "step it outside the function")
        self.last_epoch += 1
        self._apply()

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(state_dict)
        self._apply()

    def _apply(self) -> None:
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            group["lr"] = lr


class CosineAnnealingLR(LRScheduler):
    """lr = eta_min + (initial_lr − eta_min)·(1 + cos(π·t / T_max)) / 2 after t steps."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:  # noqa: N803
        if T_max <= 0:
            raise ArgumentError(f"CosineAnnealingLR: T_max is {T_max}, and must be the number of steps, at least 1")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        remaining = (1 + math.cos(math.pi * self.last_epoch / self.T_max)) / 2
        return [self.eta_min + (initial - self.eta_min) * remaining for initial in self.base_lrs]
