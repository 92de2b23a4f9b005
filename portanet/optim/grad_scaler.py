"""Dynamic loss scaling, as in `torch.amp.GradScaler`, which keeps small gradients within the range of `float16`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from portanet.core.autodiff import no_grad
from portanet.core.dispatch import Op
from portanet.core.foreign import refuse_pytorch
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.trace import Trace, forbid
from portanet.core.transfer import runtime_scalar
from portanet.dtypes import DType, float32, int64
from portanet.engines.device import Device
from portanet.engines.interrupts import uninterrupted
from portanet.errors import ArgumentError, DTypeError, GradientError
from portanet.graph.trees import leaves, map_leaves
from portanet.nn.gradient_norm import total_norm
from portanet.ops.arithmetic import maximum
from portanet.ops.creation import full
from portanet.ops.faults import no_fault
from portanet.ops.floats import isfinite
from portanet.ops.gradients import optimizer_dtype
from portanet.ops.logic import where
from portanet.ops.primitives import cast, rounded
from portanet.optim.built_in import BuiltInOptimizer
from portanet.optim.optimizer import Optimizer

T = TypeVar("T")

_SMALLEST_SCALE = float(float32.limits.smallest_normal)  # from zero it could never grow again
_RANGES = {
    "scale": (0, float(float32.limits.max), "a float32 above 0"),
    "growth_factor": (1, math.inf, "above 1"),
    "backoff_factor": (0, 1, "between 0 and 1"),
    "growth_interval": (0, math.inf, "a number of steps, at least 1"),
    "_growth_tracker": (-1, math.inf, "zero or more"),
}


class _ScalerCell:
    """Holds a tensor or None. Replays follow it and set it, so a step may be split among compiled functions."""

    def __init__(self) -> None:
        self.state: Tensor | None = None

    def get(self) -> Tensor | None:
        return self.state if scope.trace is None else scope.trace.read(self, "state")

    def set(self, state: Tensor | None) -> None:
        if scope.trace is None:
            self.state = state
        else:
            scope.trace.write(self, "state", state)


class _Progress:
    """Where an optimizer is in this step. Each cell is None until then, and then whether the gradients were finite."""

    def __init__(self) -> None:
        self.unscaled, self.stepped = _ScalerCell(), _ScalerCell()


class GradScaler:
    """Multiplies the loss by a scale, divides the gradients by it, and skips a step whose gradients overflowed.

    A skipped step multiplies the scale by `backoff_factor`, and `growth_interval` good steps in a row by
    `growth_factor`. All of that is decided on the device, so this can be compiled whole:

        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        forbid("creating a GradScaler", "create it before the call")
        if isinstance(init_scale, str | Device):
            raise DTypeError(f"GradScaler: it works on the loss's device; leave out the argument '{init_scale}'")
        self._enabled = enabled
        factors = {"growth_factor": growth_factor, "backoff_factor": backoff_factor}
        self._numbers = _checked(scale=init_scale, **factors, growth_interval=growth_interval, _growth_tracker=0)
        # These two take over from their entries in `_numbers` once a loss has named the device.
        self._scale, self._streak = _ScalerCell(), _ScalerCell()
        self._progress: WeakKeyDictionary[Optimizer, _Progress] = WeakKeyDictionary()

    def scale(self, outputs: T) -> T:
        """A loss, or each one in a list, tuple or dict, times the scale."""
        if not self._enabled:
            return outputs
        losses = leaves(Tensor, outputs)
        if not losses:
            refuse_pytorch("GradScaler.scale", outputs)
            raise DTypeError(f"GradScaler.scale: expected the loss as a tensor, not a {type(outputs).__name__}")
        if self._scale.state is None or self._scale.state.device is not losses[0].device:
            self._place(self.state_dict, losses[0].device)
        scale, _ = self._state("scale")
        scaled: T = map_leaves(Tensor, lambda loss: loss * scale.to_device(loss.device), outputs)
        return scaled

    @uninterrupted
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale now rather than in `step`, so that they can be clipped or read.

        Until `step`, each `grad` is then in the `optimizer` slot's dtype, or `float32` if that is narrower.
        """
        if not self._enabled:
            return
        progress = self._progress_of(optimizer, "unscale_")
        if progress.unscaled.get() is not None:
            raise GradientError("GradScaler.unscale_: these gradients are already unscaled; call it once a step")
        progress.unscaled.set(self._unscale(optimizer, "unscale_"))

    @uninterrupted
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step(*args, **kwargs)` on the unscaled gradients, unless one of them is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        progress = self._progress_of(optimizer, "step")
        if kwargs.get("closure") is not None or any(map(callable, args)):
            raise ArgumentError("GradScaler.step: a closure is not supported; call scale(loss).backward() before step")
        are_finite = progress.unscaled.get()
        if are_finite is None:
            are_finite = self._unscale(optimizer, "step")
            progress.unscaled.set(are_finite)
        result = _step_if(are_finite, optimizer, args, kwargs)
        progress.stepped.set(are_finite)
        for param, grad in _gradients(optimizer):
            if grad.dtype is not param.dtype:
                param.grad = cast(grad, param.dtype)
        return result

    @uninterrupted
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the step, once every optimizer has taken its own: adjust the scale, or set it to `new_scale`."""
        if not self._enabled:
            return
        scale, streak = self._state("update")
        known = self._all_progress()
        flags = [each.to_device(scale.device) for one in known if (each := one.unscaled.get()) is not None]
        if isinstance(new_scale, Tensor):
            scale[...] = new_scale.detach().reshape(())
        elif new_scale is not None:
            scale[...] = _checked(scale=new_scale)["scale"]
        elif not flags:
            raise GradientError(
                "GradScaler.update: no step was taken since the last update; call step(optimizer) first"
            )
        else:
            rules = [self._followed(name, float32, scale.device) for name in ("growth_factor", "backoff_factor")]
            _adjust.update([scale, streak], *rules, self._followed("growth_interval", int64, scale.device), *flags)
        for progress in known:
            progress.unscaled.set(None)
            progress.stepped.set(None)

    def get_scale(self) -> float:
        """The scale, or 1 if not enabled. This waits for the device."""
        return float(self.state_dict()["scale"]) if self._enabled else 1.0

    def is_enabled(self) -> bool:
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, under PyTorch's keys. If not enabled, it is empty."""
        forbid("reading a GradScaler's scale", "read it outside the function")
        if not self._enabled:
            return {}
        if self._scale.state is None:
            return dict(self._numbers)
        scale, streak = self._state("state_dict")
        return self._numbers | {"scale": scale.item(), "_growth_tracker": streak.item()}

    @uninterrupted
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. If not enabled, this does nothing."""
        forbid("loading a GradScaler's state", "load it before the call")
        if not self._enabled:
            return
        if missing := [name for name in self._numbers if name not in state_dict]:
            raise ArgumentError(
                f"GradScaler.load_state_dict: the state has no {', '.join(missing)}; pass that of an enabled scaler"
            )
        self._numbers = _checked(**{name: state_dict[name] for name in self._numbers})
        if self._scale.state is not None:
            self._place(lambda: self._numbers, self._scale.state.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), {"_enabled": self._enabled, "_numbers": self._numbers | self.state_dict()}

    def _place(self, read: Callable[[], Mapping[str, Any]], device: Device) -> None:
        with scope.tracing(None):  # made for real even under jit, so that the second step compiles nothing
            numbers = read()
            self._scale.set(full((), numbers["scale"], dtype=float32, device=device))
            self._streak.set(full((), numbers["_growth_tracker"], dtype=int64, device=device))

    def _state(self, caller: str) -> tuple[Tensor, Tensor]:
        scale, streak = self._scale.get(), self._streak.get()
        if scale is None or streak is None:
            raise GradientError(f"GradScaler.{caller}: no loss was scaled; write scaler.scale(loss).backward()")
        return scale, streak

    def _followed(self, name: str, dtype: DType, device: Device) -> Tensor:
        return runtime_scalar(lambda: self._numbers[name], dtype, device)

    def _progress_of(self, optimizer: Optimizer, caller: str) -> _Progress:
        if not hasattr(optimizer, "param_groups"):
            raise DTypeError(f"GradScaler.{caller}: expected an optimizer, not a {type(optimizer).__name__}")
        progress = self._progress.setdefault(optimizer, _Progress())
        if progress.stepped.get() is not None:
            raise GradientError(f"GradScaler.{caller}: this optimizer has already stepped; call update() after step")
        return progress

    def _all_progress(self) -> list[_Progress]:
        """Every optimizer's progress. Under jit, this compiles again if one that was added later is in mid-step."""
        known = list(self._progress.values())
        if scope.trace is not None:
            scope.trace.watch(
                (id(self), len(known)),
                lambda: any(each.unscaled.state is not None for each in self._progress.values() if each not in known),
                "the GradScaler's optimizers",
            )
        return known

    def _unscale(self, optimizer: Optimizer, caller: str) -> Tensor:
        """Returns whether all the results are finite."""
        scale, _ = self._state(caller)
        pairs = _gradients(optimizer)
        if not pairs:
            raise GradientError(f"GradScaler.{caller}: no parameter has a gradient; call scale(loss).backward() first")
        with no_grad():
            # From the scaled gradients, so that under jit the division fuses with the update and takes no buffer.
            largest = total_norm([grad for _, grad in pairs], math.inf)
            are_finite = _is_finite_quotient(largest, scale.to_device(largest.device))
            for param, grad in pairs:
                param.grad = _quotient(grad, scale.to_device(grad.device), dtype=optimizer_dtype(param).arithmetic)
        return are_finite


