"""The `foreach` and `fused` forms of PyTorch's optimizers, and loss scaling. `deferral` fuses each into few kernels."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeAlias

import torch

from portanet_torch import calls
from portanet_torch.deferral import deferring
from portanet_torch.table import AtenOp, Rule, direct, find, has_kernel, outs, packet, packet_names
from portanet_torch.tensors import ON_HOST

Tensors: TypeAlias = Sequence[torch.Tensor]

# Unlike `copy_` and `float`, these can be deferred.
_copy_into = calls.kernel(find("copy.default"), Rule("lowering", lambda old, new, non_blocking: new), in_place=True)
_converted = calls.kernel(find("_to_copy.default"), Rule("lowering", lambda x, *options: x))


def _deferred(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with deferring():
            return function(*args, **kwargs)

    return kernel


def _is_a_loop(op: AtenOp) -> bool:
    """Whether PyTorch's kernel calls the plain op for each tensor."""
    return not outs(op) and has_kernel(op, "CompositeExplicitAutograd")


for _name in [name for name in packet_names() if name.startswith("_foreach_")]:
    for _op in filter(_is_a_loop, packet(_name)):
        direct(_op.name())(_deferred(partial(_op.redispatch, ON_HOST)))


def _stepped(
    update: Callable[..., Tensors],
    groups: Sequence[Tensors],
    scale: torch.Tensor | None,
    found_inf: torch.Tensor | None,
) -> None:
    """`update(parameter, grad, *state)` gives the next values of those, and may leave out the last of the state."""
    is_skipped = None if found_inf is None else found_inf.view(()) != 0
    with deferring():
        for given in zip(*filter(len, groups), strict=True):
            parameter, grad, *state = (
                each if each.itemsize > 2 else _converted(each, dtype=torch.float32) for each in given
            )
            grad = grad if scale is None else grad / scale.view(())
            for old, new in zip(given, update(parameter, grad, *state), strict=False):
                if new is not old:
                    _assign(old, new, is_skipped)


def _assign(old: torch.Tensor, new: torch.Tensor, is_skipped: torch.Tensor | None) -> None:
    _copy_into(old, new if is_skipped is None else torch.where(is_skipped, old, new))


def _adam(
    parameters: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    largest_squares: Tensors,
    steps: Tensors,
    *,
    is_decoupled: bool,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: torch.Tensor | None = None,
    found_inf: torch.Tensor | None = None,
) -> None:
    def update(parameter: Any, grad: Any, mean: Any, square: Any, *others: Any) -> Tensors:
        slope, step = -grad if maximize else grad, _converted(others[-1], dtype=parameter.dtype)
        if weight_decay and is_decoupled:
            parameter = parameter * (1 - lr * weight_decay)
        elif weight_decay:
            slope = slope.add(parameter, alpha=weight_decay)
        mean, square = mean.lerp(slope, 1 - beta1), (square * beta2).addcmul(slope, slope, value=1 - beta2)
        largest = [torch.maximum(others[0], square)] if amsgrad else []
        spread = ((largest or [square])[0] / (1 - beta2**step)).sqrt() + eps
        return [parameter - mean / spread * (lr / (1 - beta1**step)), grad, mean, square, *largest]

    _stepped(update, [parameters, grads, means, squares, largest_squares, steps], grad_scale, found_inf)


direct("_fused_adam_")(partial(_adam, is_decoupled=False))
direct("_fused_adamw_")(partial(_adam, is_decoupled=True))


@direct("_fused_sgd_")
def _sgd(
    parameters: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: torch.Tensor | None = None,
    found_inf: torch.Tensor | None = None,
) -> None:
    def update(parameter: Any, grad: Any, *velocity: Any) -> Tensors:
        slope = -grad if maximize else grad
        slope = slope.add(parameter, alpha=weight_decay) if weight_decay else slope
        if not velocity:
            return [parameter - slope * lr, grad]
        moved = slope * 1 if is_first_step else (velocity[0] * momentum).add(slope, alpha=1 - dampening)
        return [parameter - (slope.add(moved, alpha=momentum) if nesterov else moved) * lr, grad, moved]

    _stepped(update, [parameters, grads, velocities], grad_scale, found_inf)


@direct("_fused_adagrad_")
def _adagrad(
    parameters: Tensors,
    grads: Tensors,
    totals: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: torch.Tensor | None = None,
    found_inf: torch.Tensor | None = None,
) -> None:
    def update(parameter: Any, grad: Any, total: Any, step: Any) -> Tensors:
        slope = -grad if maximize else grad
        slope = slope.add(parameter, alpha=weight_decay) if weight_decay else slope
        total = total.addcmul(slope, slope)
        return [parameter - slope / (total.sqrt() + eps) * (lr / (1 + (step - 1) * lr_decay)), grad, total]

    _stepped(update, [parameters, grads, totals, steps], grad_scale, found_inf)


@direct("_amp_foreach_non_finite_check_and_unscale_")
@_deferred
def _unscale(grads: Tensors, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    for grad in grads:
        found_inf.masked_fill_((grad - grad != 0).any(), 1)
        grad.mul_(inverse_scale.view(()))


@direct("_amp_update_scale_")
def _update_scale(
    scale: torch.Tensor, streak: torch.Tensor, found_inf: torch.Tensor, growth: float, backoff: float, interval: int
) -> torch.Tensor:
    overflowed, grown = found_inf.view(()) != 0, scale * growth
    grows = ~overflowed & (streak + 1 == interval)
    streak.copy_(torch.where(overflowed | grows, 0, streak + 1))
    return scale.copy_(torch.where(overflowed, scale * backoff, torch.where(grows & grown.isfinite(), grown, scale)))
