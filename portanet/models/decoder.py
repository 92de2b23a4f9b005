"""Runs a model over a KV cache. Positions are tensors and shapes come in few sizes, so few programs are compiled."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from operator import sub
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

import portanet as pn
from portanet.core.transfer import upload
from portanet.graph.repeating import Repeater
from portanet.lru import LruCache
from portanet.models.cache import LayerCache

if TYPE_CHECKING:
    from portanet.models.language import LanguageModel

Tokens: TypeAlias = list[int]
Step: TypeAlias = Callable[..., pn.Tensor]

_CHUNKS = 16, 128, 512  # the lengths in which prompts are read
_MOST_CHUNKS_OF_A_LENGTH = 3  # before a longer one, with its padding, is the faster
_LEAST_CAPACITY = 1024  # the unfilled part of a cache costs memory, but no time
_MOST_PROGRAMS = 16

_steps: weakref.WeakKeyDictionary[LanguageModel, LruCache[Hashable, Step]] = weakref.WeakKeyDictionary()


class Decoder:
    """Gives the logits that follow a batch of texts. It reads only the tokens that its cache does not hold yet."""

    def __init__(self, model: LanguageModel, batch: int) -> None:
        self._model, self._capacity = model, 0
        self._cache: list[LayerCache] = []
        self._held: list[Tokens] = [[]] * batch  # whose keys and values are in the cache
        self._latest: tuple[Step | None, Step] = None, model
        self._dropped = [0] * batch  # the first tokens of each text, which the context no longer has room for

    def expect(self, length: int) -> None:
        """Begin new texts, which may grow to `length` tokens. What they share with the last ones is not read again."""
        batch, self._dropped = len(self._held), [0] * len(self._held)
        capacity = min(max(_LEAST_CAPACITY // batch, 1 << (length - 1).bit_length()), self._model.context_length)
        if capacity > self._capacity:
            larger = self._model.new_cache(batch, capacity)
            for new, old in zip(larger, self._cache, strict=False):
                new.keys[:, :, : self._capacity], new.values[:, :, : self._capacity] = old
            self._cache, self._capacity = larger, capacity

    def read(self, texts: Sequence[Tokens]) -> pn.Tensor:
        """The logits of each text's next token, (batch, vocab_size). Prompts go in chunks (chunked prefill)."""
        for row, text in enumerate(texts):
            if len(text) - self._dropped[row] > self._capacity:  # the cache is full, so refill it from the latter half
                self._dropped[row] = len(text) + self._capacity // -2
        texts = [text[dropped:] for text, dropped in zip(texts, self._dropped, strict=True)]
        while True:
            # A text that is through reads its last token again, for the logits.
            done = [min(_shared(text, held), len(text) - 1) for text, held in zip(texts, self._held, strict=True)]
            width = min(_chunk_length(max(map(sub, map(len, texts), done)), len(texts)), self._capacity)
            starts = [min(each, self._capacity - width) for each in done]  # at the cache's end, some are read again
            pairs = list(zip(texts, starts, strict=True))
            self._held = [text[:start] for text, start in pairs]  # in case of an interrupt
            logits = self._run([text[start : start + width] for text, start in pairs], starts, width)
            self._held = [text[: start + width] for text, start in pairs]
            if all(start + width >= len(text) for text, start in pairs):
                return logits

    def _run(self, chunks: Sequence[Tokens], starts: Sequence[int], width: int) -> pn.Tensor:
        """No real token sees a chunk's padding, and later ones overwrite what that leaves in the cache."""
        rows = [[at, len(each) - 1, *each, *[0] * (width - len(each))] for at, each in zip(starts, chunks, strict=True)]
        is_ragged = any(row[:2] != rows[0][:2] for row in rows)
        step = _compiled(self._model, (len(rows), width, self._capacity), is_ragged)
        if step is not self._latest[0]:
            self._latest = step, Repeater(step, self._cache)
        with pn.no_grad(), _evaluating(self._model):
            return self._latest[1](upload(np.array(rows, np.int64), self._cache[0].keys.device))  # all in one


def _shared(text: Tokens, held: Tokens) -> int:
    """How many tokens they begin with alike."""
    if text[: len(held)] == held:
        return len(held)
    return next((at for at, (one, other) in enumerate(zip(text, held, strict=False)) if one != other), len(text))


def _chunk_length(left: int, batch: int) -> int:
    """A batch has no need of the longest, which is for sharing the cost of reading the weights."""
    lengths = _CHUNKS if batch == 1 else _CHUNKS[:-1]
    return 1 if left == 1 else next((each for each in lengths if left <= _MOST_CHUNKS_OF_A_LENGTH * each), lengths[-1])


def _compiled(model: LanguageModel, sizes: tuple[int, ...], is_ragged: bool) -> Step:
    """The model's step for these sizes. It is kept for later texts, and does not keep the model alive."""
    known, weak_model = _steps.setdefault(model, LruCache(_MOST_PROGRAMS)), weakref.proxy(model)

    def step(given: pn.Tensor, cache: list[LayerCache]) -> pn.Tensor:
        start, last = (given[:, 0], given[:, 1:2]) if is_ragged else (given[0, 0], given[0, 1])
        tokens = given[:, 2:]
        logits: pn.Tensor = weak_model(tokens, cache, start, only=last if tokens.shape[1] > 1 else 0)
        return logits

    return known.get((sizes, is_ragged)) or known.put((sizes, is_ragged), pn.jit(step))


@contextmanager
def _evaluating(model: LanguageModel) -> Iterator[None]:
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
