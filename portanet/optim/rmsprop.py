"""RMSprop."""

from collections.abc import Callable

from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError
from portanet.ops.powers import sqrt
from portanet.optim.built_in import BuiltInOptimizer, Named, Update, with_decay
from portanet.optim.groups import ParameterGroup
from portanet.optim.optimizer import Parameters


class RMSprop(BuiltInOptimizer):
    """With g = grad + weight_decay·p:  v ← alpha·v + (1 − alpha)·g²,  d = g / (√v + eps),  p ← p − lr·d.

    If `centered`, v − m² stands under the root, with m ← alpha·m + (1 − alpha)·g. With momentum, b ← momentum·b + d
    and p ← p − lr·b. `maximize` negates grad.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        hyperparameters = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "centered": centered}
        super().__init__(params, {**hyperparameters, "weight_decay": weight_decay, "maximize": maximize})

    def _validate(self, group: ParameterGroup) -> None:
        super()._validate(group)
        if not 0 <= group["alpha"] <= 1:
            raise ArgumentError(f"RMSprop: alpha is {group['alpha']}, and must be from 0 to 1")

    def _numbers(self, group: ParameterGroup) -> dict[str, Callable[[], float]]:
        return group.readers("lr", "alpha", "eps", "weight_decay", "momentum") | {"rate": lambda: 1 - group["alpha"]}

    def _update(self, group: ParameterGroup) -> Update:
        optional = {"momentum_buffer": group.is_nonzero("momentum"), "grad_avg": group["centered"]}
        return Update(_rmsprop, ("step", "square_avg", *[name for name, is_kept in optional.items() if is_kept]), {})


def _rmsprop(param: Tensor, grad: Tensor, state: Named, numbers: Named) -> Tensor:
    grad = with_decay(grad, param, numbers["weight_decay"])
    square = state["square_avg"] = numbers["alpha"] * state["square_avg"] + numbers["rate"] * grad * grad
    if "grad_avg" in state:
        mean = state["grad_avg"] = state["grad_avg"] + numbers["rate"] * (grad - state["grad_avg"])
        square = square - mean * mean
    direction = grad / (sqrt(square) + numbers["eps"])
    if "momentum_buffer" in state:
        direction = state["momentum_buffer"] = numbers["momentum"] * state["momentum_buffer"] + direction
    return param - numbers["lr"] * direction
