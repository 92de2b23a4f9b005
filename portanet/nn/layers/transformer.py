"""Transformer blocks."""

import copy
from collections.abc import Callable

from portanet.core.placement import DeviceLike
from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError
from portanet.nn import functional as F
from portanet.nn.containers import ModuleList
from portanet.nn.layers.attention import MultiheadAttention
from portanet.nn.layers.dropout import Dropout
from portanet.nn.layers.linear import Linear
from portanet.nn.layers.norms import LayerNorm
from portanet.nn.module import Module
from portanet.ops.operands import as_integer

__all__ = ["TransformerEncoder", "TransformerEncoderLayer"]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


class TransformerEncoderLayer(Module):
    """x = norm1(x + self_attn(x)), and then x = norm2(x + linear2(activation(linear1(x)))).

    With `norm_first`, each norm acts on its branch's input instead. x is (length, batch, d_model), or with
    `batch_first` (batch, length, d_model); the batch may be left out. The masks are `MultiheadAttention`'s.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
    ) -> None:
        function = _ACTIVATIONS.get(activation) if isinstance(activation, str) else activation
        if not callable(function) or isinstance(function, type):
            raise ArgumentError(
                f"TransformerEncoderLayer: {activation!r} is not an activation; pass 'relu', 'gelu', a function, or a "
                "module such as nn.SiLU()"
            )
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, device=device)
        self.linear1 = Linear(d_model, dim_feedforward, bias, device)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device)
        self.norm1 = LayerNorm(d_model, layer_norm_eps, bias=bias, device=device)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, bias=bias, device=device)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.norm_first, self.activation = norm_first, function

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            mixed, _ = self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)
            return self.dropout1(mixed)  # type: ignore[no-any-return]

        def feed(x: Tensor) -> Tensor:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))  # type: ignore[no-any-return]

        x = src
        for branch, norm in (attend, self.norm1), (feed, self.norm2):
            x = x + branch(norm(x)) if self.norm_first else norm(x + branch(x))
        return x


class TransformerEncoder(Module):
    """`num_layers` copies of `encoder_layer` in turn, which all start with its weights, and then `norm`.

    `enable_nested_tensor` and `mask_check` are accepted and change nothing.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        if as_integer("TransformerEncoder", "num_layers", num_layers) < 1:
            raise ArgumentError(f"TransformerEncoder: num_layers is {num_layers}; use 1 or more")
        self.layers = ModuleList([copy.deepcopy(encoder_layer) for _ in range(num_layers)])
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        x = src
        for layer in self.layers:
            x = layer(x, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return x if self.norm is None else self.norm(x)
