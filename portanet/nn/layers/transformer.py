"""Transformer blocks."""

import copy
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, ClassVar

from portanet.core.placement import DeviceLike
from portanet.core.tensor import Tensor
from portanet.dtypes import DTypeLike, as_dtype, float32
from portanet.errors import ArgumentError
from portanet.nn import functional as F
from portanet.nn import init
from portanet.nn.containers import ModuleList
from portanet.nn.layers.attention import MultiheadAttention
from portanet.nn.layers.dropout import Dropout
from portanet.nn.layers.linear import Linear
from portanet.nn.layers.norms import LayerNorm
from portanet.nn.module import Module
from portanet.ops.creation import full
from portanet.ops.grids import triu
from portanet.ops.operands import as_integer, as_shape, require
from portanet.ops.pointwise import FLOATS

__all__ = [
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


class _Block(Module):
    """Attention and then a feed-forward network, each as a residual branch with a norm and a dropout of its own."""

    _reads_memory: ClassVar[bool] = False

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
                f"{type(self).__name__}: {activation!r} is not an activation; pass 'relu', 'gelu', a function, or a "
                "module such as nn.SiLU()"
            )
        attention = partial(MultiheadAttention, d_model, nhead, dropout, bias, batch_first=batch_first, device=device)
        norm = partial(LayerNorm, d_model, layer_norm_eps, bias=bias, device=device)
        self.self_attn = attention()
        if self._reads_memory:
            self.multihead_attn = attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias, device)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device)
        self.norm1, self.norm2 = norm(), norm()
        if self._reads_memory:
            self.norm3 = norm()
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._reads_memory:
            self.dropout3 = Dropout(dropout)
        self.norm_first, self.activation = norm_first, function

    def _feed(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _residual(self, x: Tensor, branch: Callable[[Tensor], Any], norm: Module, dropout: Module) -> Tensor:
        y: Tensor = x + dropout(branch(norm(x))) if self.norm_first else norm(x + dropout(branch(x)))
        return y


class TransformerEncoderLayer(_Block):
    """x = norm1(x + self_attn(x)), and then x = norm2(x + linear2(activation(linear1(x)))).

    With `norm_first`, each norm acts on its branch's input instead. x is (length, batch, d_model), or with
    `batch_first` (batch, length, d_model); the batch may be left out. The masks are `MultiheadAttention`'s.
    """

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Any:
            return self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0]

        x = self._residual(src, attend, self.norm1, self.dropout1)
        return self._residual(x, self._feed, self.norm2, self.dropout2)


class TransformerDecoderLayer(_Block):
    """`TransformerEncoderLayer` with a third branch between its two: x = norm2(x + multihead_attn(x, memory)).

    `tgt` and the result are (length, batch, d_model), or with `batch_first` (batch, length, d_model). `memory`, the
    encoder's output, may have another length.
    """

    _reads_memory = True

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Any:
            return self.self_attn(x, x, x, tgt_key_padding_mask, False, tgt_mask, is_causal=tgt_is_causal)[0]

        def recall(x: Tensor) -> Any:
            padding = memory_key_padding_mask
            return self.multihead_attn(x, memory, memory, padding, False, memory_mask, is_causal=memory_is_causal)[0]

        x = self._residual(tgt, attend, self.norm1, self.dropout1)
        x = self._residual(x, recall, self.norm2, self.dropout2)
        return self._residual(x, self._feed, self.norm3, self.dropout3)


def _copies(name: str, layer: Module, count: int) -> ModuleList:
    if as_integer(name, "num_layers", count) < 1:
        raise ArgumentError(f"{name}: num_layers is {count}; use 1 or more")
    return ModuleList([copy.deepcopy(layer) for _ in range(count)])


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
        self.layers = _copies("TransformerEncoder", encoder_layer, num_layers)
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


class TransformerDecoder(Module):
    """`num_layers` copies of `decoder_layer` in turn, which all start with its weights, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.layers = _copies("TransformerDecoder", decoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = tgt
        for layer in self.layers:
            x = layer(
                x,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask,
                tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal,
            )
        return x if self.norm is None else self.norm(x)


class Transformer(Module):
    """decoder(tgt, encoder(src)), where each is a stack of layers that ends in a `LayerNorm`.

    `src` and `tgt` are (length, batch, d_model), or with `batch_first` (batch, length, d_model). The result is shaped
    as `tgt`. Every matrix is drawn anew by `init.xavier_uniform_`, those of a custom encoder or decoder too.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
    ) -> None:
        settings = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
        norm = partial(LayerNorm, d_model, layer_norm_eps, bias=bias, device=device)
        if custom_encoder is None:
            custom_encoder = TransformerEncoder(TransformerEncoderLayer(*settings, device), num_encoder_layers, norm())
        if custom_decoder is None:
            custom_decoder = TransformerDecoder(TransformerDecoderLayer(*settings, device), num_decoder_layers, norm())
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        y: Tensor = self.decoder(
            tgt,
            self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal),
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )
        return y

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """(sz, sz), with −∞ above the diagonal and 0 elsewhere. `tgt_is_causal=True` does the same without a mask."""
        name = "generate_square_subsequent_mask"
        shape, dtype = as_shape(name, (sz, sz)), float32 if dtype is None else as_dtype(dtype)
        require(name, dtype, FLOATS)
        return triu(full(shape, -inf, dtype=dtype, device=device), k=1)
