"""Adam."""

import math
from collections.abc import Callable, Sequence

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError
from portanet.ops.powers import expm1, sqrt
from portanet.ops.primitives import cast
from portanet.optim.groups import ParameterGroup
from portanet.optim.optimizer import Optimizer, Parameters, unless_faulted, with_decay


class Adam(Optimizer):
    """With g = grad + weight_decay·p, at step t:

    m ← β₁·m + (1 − β₁)·g,  v ← β₂·v + (1 − β₂)·g²,  p ← p − lr·m̂ / (√v̂ + eps),
    where m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ).
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _validate(self, group: ParameterGroup) -> None:
        super()._validate(group)
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ArgumentError(f"Adam: betas is {group['betas']}, and must be two numbers from 0 up to 1")

    def _coefficients(self, group: ParameterGroup) -> Sequence[Callable[[], float]]:
        return [
            lambda: group["lr"],
            lambda: group["eps"],
            lambda: group["weight_decay"],
            lambda: group["betas"][0],
            lambda: group["betas"][1],
            lambda: 1 - group["betas"][0],
            lambda: 1 - group["betas"][1],
            lambda: _log(group["betas"][0]),
            lambda: _log(group["betas"][1]),
        ]

    def _update(self, param: Tensor, grad: Tensor, group: ParameterGroup, coefficients: Sequence[Tensor]) -> None:
        state = [self._state(param, name) for name in ("step", "exp_avg", "exp_avg_sq")]
        _adam.update([param, *state], grad, *coefficients)


@Op
def _adam(
    param: Tensor, step: Tensor, mean: Tensor, mean_square: Tensor, grad: Tensor, *numbers: Tensor
) -> list[Tensor]:
    lr, eps, weight_decay, beta1, beta2, mean_rate, square_rate, log_beta1, log_beta2 = numbers
    new_step = step + 1
    # 1 − βᵗ by way of expm1: in float32, 1 − 0.999 is wrong in its fifth digit.
    step_size = lr / -expm1(cast(new_step, lr.dtype) * log_beta1)
    root_correction = 1 / sqrt(-expm1(cast(new_step, lr.dtype) * log_beta2))
    grad = with_decay(grad, param, weight_decay)
    new_mean = beta1 * mean + mean_rate * grad
    new_square = beta2 * mean_square + square_rate * grad * grad
    new_param = param - step_size * new_mean / (sqrt(new_square) * root_correction + eps)
    return unless_faulted([param, step, mean, mean_square], [new_param, new_step, new_mean, new_square])


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf
