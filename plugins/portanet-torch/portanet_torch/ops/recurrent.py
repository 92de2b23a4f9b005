"""LSTM and GRU cells. The workspace that PyTorch keeps for the backward pass holds the gates."""

from typing import Any

import torch

import portanet as pn
from portanet import Tensor
from portanet.nn import functional as F
from portanet_torch.table import direct, lowering

aten = torch.ops.aten


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return pn.astype(x, x.dtype.arithmetic) if bias is None else pn.astype(x, x.dtype.arithmetic) + bias


@lowering("_thnn_fused_lstm_cell")
def _lstm_cell(from_x: Tensor, from_h: Tensor, c: Tensor, x_bias: Any, h_bias: Any) -> list[Tensor]:
    i, f, g, o = pn.split(_biased(from_x, x_bias) + _biased(from_h, h_bias), 4, axis=1)
    i, f, g, o = F.sigmoid(i), F.sigmoid(f), pn.tanh(g), F.sigmoid(o)
    new_c = f * c + i * g
    return [o * pn.tanh(new_c), new_c, pn.concat([i, f, g, o], axis=1)]


@lowering("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    grad_h: Any, grad_c: Any, c: Tensor, new_c: Tensor, gates: Tensor, has_bias: bool
) -> list[Tensor]:
    (i, f, g, o), squashed = pn.split(gates, 4, axis=1), pn.tanh(new_c)
    grad_h = 0 if grad_h is None else grad_h
    total = grad_h * o * (1 - squashed * squashed) + (0 if grad_c is None else grad_c)
    parts = [total * g * i * (1 - i), total * c * f * (1 - f), total * i * (1 - g * g), grad_h * squashed * o * (1 - o)]
    grad_gates = pn.concat(parts, axis=1)
    return [grad_gates, total * f, grad_gates.sum(0)]


@direct("_thnn_fused_gru_cell")
def _gru_cell(from_x: Any, from_h: Any, h: Any, x_bias: Any = None, h_bias: Any = None) -> tuple[Any, Any]:
    x_r, x_z, x_n = (from_x if x_bias is None else from_x + x_bias).chunk(3, 1)
    h_r, h_z, h_n = (from_h if h_bias is None else from_h + h_bias).chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = x_n.addcmul(r, h_n).tanh()
    return n.lerp(h, z), torch.cat([r, z, n, h, h_n], 1)


@direct("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Any, workspace: Any, has_bias: bool) -> tuple[Any, ...]:
    r, z, n, h, h_n = workspace.chunk(5, 1)
    grad_n = aten.tanh_backward(grad * (1 - z), n)
    gates = [aten.sigmoid_backward(grad_n * h_n, r), aten.sigmoid_backward(grad * (h - n), z)]
    grad_x, grad_h = torch.cat([*gates, grad_n], 1), torch.cat([*gates, grad_n * r], 1)
    return grad_x, grad_h, grad * z, *[each.sum(0) if has_bias else None for each in (grad_x, grad_h)]
