"""One decoder for Llama and its descendants: SmolLM, Mistral, Qwen2, Qwen3 and Gemma 3.

They differ by settings. Those and the weights have the names that the published files give them, where there is one.
"""

import math
from dataclasses import dataclass

import portanet as pn
from portanet import nn
from portanet.errors import ArgumentError
from portanet.models.cache import LayerCache, attend, split_heads
from portanet.models.language import ACTIVATIONS, LanguageModel
from portanet.nn import functional as F

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The defaults are those of the first Llama of 7 billion parameters.

    By default there are as many key heads as query heads, and `head_dim` is `hidden_size` / `num_attention_heads`.
    Reading the token `pad_token_id` gives its row of the table no gradient.
    """

    vocab_size: int = 32000
    max_position_embeddings: int = 2048
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: float = 0.0
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None

    rope_divisors: tuple[float, ...] = ()
    """What each rotary pair's frequency is divided by, to stretch the context. Llama 3.1 and Gemma 3 have them."""
    sliding_window: int | None = None
    """How many tokens one sees in a sliding layer, itself included."""
    layer_types: tuple[str, ...] | None = None
    """Either "full_attention" or "sliding_attention" for each layer. By default all slide, if there is a window."""
    rope_local_base_freq: float | None = None
    """The sliding layers' own `rope_theta`, with no divisors, as in Gemma 3."""
    qkv_bias: bool = False
    """Biases for the queries, keys and values, but not for attention's output, as in Qwen2."""
    qk_norm: bool = False
    """An RMS norm of each head's query and key, as in Qwen3 and Gemma 3."""
    query_pre_attn_scalar: float | None = None
    """Scores are divided by its square root. By default it is `head_dim`."""
    sandwich_norms: bool = False
    """Norms after attention and the MLP as well as before, as in Gemma 3."""
    zero_centered_norms: bool = False
    """Norms multiply by 1 + weight, as in Gemma 3."""
    scale_embeddings: bool = False
    """The tokens' vectors are multiplied by √`hidden_size`, as in Gemma 3."""
    final_logit_softcapping: float | None = None
    """With this c, the logits are c·tanh(logits / c)."""

    def __post_init__(self) -> None:
        if min(self.num_attention_heads, self.key_heads) < 1 or self.num_attention_heads % self.key_heads:
            raise ArgumentError(
                f"Llama: num_key_value_heads is {self.key_heads}, and must divide num_attention_heads, "
                f"{self.num_attention_heads}"
            )
        if self.pad_token_id is not None and not -self.vocab_size <= self.pad_token_id < self.vocab_size:
            raise ArgumentError(f"Llama: pad_token_id is {self.pad_token_id}, and vocab_size only {self.vocab_size}")
        if self.hidden_act not in ACTIVATIONS:
            raise ArgumentError(f"Llama: hidden_act={self.hidden_act!r} is not one of {', '.join(ACTIVATIONS)}")
        if len(self.rope_divisors) not in (0, self.depth // 2):
            raise ArgumentError(f"Llama: there are {len(self.rope_divisors)} rope_divisors for {self.depth // 2} pairs")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ArgumentError(
                f"Llama: there are {len(self.layer_types)} layer_types for {self.num_hidden_layers} layers"
            )
        if unknown := set(self.layer_types or ()) - {FULL, *([SLIDING] if self.sliding_window else [])}:
            raise ArgumentError(
                f"Llama: layer_types has {min(unknown)!r}; use {FULL!r}, or with a sliding_window, {SLIDING!r}"
            )

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def depth(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        """The sliding window of this layer, if it has one."""
        return None if self.layer_types and self.layer_types[layer] == FULL else self.sliding_window


class ZeroCenteredRMSNorm(nn.Module):
    """x / RMS(x) · (1 + weight), so that weight decay pulls the gain towards 1."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight, self.eps = nn.Parameter(pn.zeros(width)), eps

    def forward(self, x: pn.Tensor) -> pn.Tensor:
        return F.rms_norm(pn.stable(x), self.weight.shape, 1 + pn.stable(self.weight), self.eps).astype(x.dtype)


def _norm(config: LlamaConfig, width: int) -> nn.Module:
    return (ZeroCenteredRMSNorm if config.zero_centered_norms else nn.RMSNorm)(width, config.rms_norm_eps)


class Attention(nn.Module):
    """Grouped-query attention (GQA), with rotary position embeddings (RoPE) on the queries and keys."""

    def __init__(self, config: LlamaConfig, rotary: nn.RotaryEmbedding, window: int | None) -> None:
        width, bias = config.hidden_size, config.attention_bias or config.qkv_bias
        self.depth, self.dropout, self.window = config.depth, config.attention_dropout, window
        self.scale = (config.query_pre_attn_scalar or config.depth) ** -0.5
        self.q_proj = nn.Linear(width, config.num_attention_heads * config.depth, bias)
        self.k_proj = nn.Linear(width, config.key_heads * config.depth, bias)
        self.v_proj = nn.Linear(width, config.key_heads * config.depth, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * config.depth, width, config.attention_bias)
        self.q_norm = _norm(config, config.depth) if config.qk_norm else None
        self.k_norm = _norm(config, config.depth) if config.qk_norm else None
        self.rotary = rotary

    def forward(self, x: pn.Tensor, positions: pn.Tensor, cache: LayerCache | None) -> pn.Tensor:
        query, key, value = (split_heads(layer(x), self.depth) for layer in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm and self.k_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        of_each_head = positions if positions.ndim == 1 else positions[:, None]
        query, key = self.rotary(query, of_each_head), self.rotary(key, of_each_head)
        dropout = self.dropout * self.training
        out: pn.Tensor = self.o_proj(attend(query, key, value, positions, cache, dropout, self.scale, self.window))
        return out


class GatedMLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)
        self.activation = ACTIVATIONS[config.hidden_act]()

    def forward(self, x: pn.Tensor) -> pn.Tensor:
        out: pn.Tensor = self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
        return out


class Block(nn.Module):
    """A norm before attention and one before the MLP, which the files name after what precedes it."""

    def __init__(self, config: LlamaConfig, attention: Attention) -> None:
        self.input_layernorm = _norm(config, config.hidden_size)
        self.self_attn = attention
        self.post_attention_layernorm = _norm(config, config.hidden_size)
        self.mlp = GatedMLP(config)

    def forward(self, x: pn.Tensor, positions: pn.Tensor, cache: LayerCache | None) -> pn.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, cache)
        out: pn.Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out


class SandwichBlock(Block):
    """Attention and the MLP each have a norm on either side."""

    def __init__(self, config: LlamaConfig, attention: Attention) -> None:
        super().__init__(config, attention)
        self.pre_feedforward_layernorm = _norm(config, config.hidden_size)
        self.post_feedforward_layernorm = _norm(config, config.hidden_size)

    def forward(self, x: pn.Tensor, positions: pn.Tensor, cache: LayerCache | None) -> pn.Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), positions, cache))
        out: pn.Tensor = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return out


class Llama(LanguageModel):
    """Rotary positions, RMS norms, grouped queries and a gated MLP."""

    def __init__(self, config: LlamaConfig) -> None:
        self.config = config
        self.context_length = config.max_position_embeddings
        self.cache_shape = (config.key_heads, config.depth)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        # The layers share these, so that a compiled step works out the angles once.
        rotary = local_rotary = nn.RotaryEmbedding(config.depth, base=config.rope_theta, divisors=config.rope_divisors)
        if config.rope_local_base_freq:
            local_rotary = nn.RotaryEmbedding(config.depth, base=config.rope_local_base_freq)
        block = SandwichBlock if config.sandwich_norms else Block
        self.layers = nn.ModuleList(
            block(config, Attention(config, local_rotary if window else rotary, window))
            for window in map(config.window, range(config.num_hidden_layers))
        )
        self.norm = _norm(config, config.hidden_size)
        is_tied = config.tie_word_embeddings
        self.lm_head = None if is_tied else nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=config.initializer_range)
        self.embed_tokens._clear_padding_row()

    def embed(self, tokens: pn.Tensor, positions: pn.Tensor) -> pn.Tensor:
        x: pn.Tensor = self.embed_tokens(tokens)
        return x * math.sqrt(self.config.hidden_size) if self.config.scale_embeddings else x

    def blocks(self) -> nn.ModuleList:
        return self.layers

    def head(self, x: pn.Tensor) -> pn.Tensor:
        x, cap = self.norm(x), self.config.final_logit_softcapping
        logits: pn.Tensor = F.linear(x, self.embed_tokens.weight) if self.lm_head is None else self.lm_head(x)
        return cap * pn.tanh(logits / cap) if cap else logits
