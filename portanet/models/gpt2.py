"""GPT-2. The settings and the weights have the names that its published files give them."""

import math
from dataclasses import dataclass

import portanet as pn
from portanet import nn
from portanet.errors import ArgumentError
from portanet.models.cache import LayerCache, attend, split_heads
from portanet.models.language import ACTIVATIONS, LanguageModel
from portanet.nn import functional as F


@dataclass(frozen=True, kw_only=True)
class GPT2Config:
    """The defaults are those of the smallest GPT-2. `n_inner` is by default 4 · `n_embd`."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if self.n_head < 1 or self.n_embd % self.n_head:
            raise ArgumentError(f"GPT2: n_head is {self.n_head}, and must divide n_embd, {self.n_embd}")
        if self.activation_function not in ACTIVATIONS:
            raise ArgumentError(
                f"GPT2: activation_function={self.activation_function!r} is not one of {', '.join(ACTIVATIONS)}"
            )


class Attention(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        self.depth, self.dropout = config.n_embd // config.n_head, config.attn_pdrop
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: pn.Tensor, positions: pn.Tensor, cache: LayerCache | None) -> pn.Tensor:
        query, key, value = pn.split(split_heads(self.c_attn(x), self.depth), 3, axis=1)
        out: pn.Tensor = self.c_proj(attend(query, key, value, positions, cache, self.dropout * self.training))
        return out


class Block(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        self.ln_1 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(width, config.layer_norm_epsilon)
        activation = ACTIVATIONS[config.activation_function]()
        self.mlp = nn.Sequential(
            {"c_fc": nn.Linear(width, inner), "act": activation, "c_proj": nn.Linear(inner, width)}
        )
        self.dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, x: pn.Tensor, positions: pn.Tensor, cache: LayerCache | None) -> pn.Tensor:
        x = x + self.dropout(self.attn(self.ln_1(x), positions, cache))
        out: pn.Tensor = x + self.dropout(self.mlp(self.ln_2(x)))
        return out


class GPT2(LanguageModel):
    """Learned positions, layer norms before attention and the MLP, and a head that is usually the token table."""

    def __init__(self, config: GPT2Config) -> None:
        self.config = config
        self.context_length = config.n_positions
        self.cache_shape = (config.n_head, config.n_embd // config.n_head)
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.lm_head = None if config.tie_word_embeddings else nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Small normal weights, smaller still where they add into the residual stream, and no biases."""
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim == 2:
                shrink = math.sqrt(2 * self.config.n_layer) if name.endswith("c_proj.weight") else 1
                nn.init.normal_(parameter, std=self.config.initializer_range / shrink)

    def embed(self, tokens: pn.Tensor, positions: pn.Tensor) -> pn.Tensor:
        x: pn.Tensor = self.drop(self.wte(tokens) + self.wpe(positions))
        return x

    def blocks(self) -> nn.ModuleList:
        return self.h

    def head(self, x: pn.Tensor) -> pn.Tensor:
        x = self.ln_f(x)
        return F.linear(x, self.wte.weight) if self.lm_head is None else self.lm_head(x)
