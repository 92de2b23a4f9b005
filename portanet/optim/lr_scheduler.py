"""Learning-rate schedules. Step one outside the compiled function: the new rate is followed without compiling.

As in PyTorch, all but `LambdaLR` and `OneCycleLR` work from each group's current rate. So two schedules on one
optimizer multiply, and a rate that is set by hand is carried on.
"""

import inspect
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, Literal, SupportsFloat

from portanet.core.trace import forbid
from portanet.engines.interrupts import uninterrupted
from portanet.errors import ArgumentError, DTypeError
from portanet.optim.optimizer import Optimizer

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class LRScheduler(ABC):
    """Sets each group's `lr` from `get_lr`, at once and at every `step`. `last_epoch` counts the steps."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        name = type(self).__name__
        if last_epoch != -1 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise ArgumentError(
                f"{name}: last_epoch is {last_epoch}, but the optimizer has no initial_lr to resume from; "
                "load its state_dict first, or leave last_epoch out"
            )
        self.base_lrs: list[float] = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._begin(last_epoch + 1)

    @abstractmethod
    def get_lr(self) -> list[float]:
        """Each group's rate after `last_epoch` steps."""

    def step(self) -> None:
        forbid("stepping a scheduler", "step it outside the function")
        self.last_epoch += 1
        self._set_rates(self.get_lr())

    def get_last_lr(self) -> list[float]:
        """The rates that this schedule set last."""
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, among them the optimizer's present rates, so that the order of loading does not matter."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"} | {"_last_lr": self._rates()}

    @uninterrupted
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, and set the optimizer's rates to those that it was saved with."""
        self._check_state(state_dict)
        self._restore(state_dict)

    def _attach(self, optimizer: Optimizer) -> None:
        forbid("creating a scheduler", "create it before the call")
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(
                f"{type(self).__name__}: the first argument is the optimizer, not a {type(optimizer).__name__}"
            )
        self.optimizer = optimizer

    def _restore(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(state_dict)
        self._set_rates(state_dict.get("_last_lr") or self._rates())

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        if missing := [name for name in self.state_dict() if name != "_last_lr" and name not in state_dict]:
            raise ArgumentError(
                f"load_state_dict: the saved schedule has no {', '.join(missing)}, so it was not "
                f"{type(self).__name__}; build the kind that was saved"
            )
        saved, groups = state_dict.get("_last_lr"), self.optimizer.param_groups
        if saved and len(saved) != len(groups):
            raise ArgumentError(
                f"load_state_dict: the saved schedule has {len(saved)} parameter groups and this one {len(groups)}; "
                "build the optimizer with the same groups"
            )

    def _begin(self, epoch: int) -> None:
        self.last_epoch = epoch
        self._set_rates(self.get_lr())

    def _take_over(self) -> None:
        """Begin, after another schedule in a `SequentialLR`."""
        self._begin(0)

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, lr in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = lr
        self._last_lr = self._rates()

    def _require(self, holds: bool, argument: str, value: object, wanted: str) -> None:
        if not holds:
            raise ArgumentError(f"{type(self).__name__}: {argument} is {value}, and must be {wanted}")

    def _for_each_group(self, argument: str, given: float | Sequence[float]) -> list[float]:
        count = len(self.optimizer.param_groups)
        values = list(given) if isinstance(given, Sequence) else [given] * count
        is_fitting = len(values) == count and all(value >= 0 for value in values)
        self._require(is_fitting, argument, given, f"a number from 0 up, or one for each of the {count} groups")
        return values


class _Relative(LRScheduler):
    """A schedule that works from the current rates, and so goes back to the initial ones when it takes over."""

    def _take_over(self) -> None:
        self._set_rates(self.base_lrs)
        self._begin(0)

    def _times(self, factor: float) -> list[float]:
        return [lr * factor for lr in self._rates()]


class _Gradual(_Relative):
    """One that changes the rates at every step. When it resumes by `last_epoch`, they are right already."""

    def _begin(self, epoch: int) -> None:
        self.last_epoch = epoch
        self._set_rates(self._rates() if epoch else self.get_lr())


class StepLR(_Relative):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._require(step_size >= 1, "step_size", step_size, "a number of steps, at least 1")
        self._require(gamma >= 0, "gamma", gamma, "zero or more")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._times(self.gamma if self.last_epoch and self.last_epoch % self.step_size == 0 else 1)


class MultiStepLR(_Relative):
    """Multiplies the rate by `gamma` at each of the steps in `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self._require(isinstance(milestones, Iterable), "milestones", milestones, "a list of steps")
        self._require(gamma >= 0, "gamma", gamma, "zero or more")
        self.milestones, self.gamma = dict(Counter(milestones)), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._times(self.gamma ** self.milestones.get(self.last_epoch, 0))


class ExponentialLR(_Gradual):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self._require(gamma >= 0, "gamma", gamma, "zero or more")
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._times(self.gamma if self.last_epoch else 1)


class ConstantLR(_Relative):
    """Holds the rate at `factor` times its value for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._require(0 <= factor <= 1, "factor", factor, "from 0 to 1")
        self._require(total_iters >= 0, "total_iters", total_iters, "a number of steps")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._times(self.factor)
        if self.last_epoch != self.total_iters:
            return self._rates()
        return self._times(1 / self.factor) if self.factor else self.base_lrs


class LinearLR(_Gradual):
    """A warm-up: the rate's factor goes in a line from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 < start_factor <= 1, "start_factor", start_factor, "above 0 and at most 1")
        self._require(0 <= end_factor <= 1, "end_factor", end_factor, "from 0 to 1")
        self._require(total_iters >= 0, "total_iters", total_iters, "a number of steps")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._times(self.start_factor)
        if self.last_epoch > self.total_iters:
            return self._rates()
        return self._times(self._height(self.last_epoch) / self._height(self.last_epoch - 1))

    def _height(self, epoch: int) -> float:
        return self.start_factor * (self.total_iters - epoch) + self.end_factor * epoch


class CosineAnnealingLR(_Gradual):
    """lr = eta_min + (initial_lr − eta_min)·(1 + cos(π·t / T_max)) / 2 after t steps."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:  # noqa: N803
        self._require(T_max > 0, "T_max", T_max, "the number of steps, at least 1")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._rates()
        now, before = (1 + math.cos(math.pi * t / self.T_max) for t in (self.last_epoch, self.last_epoch - 1))
        if before:
            return [self.eta_min + (lr - self.eta_min) * (now / before) for lr in self._rates()]
        # The last rate was eta_min, where that ratio would divide by zero.
        return [lr + (base - self.eta_min) * now / 2 for lr, base in zip(self._rates(), self.base_lrs, strict=False)]


class LambdaLR(LRScheduler):
    """lr = initial_lr · lr_lambda(t) after t steps, with one function or a list that has one for each group.

    `state_dict` leaves functions out, so resume with the same ones. It does hold the attributes of a callable object.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        count = len(getattr(optimizer, "param_groups", ()))
        self.lr_lambdas = list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda] * count
        is_fitting = len(self.lr_lambdas) == count and all(map(callable, self.lr_lambdas))
        self._require(is_fitting, "lr_lambda", lr_lambda, f"a function, or one for each of the {count} groups")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lr_lambdas": list(map(_attributes, self.lr_lambdas))}

    def _restore(self, state_dict: Mapping[str, Any]) -> None:
        super()._restore({**state_dict, "lr_lambdas": self.lr_lambdas})
        for function, saved in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if saved:
                vars(function).update(saved)


class OneCycleLR(LRScheduler):
    """The rate rises from max_lr / div_factor to `max_lr` in `pct_start` of the steps, and then falls to its first
    value over `final_div_factor`. With `three_phase` it first falls back to where it began, as fast as it rose.

    There are `total_steps`, or epochs · steps_per_epoch. With `cycle_momentum` the momentum, or Adam's first beta, goes
    the other way: from `max_momentum` to `base_momentum` and back. A list gives each group its own value.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        counts = {"epochs": epochs, "steps_per_epoch": steps_per_epoch}
        self.total_steps = 1
        for name, count in (counts if total_steps is None else {"total_steps": total_steps}).items():
            wanted = "an integer from 1 up; pass total_steps, or both epochs and steps_per_epoch"
            self._require(isinstance(count, Integral) and int(count) >= 1, name, count, wanted)
            self.total_steps *= int(count or 0)
        self._require(0 <= pct_start <= 1, "pct_start", pct_start, "from 0 to 1")
        self._require(anneal_strategy in ("cos", "linear"), "anneal_strategy", anneal_strategy, "'cos' or 'linear'")
        for name, factor in ("div_factor", div_factor), ("final_div_factor", final_div_factor):
            self._require(factor > 0, name, factor, "above 0")
        self.cycle_momentum, self.use_beta1 = cycle_momentum, "betas" in optimizer.defaults
        can_cycle = not cycle_momentum or self.use_beta1 or "momentum" in optimizer.defaults
        self._require(can_cycle, "cycle_momentum", cycle_momentum, "False for an optimizer without momentum or betas")
        self._anneal_func_type = anneal_strategy
        self._schedule_phases = _phases(pct_start * self.total_steps, self.total_steps, three_phase)

        peaks = self._for_each_group("max_lr", max_lr)
        levels = {"initial_lr": [peak / div_factor for peak in peaks], "max_lr": peaks}
        levels["min_lr"] = [first / final_div_factor for first in levels["initial_lr"]]
        if cycle_momentum:
            for name, given in ("max_momentum", max_momentum), ("base_momentum", base_momentum):
                levels[name] = self._for_each_group(name, given)
                self._require(not self.use_beta1 or max(levels[name]) < 1, name, given, "under 1, as it is a beta")
        if last_epoch == -1:
            for at, group in enumerate(optimizer.param_groups):
                group.update({name: values[at] for name, values in levels.items()})
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._annealed("lr")

    def step(self) -> None:
        if self.last_epoch >= self.total_steps:
            raise ArgumentError(f"OneCycleLR: all {self.total_steps} steps have been taken; pass a larger total_steps")
        super().step()

    def _set_rates(self, rates: Sequence[float]) -> None:
        super()._set_rates(rates)
        if self.cycle_momentum:
            for group, momentum in zip(self.optimizer.param_groups, self._annealed("momentum"), strict=True):
                group.update({"betas": (momentum, *group["betas"][1:])} if self.use_beta1 else {"momentum": momentum})

    def _annealed(self, quantity: str) -> list[float]:
        """Each group's "lr" or "momentum" after `last_epoch` steps."""
        ends = [phase["end_step"] for phase in self._schedule_phases]
        at = next((at for at, end in enumerate(ends) if self.last_epoch <= end), len(ends) - 1)
        start = ends[at - 1] if at else 0
        done = (self.last_epoch - start) / (ends[at] - start) if ends[at] != start else 1
        left = (1 + math.cos(math.pi * done)) / 2 if self._anneal_func_type == "cos" else 1 - done
        first, last = (self._schedule_phases[at][f"{end}_{quantity}"] for end in ("start", "end"))
        if not all(first in group and last in group for group in self.optimizer.param_groups):
            raise ArgumentError(
                f"OneCycleLR: a parameter group has no {first} or {last}; add every group before making the schedule, "
                "and with last_epoch, load the optimizer's state_dict first"
            )
        return [group[last] + (group[first] - group[last]) * left for group in self.optimizer.param_groups]


def _phases(rise: float, steps: int, three_phase: bool) -> list[dict[str, Any]]:
    """A cycle's phases, as PyTorch saves them: the last step of each, and the groups' keys that it goes between."""
    low, high, least = ("initial_lr", "max_momentum"), ("max_lr", "base_momentum"), ("min_lr", "max_momentum")
    turns = [(0, low), (rise - 1, high), *[(2 * rise - 2, low)] * three_phase, (steps - 1, least)]
    return [
        {"end_step": step, "start_lr": old[0], "end_lr": new[0], "start_momentum": old[1], "end_momentum": new[1]}
        for (_, old), (step, new) in pairwise(turns)
    ]


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once the metric given to `step` has not improved for more than `patience` steps.

    To improve, it must fall below the best so far, or with mode "max" rise above it, by `threshold`: a share of the
    best, or with threshold_mode "abs" an amount. After a cut, `cooldown` steps are not counted. The rate stops at
    `min_lr`, which a list gives for each group, and a cut of `eps` or less is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        self._require(mode in ("min", "max"), "mode", mode, "'min' or 'max'")
        self._require(threshold_mode in ("rel", "abs"), "threshold_mode", threshold_mode, "'rel' or 'abs'")
        self._require(0 <= factor < 1, "factor", factor, "from 0 up to 1")
        for name, count in ("patience", patience), ("cooldown", cooldown):
            self._require(count >= 0, name, count, "a number of steps")
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.patience, self.cooldown, self.eps = factor, patience, cooldown, eps
        self.min_lrs = self._for_each_group("min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0
        self._begin(0)

    def get_lr(self) -> list[float]:
        return self._rates()

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Count a step that ended with this metric. A tensor is read, which waits for the device."""
        forbid("stepping a scheduler", "step it outside the function")
        metric, rates = float(metrics), self._rates()
        if len(self.min_lrs) != len(rates):  # a group has been added
            floors = self.min_lrs if self.default_min_lr is None else self.default_min_lr
            self.min_lrs = self._for_each_group("min_lr", floors)
        self.last_epoch += 1
        self.best, self.num_bad_epochs = (metric, 0) if self._improves(metric) else (self.best, self.num_bad_epochs + 1)
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            cut = [max(lr * self.factor, floor) for lr, floor in zip(rates, self.min_lrs, strict=True)]
            rates = [new if old - new > self.eps else old for old, new in zip(rates, cut, strict=True)]
        self._set_rates(rates)

    def _improves(self, metric: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric < bar if self.mode == "min" else metric > bar


class SequentialLR(LRScheduler):
    """Runs `schedulers` in turn. At each step in `milestones` the next takes over, from its own step 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        if not self._schedulers or any(getattr(each, "optimizer", None) is not optimizer for each in self._schedulers):
            raise ArgumentError("SequentialLR: schedulers must be one or more schedules of this same optimizer")
        if any(isinstance(each, ReduceLROnPlateau) for each in self._schedulers):
            raise ArgumentError("SequentialLR: a ReduceLROnPlateau needs a metric at each step; step it by itself")
        is_fitting = len(self._milestones) == len(self._schedulers) - 1 and self._milestones == sorted(self._milestones)
        self._require(is_fitting, "milestones", milestones, f"{len(self._schedulers) - 1} steps, in order")
        self._require(last_epoch == -1, "last_epoch", last_epoch, "-1; resume with load_state_dict")
        self.optimizer = optimizer
        self._take_over()

    def get_lr(self) -> list[float]:
        return self._current().get_lr()

    def step(self) -> None:
        forbid("stepping a scheduler", "step it outside the function")
        self.last_epoch += 1
        if self.last_epoch in self._milestones:
            self._current()._take_over()
        else:
            self._current().step()
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [each.state_dict() for each in self._schedulers]}

    def _restore(self, state_dict: Mapping[str, Any]) -> None:
        for scheduler, saved in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(saved)
        super()._restore({**state_dict, "_schedulers": self._schedulers})

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        super()._check_state(state_dict)
        parts = state_dict["_schedulers"]
        self._require(len(parts) == len(self._schedulers), "the saved number of schedules", len(parts), "the same")
        for scheduler, saved in zip(self._schedulers, parts, strict=True):
            scheduler._check_state(saved)

    def _begin(self, epoch: int) -> None:
        self.last_epoch = epoch
        self._set_rates([group.get("initial_lr", group["lr"]) for group in self.optimizer.param_groups])
        self._current()._begin(0)
        self._last_lr = self._rates()

    def _current(self) -> LRScheduler:
        return self._schedulers[bisect_right(self._milestones, self.last_epoch)]


def _attributes(function: Callable[[int], float]) -> dict[str, Any] | None:
    if inspect.isroutine(function):
        return None
    return {name: value for name, value in getattr(function, "__dict__", {}).items() if not callable(value)}
