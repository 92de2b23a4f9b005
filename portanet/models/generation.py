"""The settings of `generation_config.json`, with transformers' names and meanings: which are followed, and how."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portanet.errors import ArgumentError
from portanet.models.settings import INTEGER, NUMBER, POSITIVE, WHOLE, Kind, Settings, list_of, row_of

_TOKENS = Kind("a list of tokens", list_of(WHOLE).fits)
_PHRASE = Kind("a list of one or more tokens", lambda value: _TOKENS.fits(value) and len(value) > 0)
_BIAS = Kind("a bias", lambda value: NUMBER.fits(value) or value == -math.inf)

_FOLLOWED: dict[str, Kind] = {
    "repetition_penalty": POSITIVE,
    "no_repeat_ngram_size": WHOLE,
    "sequence_bias": list_of(row_of("[tokens, bias]", _PHRASE, _BIAS)),
    "bad_words_ids": list_of(_PHRASE),
    "suppress_tokens": _TOKENS,
    "begin_suppress_tokens": _TOKENS,
    "min_length": WHOLE,
    "min_new_tokens": WHOLE,
    "forced_bos_token_id": WHOLE,
    "forced_eos_token_id": Kind("a token or a list of them", lambda value: WHOLE.fits(value) or _PHRASE.fits(value)),
    "min_p": Kind("a share from 0 to 1", lambda value: NUMBER.fits(value) and 0 <= value <= 1),
    "pad_token_id": INTEGER,
}
_NOT_FOR_LOGITS = ("min_p", "pad_token_id")
_IDLE = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0}

# Each of these is refused unless it has the value here, at which it does nothing.
_REFUSED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "constraints": None,
    "force_words_ids": None,
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "stop_strings": [],
    "max_time": None,
    "token_healing": False,
    "watermarking_config": None,
    "assistant_ensemble_weight": None,
    "force_bos_token_to_be_generated": False,
}
_REFUSED_WHEN_GREEDY = {"penalty_alpha": 0}
_REFUSED_WHEN_DRAWING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}

NAMES = frozenset({*_FOLLOWED, *_REFUSED, *_REFUSED_WHEN_GREEDY, *_REFUSED_WHEN_DRAWING})
"""The rest are `generate`'s own arguments, matter only to what is refused, or change no token."""


def generation_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a file's settings that bear on generating. They are checked when they are used."""
    return {name: value for name, value in values.items() if name in NAMES and value is not None}


def sampling_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with which `generate` draws as a file asks. The defaults are transformers'."""
    if not values.get("do_sample"):
        return {}
    usual = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
    asked = {name: default if values.get(name) is None else values[name] for name, default in usual.items()}
    return asked | {"top_k": asked["top_k"] or None}


def checked(defaults: Mapping[str, Any], given: Mapping[str, Any], *, is_greedy: bool) -> dict[str, Any]:
    """The settings to follow: the model's `defaults`, except where the caller has `given` another."""
    for name in {**defaults, **given}:
        if name not in NAMES:
            raise ArgumentError(f"generate: {name} is not a setting; use one of {', '.join(_FOLLOWED)}")
    settings = Settings({**defaults, **given})
    try:
        settings.refuse_other_than(
            _REFUSED | (_REFUSED_WHEN_GREEDY if is_greedy else _REFUSED_WHEN_DRAWING),
            "to go without it, pass {name}=None, or on the command line --set {name}=null",
        )
        followed = {name: settings.get(name, kind) for name, kind in _FOLLOWED.items()}
    except ArgumentError as error:
        raise ArgumentError(f"generate: {error}") from None
    return {name: value for name, value in followed.items() if value is not None}


class LogitsProcessor:
    """Penalizes, forbids and forces tokens, in transformers' order, for up to `count` tokens after a prompt."""

    def __init__(self, settings: Mapping[str, Any], start: int, count: int, end_tokens: Collection[int]) -> None:
        self._settings, self._end_tokens, self._start = settings, list(end_tokens), start
        self.is_idle = all(name in _NOT_FOR_LOGITS or value == _IDLE.get(name) for name, value in settings.items())
        fewest = settings.get("min_new_tokens")
        self._shortest = settings.get("min_length", 0) if fewest is None else self._start + fewest
        self._first_free = self._start + (self._start == 1 and "forced_bos_token_id" in settings)
        forced = [(1, "forced_bos_token_id"), (self._start + count - 1, "forced_eos_token_id")]
        self._forced = {length: np.ravel(settings[name]) for length, name in forced if name in settings}

        biases = {tuple(phrase): bias for phrase, bias in settings.get("sequence_bias", ())}
        bad_words = (words for words in settings.get("bad_words_ids", ()) if words[1:] or words[0] not in end_tokens)
        biases |= dict.fromkeys(map(tuple, bad_words), -math.inf)
        self._biases: dict[tuple[int, ...], dict[int, float]] = {}  # by the tokens that must come before
        for phrase, bias in biases.items():
            self._biases.setdefault(phrase[:-1], {})[phrase[-1]] = bias
        self._lookbacks = sorted(set(map(len, self._biases)))

    def apply(self, text: NDArray[np.int64], logits: NDArray[np.float32]) -> None:
        """Change, in place, the logits (vocab_size,) of the token that follows one text."""
        for lookback in (each for each in self._lookbacks if each <= len(text)):
            for token, bias in self._biases.get(tuple(text[len(text) - lookback :].tolist()), {}).items():
                logits[token : token + 1] += bias
        if (penalty := self._settings.get("repetition_penalty", 1)) != 1:
            seen = logits[text]
            logits[text] = np.where(seen < 0, seen * penalty, seen / penalty)
        if 0 < (size := self._settings.get("no_repeat_ngram_size", 0)) <= len(text):
            ngrams = np.lib.stride_tricks.sliding_window_view(text, size)
            logits[ngrams[(ngrams[:, :-1] == text[len(text) - size + 1 :]).all(axis=1), -1]] = -math.inf
        if len(text) < self._shortest:
            _assign(logits, self._end_tokens, -math.inf)
        if len(text) in self._forced:
            logits[:] = -math.inf
            _assign(logits, self._forced[len(text)], 0)
        _assign(logits, self._settings.get("suppress_tokens", ()), -math.inf)
        if len(text) == self._first_free:
            _assign(logits, self._settings.get("begin_suppress_tokens", ()), -math.inf)
        if self._settings and logits.max() == -math.inf:
            raise ArgumentError(
                f"generate: no token is allowed after {len(text)}; loosen one of {', '.join(self._settings)}"
            )


def _assign(logits: NDArray[np.float32], tokens: Any, value: float) -> None:
    """A file may name tokens that its model does not have."""
    if len(tokens):
        tokens = np.asarray(tokens)
        logits[tokens[(tokens >= 0) & (tokens < len(logits))]] = value


def refuse_padded(prompts: Sequence[list[int]], settings: Mapping[str, Any], ends: Collection[int]) -> None:
    """Refuse padding, which only transformers would mask. A token that all prompts start or end with is not padding."""
    padding = settings.get("pad_token_id")
    edges = {(prompt[0] == padding, prompt[-1] == padding) for prompt in prompts}
    if padding not in ends and len(edges) > 1:
        raise ArgumentError(
            f"generate: some prompts are padded with the pad_token_id, {padding}, which would be read as text; "
            "pass them unpadded, or pass pad_token_id=None if it is text"
        )
