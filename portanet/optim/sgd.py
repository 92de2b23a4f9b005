"""Stochastic gradient descent."""

from collections.abc import Callable, Sequence

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError
from portanet.ops.logic import where
from portanet.optim.groups import ParameterGroup
from portanet.optim.optimizer import Optimizer, Parameters, unless_faulted, with_decay


class SGD(Optimizer):
    """p ← p − lr·d, with g = grad + weight_decay·p.

    Without momentum, d = g. With it, b ← momentum·b + (1 − dampening)·g, starting at the first g, and d = b, or with
    `nesterov`, d = g + momentum·b.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        hyperparameters = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**hyperparameters, "nesterov": nesterov})

    def _validate(self, group: ParameterGroup) -> None:
        super()._validate(group)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ArgumentError("SGD: nesterov needs a momentum above zero, and no dampening")

    def _coefficients(self, group: ParameterGroup) -> Sequence[Callable[[], float]]:
        return [
            lambda: group["lr"],
            lambda: group["weight_decay"],
            lambda: group["momentum"],
            lambda: 1 - group["dampening"],
        ]

    def _update(self, param: Tensor, grad: Tensor, group: ParameterGroup, coefficients: Sequence[Tensor]) -> None:
        if not group.decide("use of momentum", lambda group: group["momentum"] != 0):
            _descend.update([param], grad, *coefficients[:2])
            return
        steps = []
        if group.decide("use of dampening", lambda group: group["dampening"] != 0):
            # Only to tell the first step, which is not dampened. A velocity that has no count is past it.
            steps.append(self._state(param, "step", start=lambda state: float("momentum_buffer" in state)))
        state = [self._state(param, "momentum_buffer"), *steps]
        _descend_with_momentum.update([param, *state], grad, *coefficients, nesterov=group["nesterov"])


@Op
def _descend(param: Tensor, grad: Tensor, lr: Tensor, weight_decay: Tensor) -> list[Tensor]:
    return unless_faulted([param], [param - lr * with_decay(grad, param, weight_decay)])


@Op
def _descend_with_momentum(param: Tensor, velocity: Tensor, *others: Tensor, nesterov: bool) -> list[Tensor]:
    *steps, grad, lr, weight_decay, momentum, undampened = others
    grad = with_decay(grad, param, weight_decay)
    new_velocity = momentum * velocity + (where(steps[0] == 0, 1, undampened) * grad if steps else grad)
    direction = grad + momentum * new_velocity if nesterov else new_velocity
    return unless_faulted(
        [param, velocity, *steps], [param - lr * direction, new_velocity, *[step + 1 for step in steps]]
    )
