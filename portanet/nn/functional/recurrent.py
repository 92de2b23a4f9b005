"""One time step of an LSTM and of a GRU: a matrix product, then one element-wise kernel.

Each takes the input already projected, as (batch, gates · hidden), and operands of one dtype, with the parameters
passed through `for_every_step`.
"""

from collections.abc import Sequence

from portanet.core.dispatch import View
from portanet.core.fused import Fused
from portanet.core.tensor import Tensor
from portanet.dtypes import DType
from portanet.nn.functional.activations import sigmoid, tanh
from portanet.ops.logic import where
from portanet.ops.primitives import along, broadcast, cast, part, positions, reshape, total

_rounding_gradient = View(lambda layout: layout).derivatives(x=lambda grad, like: cast(grad, like.dtype))


def for_every_step(parameter: Tensor, dtype: DType) -> Tensor:
    """`parameter` as `dtype`. The steps send it wide gradients, since a long sum stalls in half precision."""
    return _rounding_gradient(cast(parameter, dtype))


def _wide(x: Tensor) -> Tensor:
    return cast(x, x.dtype.arithmetic)


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[1] // count
    return [_wide(part(x, 1, slice(at * width, (at + 1) * width))) for at in range(count)]


def _side_by_side(gates: Sequence[Tensor], like: Tensor) -> Tensor:
    """The reverse of `_gates`. It takes one kernel, where joining would take one for each."""
    batch, width = gates[0].shape
    whole, *others = [reshape(cast(gate, like.dtype), (batch, 1, width)) for gate in gates]
    number = broadcast(along(positions(len(gates), like.device), 1, 3), (batch, len(gates), width))
    for at, gate in enumerate(others, 1):
        whole = where(number == at, gate, whole)
    return reshape(whole, like.shape)


def _lstm_gates(sums: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    admit, keep, candidate, emit = _gates(sums, 4)
    return sigmoid(admit), sigmoid(keep), tanh(candidate), sigmoid(emit)


def _lstm(projected: Tensor, weight: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    sums = projected + h @ weight.T
    admit, keep, candidate, emit = _lstm_gates(sums)
    new_c = keep * _wide(c) + admit * candidate
    return [cast(emit * tanh(new_c), h.dtype), cast(new_c, c.dtype), sums]


def _lstm_pullback(
    of_h: Tensor, of_c: Tensor, projected: Tensor, weight: Tensor, h: Tensor, c: Tensor, sums: Tensor
) -> list[Tensor]:
    admit, keep, candidate, emit = _lstm_gates(sums)
    squashed = tanh(keep * _wide(c) + admit * candidate)
    of_new_c = _wide(of_c) + _wide(of_h) * emit * (1 - squashed * squashed)
    of_gates = [
        of_new_c * candidate * admit * (1 - admit),
        of_new_c * _wide(c) * keep * (1 - keep),
        of_new_c * admit * (1 - candidate * candidate),
        _wide(of_h) * squashed * emit * (1 - emit),
    ]
    of_sums = _side_by_side(of_gates, sums)
    return [of_sums, _wide(of_sums.T @ h), of_sums @ weight, cast(of_new_c * keep, c.dtype)]


def _lstm_projection(h: Tensor, weight: Tensor) -> list[Tensor]:
    return [h @ weight.T]


def _gru_gates(projected: Tensor, recalled: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The reset gate, the update gate, the candidate, and the state's share in that before the reset."""
    seen, known = _gates(projected, 3), _gates(recalled, 3)
    reset = sigmoid(seen[0] + known[0])
    return reset, sigmoid(seen[1] + known[1]), tanh(seen[2] + reset * known[2]), known[2]


def _gru(projected: Tensor, weight: Tensor, bias: Tensor | None, h: Tensor) -> list[Tensor]:
    recalled = h @ weight.T if bias is None else h @ weight.T + bias
    _, keep, candidate, _ = _gru_gates(projected, recalled)
    return [cast(candidate + keep * (_wide(h) - candidate), h.dtype), recalled]


def _gru_pullback(
    grad: Tensor, projected: Tensor, weight: Tensor, bias: Tensor | None, h: Tensor, recalled: Tensor
) -> list[Tensor]:
    reset, keep, candidate, share = _gru_gates(projected, recalled)
    of_candidate = _wide(grad) * (1 - keep) * (1 - candidate * candidate)
    of_gates = [of_candidate * share * reset * (1 - reset), _wide(grad) * (_wide(h) - candidate) * keep * (1 - keep)]
    of_projected = _side_by_side([*of_gates, of_candidate], projected)
    of_recalled = _side_by_side([*of_gates, of_candidate * reset], recalled)
    of_h = cast(_wide(of_recalled @ weight) + _wide(grad) * keep, h.dtype)
    return [of_projected, _wide(of_recalled.T @ h), _wide(total(of_recalled, axes=(0,))), of_h]


lstm_step = Fused(_lstm, _lstm_pullback, results=2)
lstm_projection = Fused(_lstm_projection, lambda grad, h, weight: [grad @ weight, _wide(grad.T @ h)])
gru_step = Fused(_gru, _gru_pullback)
