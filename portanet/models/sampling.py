"""Choosing the next token, on the host or on the device. Both draw from the same stream of random numbers."""

import math
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

import portanet as pn
from portanet.engines import Device, ScanSpec, SortSpec
from portanet.errors import ArgumentError

_NOT_FINITE = "generate: the model's logits are infinite or NaN; if it overflows in f16, load it as bf16 or f32"


def draws_well(device: Device) -> bool:
    """Whether it has a GPU's kernels that sort and scan. Then only a token, and not the logits, need be read."""
    return {SortSpec, ScanSpec} <= device.info.optional_families and device.info.vector_lanes == 1


class Sampler:
    """Applies the temperature, then top-k, then top-p (nucleus sampling), then min-p, and draws from what is left."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int | None, min_p: float = 0) -> None:
        if not 0 <= temperature < math.inf:
            raise ArgumentError(f"generate: the temperature is {temperature}; use a positive one, or 0 to be greedy")
        if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 1):
            raise ArgumentError(f"generate: top_k is {top_k}; use a positive integer, or None for all the tokens")
        if not 0 < top_p <= 1:
            raise ArgumentError(f"generate: top_p is {top_p}; use a share above 0 and at most 1")
        if seed is None:
            seed = int(pn.randint(0, 2**62, ())) if temperature else 0
        self._temperature, self._top_k, self._top_p, self._min_p = temperature, top_k, top_p, min_p
        self._random = np.random.default_rng(seed % 2**64)

    def __call__(self, logits: NDArray[np.floating]) -> NDArray[np.int64]:
        """A token for each row of (batch, vocab_size)."""
        if not np.isfinite(logits.max(axis=-1)).all():
            raise ArgumentError(_NOT_FINITE)
        return np.asarray([self._draw(row) for row in logits] if self._temperature else logits.argmax(-1), np.int64)

    def on_device(self, logits: pn.Tensor) -> NDArray[np.int64]:
        """The same, but for the rounding of `float32`."""
        if self._temperature:
            smallest = float(np.finfo(np.float32).tiny)
            settings = [max(self._temperature, smallest), self._top_p, self._min_p]
            numbers = np.column_stack([self._random.random(len(logits)), np.tile(settings, (len(logits), 1))])
            count = min(self._top_k or logits.shape[1], logits.shape[1])
            is_sorted = count < logits.shape[1] or self._top_p < 1
            tokens = _drawn(logits, pn.asarray(numbers, dtype=pn.float32, device=logits.device), count, is_sorted)
        else:
            tokens = _likeliest(logits)
        if ((chosen := tokens.numpy()) < 0).any():
            raise ArgumentError(_NOT_FINITE)
        return chosen

    def _draw(self, logits: NDArray[np.floating]) -> int:
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = np.argpartition(-logits, self._top_k)[: self._top_k]
            tokens = tokens[np.argsort(-logits[tokens], kind="stable")]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self._temperature)
        wanted = self._top_p * weights.sum()
        if self._top_p < 1:  # those below this bound cannot together make up the rest, so they need no sorting
            likely = np.flatnonzero(weights >= (weights.sum() - wanted) / len(weights))
            likely = likely[np.argsort(-weights[likely])]
            tokens, weights = tokens[likely], weights[likely]
        totals = weights.cumsum()
        last = np.searchsorted(totals, min(wanted, totals[-1]))
        if self._min_p:  # the likeliest token's weight is 1
            totals = np.where(weights < self._min_p, 0, weights).cumsum()
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[last], side="right")])


@pn.jit
def _likeliest(logits: pn.Tensor) -> pn.Tensor:
    """−1 stands for logits that are not finite."""
    return pn.where(pn.isfinite(logits.max(axis=-1)), logits.argmax(axis=-1), -1)


@pn.jit
def _drawn(logits: pn.Tensor, numbers: pn.Tensor, count: int, is_sorted: bool) -> pn.Tensor:
    """Inverse transform sampling among the `count` likeliest tokens."""
    uniform, temperature, top_p, min_p = (numbers[:, at : at + 1] for at in range(4))
    scores = logits.astype(pn.float32)
    peak = scores.max(axis=-1, keepdims=True)
    scores, tokens = pn.topk(scores, count) if is_sorted else (scores, None)
    weights = pn.exp((scores - peak) / temperature)
    totals = pn.cumulative_sum(weights, axis=-1)
    is_kept = ((totals - weights < top_p * totals[:, -1:]) | (top_p == 1)) & (weights >= min_p) & (weights > 0)
    totals = pn.cumulative_sum(pn.where(is_kept, weights, 0), axis=-1)
    is_past = is_kept & (totals >= uniform * totals[:, -1:])
    # If rounding leaves none that is past the mark, the likeliest token serves.
    place = pn.where(is_past, 2, weights).argmax(axis=-1, keepdims=True)
    chosen = place if tokens is None else pn.take_along_axis(tokens, place, axis=-1)
    return pn.where(pn.isfinite(peak), chosen, -1)[:, 0]
