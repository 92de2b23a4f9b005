"""One time step of an LSTM and of a GRU: a matrix product, then one element-wise kernel.

Each takes the input already projected, as (batch, gates · hidden), and operands of one dtype, with the parameters
passed through `for_every_step`.
"""

from collections.abc import Sequence

from portanet.core.dispatch import View
from portanet.core.fused import Fused
from portanet.core.tensor import Tensor
from portanet.dtypes import DType
from portanet.nn.functional.activations import sigmoid, tanh, widened
from portanet.ops.logic import where
from portanet.ops.primitives import along, broadcast, cast, part, positions, reshape, total

_rounding_gradient = View(lambda layout: layout).derivatives(x=lambda grad, like: cast(grad, like.dtype))
_rounding_gradient.batched_as_it_is()


def for_every_step(parameter: Tensor, dtype: DType) -> Tensor:
    """`parameter` as `dtype`. The steps' gradients add up in at least float32, and are rounded once at the end."""
    return _rounding_gradient(cast(parameter, dtype))


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[1] // count
    return [widened(part(x, 1, slice(at * width, (at + 1) * width))) for at in range(count)]


def _concatenated(gates: Sequence[Tensor], like: Tensor) -> Tensor:
    """The reverse of `_gates`. It takes one kernel, where `concat` would take one for each gate."""
    batch, width = gates[0].shape
    whole, *others = [reshape(cast(gate, like.dtype), (batch, 1, width)) for gate in gates]
    number = broadcast(along(positions(len(gates), like.device), 1, 3), (batch, len(gates), width))
    for at, gate in enumerate(others, 1):
        whole = where(number == at, gate, whole)
    return reshape(whole, like.shape)


def _lstm_gates(sums: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The input gate i, the forget gate f, the candidate g and the output gate o."""
    i, f, g, o = _gates(sums, 4)
    return sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)


def _lstm(projected: Tensor, weight: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    sums = projected + h @ weight.T
    i, f, g, o = _lstm_gates(sums)
    new_c = f * widened(c) + i * g
    return [cast(o * tanh(new_c), h.dtype), cast(new_c, c.dtype), sums]


def _lstm_pullback(
    grad_h: Tensor, grad_c: Tensor, projected: Tensor, weight: Tensor, h: Tensor, c: Tensor, sums: Tensor
) -> list[Tensor]:
    i, f, g, o = _lstm_gates(sums)
    tanh_c = tanh(f * widened(c) + i * g)
    grad_new_c = widened(grad_c) + widened(grad_h) * o * (1 - tanh_c * tanh_c)
    grad_gates = [
        grad_new_c * g * i * (1 - i),
        grad_new_c * widened(c) * f * (1 - f),
        grad_new_c * i * (1 - g * g),
        widened(grad_h) * tanh_c * o * (1 - o),
    ]
    grad_sums = _concatenated(grad_gates, sums)
    return [grad_sums, widened(grad_sums.T @ h), grad_sums @ weight, cast(grad_new_c * f, c.dtype)]


def _lstm_projection(h: Tensor, weight: Tensor) -> list[Tensor]:
    return [h @ weight.T]


def _gru_gates(projected: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The reset gate r, the update gate z, the candidate n, and the term of n that r multiplies."""
    from_x, from_h = _gates(projected, 3), _gates(hidden, 3)
    r = sigmoid(from_x[0] + from_h[0])
    return r, sigmoid(from_x[1] + from_h[1]), tanh(from_x[2] + r * from_h[2]), from_h[2]


def _gru(projected: Tensor, weight: Tensor, bias: Tensor | None, h: Tensor) -> list[Tensor]:
    hidden = h @ weight.T if bias is None else h @ weight.T + bias
    _, z, n, _ = _gru_gates(projected, hidden)
    return [cast(n + z * (widened(h) - n), h.dtype), hidden]


def _gru_pullback(
    grad: Tensor, projected: Tensor, weight: Tensor, bias: Tensor | None, h: Tensor, hidden: Tensor
) -> list[Tensor]:
    r, z, n, hidden_n = _gru_gates(projected, hidden)
    grad_n = widened(grad) * (1 - z) * (1 - n * n)
    grad_gates = [grad_n * hidden_n * r * (1 - r), widened(grad) * (widened(h) - n) * z * (1 - z)]
    grad_projected = _concatenated([*grad_gates, grad_n], projected)
    grad_hidden = _concatenated([*grad_gates, grad_n * r], hidden)
    grad_h = cast(widened(grad_hidden @ weight) + widened(grad) * z, h.dtype)
    return [grad_projected, widened(grad_hidden.T @ h), widened(total(grad_hidden, axes=(0,))), grad_h]


lstm_step = Fused(_lstm, _lstm_pullback, results=2)
lstm_projection = Fused(_lstm_projection, lambda grad, h, weight: [grad @ weight, widened(grad.T @ h)])
gru_step = Fused(_gru, _gru_pullback)
