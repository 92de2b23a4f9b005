"""An LSTM and a GRU. Each time step is a matrix product, then one element-wise kernel.

They take the input already projected, as (batch, gates · hidden) for a step and with time in front for a sequence, and
operands of one dtype. A sequence is one loop each way. The weights' gradients are left out of the backward loop, to be
one large product after it.
"""

from collections.abc import Sequence

from portanet.core.fused import Fused
from portanet.core.tensor import Tensor
from portanet.graph.loop import Tensors, loop
from portanet.nn.functional.activations import sigmoid, tanh, widened
from portanet.ops.joining import join
from portanet.ops.logic import where
from portanet.ops.primitives import along, broadcast, cast, merge_examples, part, positions, reshape, total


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


def _lstm_gates_pullback(grad_h: Tensor, grad_c: Tensor, c: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """The cotangents of the sums and of the earlier c."""
    i, f, g, o = _lstm_gates(sums)
    tanh_c = tanh(f * widened(c) + i * g)
    grad_new_c = widened(grad_c) + widened(grad_h) * o * (1 - tanh_c * tanh_c)
    grad_gates = [
        grad_new_c * g * i * (1 - i),
        grad_new_c * widened(c) * f * (1 - f),
        grad_new_c * i * (1 - g * g),
        widened(grad_h) * tanh_c * o * (1 - o),
    ]
    return _concatenated(grad_gates, sums), cast(grad_new_c * f, c.dtype)


def _lstm_pullback(
    grad_h: Tensor, grad_c: Tensor, projected: Tensor, weight: Tensor, h: Tensor, c: Tensor, sums: Tensor
) -> list[Tensor]:
    grad_sums, grad_c = _lstm_gates_pullback(grad_h, grad_c, c, sums)
    return [grad_sums, grad_sums.T @ h, grad_sums @ weight, grad_c]


def _lstm_sequence(
    projected: Tensor, weight: Tensor, projection: Tensor | None, h: Tensor, c: Tensor, *, steps: range, is_taped: bool
) -> list[Tensor]:
    """Every step's h, and the last h and c."""

    def step(state: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        whole_h, new_c, sums = _lstm(slices[0], weight, *state)
        new_h = whole_h if projection is None else whole_h @ projection.T
        residuals = [state[1], sums, *([] if projection is None else [whole_h])]
        return [new_h, new_c], [new_h, *(residuals if is_taped else [])]

    last, stacks = loop(step, [h, c], [projected], steps)
    return [stacks[0], *last, *stacks]


def _lstm_sequence_pullback(
    grad_hs: Tensor,
    grad_h: Tensor,
    grad_c: Tensor,
    projected: Tensor,
    weight: Tensor,
    projection: Tensor | None,
    h: Tensor,
    c: Tensor,
    hs: Tensor,
    cs: Tensor,
    sums: Tensor,
    *whole_hs: Tensor,
    steps: range,
    is_taped: bool,
) -> list[Tensor | None]:
    def step(grads: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        grad_new_h = grads[0] + slices[0]
        grad_whole_h = grad_new_h if projection is None else grad_new_h @ projection
        grad_sums, grad_c = _lstm_gates_pullback(grad_whole_h, grads[1], *slices[1:])
        return [grad_sums @ weight, grad_c], [grad_sums, grad_new_h]

    first, (grad_sums, grad_new_hs) = loop(step, [grad_h, grad_c], [grad_hs, cs, sums], steps[::-1])
    grad_projection = None if projection is None else _over_all_steps(grad_new_hs, *whole_hs)
    return [grad_sums, _over_all_steps(grad_sums, _earlier(h, hs, steps)), grad_projection, *first]


def _gru_gates(projected: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The reset gate r, the update gate z, the candidate n, and the term of n that r multiplies."""
    from_x, from_h = _gates(projected, 3), _gates(hidden, 3)
    r = sigmoid(from_x[0] + from_h[0])
    return r, sigmoid(from_x[1] + from_h[1]), tanh(from_x[2] + r * from_h[2]), from_h[2]


def _gru(projected: Tensor, weight: Tensor, bias: Tensor | None, h: Tensor) -> list[Tensor]:
    hidden = h @ weight.T if bias is None else h @ weight.T + bias
    _, z, n, _ = _gru_gates(projected, hidden)
    return [cast(n + z * (widened(h) - n), h.dtype), hidden]


def _gru_gates_pullback(grad: Tensor, projected: Tensor, h: Tensor, hidden: Tensor, weight: Tensor) -> list[Tensor]:
    """The cotangents of `projected`, of `hidden` and of the earlier h."""
    r, z, n, hidden_n = _gru_gates(projected, hidden)
    grad_n = widened(grad) * (1 - z) * (1 - n * n)
    grad_gates = [grad_n * hidden_n * r * (1 - r), widened(grad) * (widened(h) - n) * z * (1 - z)]
    grad_projected = _concatenated([*grad_gates, grad_n], projected)
    grad_hidden = _concatenated([*grad_gates, grad_n * r], hidden)
    return [grad_projected, grad_hidden, cast(widened(grad_hidden @ weight) + widened(grad) * z, h.dtype)]


def _gru_pullback(
    grad: Tensor, projected: Tensor, weight: Tensor, bias: Tensor | None, h: Tensor, hidden: Tensor
) -> list[Tensor]:
    grad_projected, grad_hidden, grad_h = _gru_gates_pullback(grad, projected, h, hidden, weight)
    return [grad_projected, grad_hidden.T @ h, total(grad_hidden, axes=(0,)), grad_h]


def _gru_sequence(
    projected: Tensor, weight: Tensor, bias: Tensor | None, h: Tensor, *, steps: range, is_taped: bool
) -> list[Tensor]:
    """Every step's h, and the last."""

    def step(state: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        new_h, hidden = _gru(slices[0], weight, bias, state[0])
        return [new_h], [new_h, hidden] if is_taped else [new_h]

    last, stacks = loop(step, [h], [projected], steps)
    return [stacks[0], *last, *stacks]


def _gru_sequence_pullback(
    grad_hs: Tensor,
    grad_h: Tensor,
    projected: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    h: Tensor,
    hs: Tensor,
    hidden: Tensor,
    *,
    steps: range,
    is_taped: bool,
) -> list[Tensor]:
    def step(grads: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        grad, projected, h, hidden = slices
        *stacked, grad_h = _gru_gates_pullback(grads[0] + grad, projected, h, hidden, weight)
        return [grad_h], stacked

    earlier = _earlier(h, hs, steps)
    first, (grad_projected, grad_hidden) = loop(step, [grad_h], [grad_hs, projected, earlier, hidden], steps[::-1])
    return [grad_projected, _over_all_steps(grad_hidden, earlier), total(grad_hidden, axes=(0, 1)), *first]


def _earlier(first: Tensor, later: Tensor, steps: range) -> Tensor:
    """The state that each step began with, from those that the steps ended with."""
    start = reshape(first, (1, *first.shape))
    return join([start, part(later, 0, slice(-1))] if steps.step > 0 else [part(later, 0, slice(1, None)), start], 0)


def _over_all_steps(grads: Tensor, inputs: Tensor) -> Tensor:
    """The gradient of W in `inputs @ W.T`."""
    return merge_examples(grads).T @ merge_examples(inputs)


lstm_step = Fused(_lstm, _lstm_pullback, results=2)
lstm_sequence = Fused(_lstm_sequence, _lstm_sequence_pullback, results=3)
gru_step = Fused(_gru, _gru_pullback)
gru_sequence = Fused(_gru_sequence, _gru_sequence_pullback, results=2)
