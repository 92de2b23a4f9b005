"""What GPT-2 and Llama share: the way from tokens through the blocks to logits, and generating text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import add
from types import MappingProxyType
from typing import Any

import numpy as np

import portanet as pn
from portanet import nn
from portanet.core.scope import scope
from portanet.errors import ShapeError
from portanet.models import decoding, generation
from portanet.models.cache import LayerCache
from portanet.models.decoder import Decoder
from portanet.models.sampling import Sampler
from portanet.nn import functional as F

_FEWEST_LOGITS, _MOST_LOGITS, _FEWEST_TOKENS = 1 << 22, 1 << 25, 64  # to score at once

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


class LanguageModel(nn.Module, ABC):
    """Maps tokens, (batch, length), to the logits of the token that follows each, (batch, length, vocab_size).

    A subclass defines `embed`, `blocks` and `head`.
    """

    context_length: int
    """The most tokens that it can read at once."""
    cache_shape: tuple[int, int]
    """The number of key heads, and their depth."""
    end_tokens: tuple[int, ...] = ()
    """The tokens that end a text."""
    generation_config: Mapping[str, Any] = MappingProxyType({})
    """The `settings` that `generate` uses where it is given no others."""
    sampling: Mapping[str, Any] = MappingProxyType({})
    """The `temperature`, `top_k` and `top_p` that its publisher advises, to pass to `generate`."""
    checkpoint_activations: bool = False
    """Whether the backward pass recomputes each block's activations, as `nn.checkpoint` does, to save memory."""

    @abstractmethod
    def embed(self, tokens: pn.Tensor, positions: pn.Tensor) -> pn.Tensor:
        """The first block's input, (batch, length, width), from the tokens and their positions.

        Those are (length,), or (batch, length) where the texts of a batch have come to different places.
        """

    @abstractmethod
    def blocks(self) -> Iterable[nn.Module]:
        """The blocks, in order. Each is called as `block(x, positions, layer_cache)`."""

    @abstractmethod
    def head(self, x: pn.Tensor) -> pn.Tensor:
        """The logits, (..., vocab_size), from the last block's output, (..., width)."""

    def forward(
        self,
        tokens: pn.Tensor,
        cache: Sequence[LayerCache] | None = None,
        start: pn.Tensor | int = 0,
        *,
        only: pn.Tensor | int | None = None,
    ) -> pn.Tensor:
        """The first of `tokens` is at position `start`, and a cache from `new_cache` holds what came before it.

        `only` picks the one token whose logits are wanted, which are then (batch, vocab_size). Under jit, pass both
        numbers as tensors. To give each text its own, `start` is (batch,) and `only` is (batch, 1).
        """
        x = self._features(tokens, cache, start)
        if isinstance(only, pn.Tensor) and only.ndim == 2:
            return self.head(pn.take_along_axis(x, only[..., None], axis=1)[:, 0])
        return self.head(x if only is None else x[:, only])

    def losses(self, tokens: pn.Tensor, targets: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        """The sum of the cross-entropies of `targets`, and how many of them were the likeliest token.

        Both arguments are (batch, length), and a target of −100 is left out. The logits are worked out for some tokens
        at a time, and again in the backward pass, so that those of a large vocabulary are never all held at once.
        """
        with scope.set(slots=self.precision):  # as in `forward`
            x, targets = self._features(tokens, None, 0).flatten(0, 1), targets.flatten()
        chunks = -(-len(x) // self._tokens_to_score_at_once())
        length, run = -(-len(x) // chunks), partial(nn.checkpoint, self._score) if chunks > 1 else self._score
        parts = [run(x[at : at + length], targets[at : at + length]) for at in range(0, len(x), length)]
        return reduce(add, [loss for loss, _ in parts]), reduce(add, [correct for _, correct in parts])

    def _tokens_to_score_at_once(self) -> int:
        """Working logits out twice costs time, so they are cut up only past a quarter of the weights' memory."""
        weights = sum(each.size * each.dtype.itemsize for each in (*self.parameters(), *self.buffers()))
        logits = min(max(weights // 4 // pn.float32.itemsize, _FEWEST_LOGITS), _MOST_LOGITS)
        return max(logits // getattr(getattr(self, "config", None), "vocab_size", 1), _FEWEST_TOKENS)

    def _score(self, x: pn.Tensor, targets: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        with scope.set(slots=self.precision):
            logits = self.head(x)
        return F.cross_entropy(logits, targets, reduction="sum"), (logits.argmax(axis=-1) == targets).sum()

    def _features(self, tokens: pn.Tensor, cache: Sequence[LayerCache] | None, start: pn.Tensor | int) -> pn.Tensor:
        """The last block's output."""
        if tokens.ndim != 2 or tokens.shape[1] > self.context_length:
            raise ShapeError(
                f"{type(self).__name__}: got tokens of shape {tokens.shape}; pass (batch, length), with a length of at "
                f"most the context length, {self.context_length}"
            )
        first = start[:, None] if isinstance(start, pn.Tensor) and start.size > 1 else start
        positions = first + pn.arange(tokens.shape[1], device=tokens.device)
        x = self.embed(tokens, positions)
        for number, block in enumerate(self.blocks()):
            run = partial(nn.checkpoint, block) if self.checkpoint_activations and cache is None else block
            x = run(x, positions, None if cache is None else cache[number])
        return x

    def new_cache(self, batch: int, capacity: int) -> list[LayerCache]:
        """Room for the keys and values of `capacity` tokens in each of `batch` texts."""
        heads, depth = self.cache_shape
        device = next(self.parameters()).device
        blank = partial(pn.zeros, (batch, heads, capacity, depth), dtype=self.precision.compute, device=device)
        return [LayerCache(blank(), blank()) for _ in self.blocks()]

    def generate(
        self,
        tokens: Any,
        max_new_tokens: int,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        end_tokens: Collection[int] | None = None,
        **settings: Any,
    ) -> Any:
        """The prompts `tokens`, (batch, length), each followed by up to `max_new_tokens` more.

        If the prompts are a list of several lengths, the result is a list too, with a tensor for each.

        Args:
            temperature: Divides the logits. At 0 the likeliest token is taken.
            top_k: Draw only from this many of the likeliest tokens.
            top_p: Draw only from the fewest of the likeliest tokens that hold this share of the probability.
            seed: By default it is drawn from the stream that `pn.manual_seed` sets.
            end_tokens: By default the model's. A text that has ended repeats its last token until all have.
            settings: Such as `repetition_penalty`, as in transformers. Each replaces the one in `generation_config`,
                and None turns it off.

        A text that outgrows the context length goes on from its latest half.
        """
        prompts = decoding.as_prompts(tokens, self.context_length)
        sampling: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "seed": seed, "end_tokens": end_tokens}
        columns = list(self.stream(prompts, max_new_tokens, temperature, **sampling, **settings))
        written = np.array(columns, np.int64).reshape(-1, len(prompts)).T
        texts, device = list(map(np.append, prompts, written)), next(self.parameters()).device
        if len(set(map(len, texts))) > 1:
            return [pn.asarray(text, device=device) for text in texts]
        return pn.asarray(np.stack(texts), device=device)

    def stream(
        self,
        tokens: Any,
        max_new_tokens: int,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        end_tokens: Collection[int] | None = None,
        **settings: Any,
    ) -> Iterator[list[int]]:
        """As `generate`, but yields each step's tokens, one for each text, as soon as they are chosen."""
        sampling: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "seed": seed, "end_tokens": end_tokens}
        return self._stream(None, tokens, max_new_tokens, temperature, **sampling, **settings)

    def _stream(
        self,
        decoder: Decoder | None,
        tokens: Any,
        max_new_tokens: int,
        temperature: float,
        /,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        end_tokens: Collection[int] | None = None,
        **settings: Any,
    ) -> Iterator[list[int]]:
        """With a `decoder` from an earlier call, what that has read is not read again."""
        prompts = decoding.as_prompts(tokens, self.context_length)
        ends = self.end_tokens if end_tokens is None else end_tokens
        settings = generation.checked(self.generation_config, settings, is_greedy=not temperature)
        sampler = Sampler(temperature, top_k, top_p, seed, settings.get("min_p", 0))
        decoder = decoder or Decoder(self, len(prompts))
        return decoding.continuation(decoder, prompts, max_new_tokens, sampler, ends, settings)