def _checked(**numbers: Any) -> dict[str, Any]:
    for name, number in numbers.items():
        low, high, wanted = _RANGES[name]
        if not low < number < high:
            raise ArgumentError(f"GradScaler: {name} is {number}, and must be {wanted}")
    return numbers


def _gradients(optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [(param, grad) for param in params if (grad := param.grad) is not None]


def _step_if(condition: Tensor, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(optimizer, BuiltInOptimizer) and getattr(optimizer.step, "__func__", None) is BuiltInOptimizer.step:
        return optimizer._step_if(condition)
    if scope.trace is not None:
        return _undone_unless(condition, lambda: optimizer.step(*args, **kwargs), scope.trace)
    # A user's eager step may change Python state, which cannot be undone. So wait for the device, and skip the call.
    return optimizer.step(*args, **kwargs) if condition.item() else None


def _undone_unless(condition: Tensor, action: Callable[[], T], trace: Trace) -> T:
    """Record `action`, whose writes to tensors from outside the trace take effect only if `condition` holds."""
    before = {number: shadow.tensor._value for number, shadow in trace.shadows.items()}
    result = action()
    with no_grad():
        for number, shadow in list(trace.shadows.items()):
            old = before.get(number, shadow.value)
            if shadow.tensor._value is not old:
                shadow.tensor._value = where(condition, shadow.tensor, Tensor._of(old))._value
    return result


@Op
def _quotient(grad: Tensor, scale: Tensor, *, dtype: DType) -> Tensor:
    return cast(rounded(grad), dtype) / cast(scale, dtype)


@Op
def _is_finite_quotient(largest: Tensor, scale: Tensor) -> Tensor:
    return isfinite(largest / scale)


@Op
def _adjust(
    scale: Tensor, streak: Tensor, growth: Tensor, backoff: Tensor, interval: Tensor, *flags: Tensor
) -> list[Tensor]:
    is_good = flags[0]
    for flag in flags[1:]:
        is_good = is_good & flag
    is_due, grown = streak + 1 >= interval, scale * growth
    if_good = where(is_due & isfinite(grown), grown, scale)
    new_scale = where(is_good, if_good, maximum(scale * backoff, _SMALLEST_SCALE))
    new_streak = where(is_good & ~is_due, streak + 1, 0)
    is_sound = no_fault(scale.device)
    return [where(is_sound, new_scale, scale), where(is_sound, new_streak, streak)]
