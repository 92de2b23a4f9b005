"""The loop that writes text."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.models.decoder import Decoder, Tokens
from portanet.models.generation import LogitsProcessor, refuse_padded
from portanet.models.sampling import Sampler, draws_well


def as_prompts(tokens: Any, context_length: int) -> list[Tokens]:
    """From (batch, length), or from a list of texts whose lengths differ."""
    try:
        whole = np.asarray(tokens)
    except ValueError:
        return [prompt for each in tokens for prompt in as_prompts(_as_a_batch(each), context_length)]
    if whole.ndim != 2 or not whole.size:
        raise ShapeError(f"generate: the prompts have shape {whole.shape}; pass (batch, length), with neither 0")
    if whole.dtype.kind not in "iu":
        raise DTypeError(f"generate: the prompts are {whole.dtype}; pass integer tokens, as a tokenizer gives")
    if whole.shape[1] > context_length:
        raise ShapeError(
            f"generate: the prompt has {whole.shape[1]} tokens, and the model's context length is {context_length}; "
            "shorten the prompt"
        )
    return list(whole.astype(np.int64).tolist())


def _as_a_batch(prompt: Any) -> Any:
    with suppress(ValueError):
        if (tokens := np.asarray(prompt)).ndim == 1:
            return tokens[None]
    raise ShapeError("generate: prompts that are lists of several lengths must each be a flat list of tokens")


def continuation(
    decoder: Decoder,
    prompts: Sequence[Tokens],
    count: int,
    sampler: Sampler,
    end_tokens: Collection[int],
    settings: Mapping[str, Any],
) -> Iterator[list[int]]:
    if not (isinstance(count, Integral) and count >= 0):
        raise ArgumentError(f"generate: max_new_tokens is {count!r}; use a whole number, 0 or more")
    refuse_padded(prompts, settings, end_tokens)
    processors = [LogitsProcessor(settings, len(prompt), count, end_tokens) for prompt in prompts]

    def steps() -> Iterator[list[int]]:
        decoder.expect(max(map(len, prompts)) + count)
        texts, has_ended = list(prompts), [False] * len(prompts)
        for _ in range(count):
            on_device = decoder.read(texts)
            if processors[0].is_idle and draws_well(on_device.device):
                drawn = sampler.on_device(on_device)
            else:
                logits = on_device.numpy().astype(np.float32, copy=False)  # NumPy is slow at float16
                for row in [] if processors[0].is_idle else np.flatnonzero(np.logical_not(has_ended)):
                    processors[row].apply(np.array(texts[row]), logits[row])
                drawn = sampler(logits)
            chosen = [texts[row][-1] if has_ended[row] else token for row, token in enumerate(drawn.tolist())]
            texts = [[*text, token] for text, token in zip(texts, chosen, strict=True)]
            has_ended = [token in end_tokens for token in chosen]
            yield chosen
            if all(has_ended):
                return

    return steps()
