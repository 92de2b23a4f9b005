"""Connectionist temporal classification (Graves et al., 2006): the forward algorithm as a scan, and its derivative."""

import math
from typing import Any

import torch

import portanet as pn
from portanet import Tensor
from portanet_torch.device import on_engine
from portanet_torch.ops.shared import pulled_back
from portanet_torch.table import direct
from portanet_torch.tensors import DEVICE, read, wrap

_IMPOSSIBLE = -1e30  # in place of −∞, whose differences are NaN


@pn.fuse
def _losses(scores: Tensor, labels: Tensor, frames: Tensor, counts: Tensor, *, blank: int) -> Tensor:
    """`scores` (time, batch, classes) and `labels` (batch, longest), up to `frames` and `counts` (batch,)."""
    states = pn.stack([pn.full_like(labels, blank), labels], axis=2).flatten(1)
    states = pn.pad(states, ((0, 0), (0, 1)), constant_values=blank)
    may_skip = states != pn.roll(states, 2, axis=1)

    def moved(alpha: Tensor, by: int) -> Tensor:
        return pn.pad(alpha, ((0, 0), (by, 0)), constant_values=_IMPOSSIBLE)[:, :-by]

    def step(alpha: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        time, emitted = frame
        ways = pn.logaddexp(pn.logaddexp(alpha, moved(alpha, 1)), pn.where(may_skip, moved(alpha, 2), _IMPOSSIBLE))
        return pn.where((time < frames)[:, None], ways + pn.maximum(emitted, _IMPOSSIBLE), alpha), None

    places, emitted = pn.arange(states.shape[1]), pn.take_along_axis(scores, states[None])
    start = pn.broadcast_to(pn.astype(places > 0, scores.dtype) * _IMPOSSIBLE, states.shape)
    alpha, _ = pn.scan(step, start, (pn.arange(len(scores)), emitted))
    is_final = (places == 2 * counts[:, None]) | (places == 2 * counts[:, None] - 1)
    total = pn.logsumexp(pn.where(is_final, alpha, _IMPOSSIBLE), axis=1)
    return pn.where(total < _IMPOSSIBLE / 2, math.inf, -total)


@pn.fuse
def _gradient(
    grad: Tensor,
    scores: Tensor,
    labels: Tensor,
    frames: Tensor,
    counts: Tensor,
    losses: Tensor,
    *,
    blank: int,
    zeroes: bool,
) -> Tensor:
    """As in PyTorch, it has the probabilities added to it, which the `log_softmax` before it cancels."""
    (found,) = pulled_back(lambda scores: _losses(scores, labels, frames, counts, blank=blank), grad, scores)
    found = pn.where(pn.isinf(losses)[:, None], 0 if zeroes else math.nan, found + pn.exp(scores) * grad[:, None])
    return pn.where((pn.arange(len(scores))[:, None] < frames)[..., None], found, 0)


def _operands(scores: torch.Tensor, targets: torch.Tensor, frames: Any, counts: Any) -> list[Tensor]:
    """`targets` has a row for each example, or all of them end to end."""
    frames, counts = (torch.as_tensor(each, device="cpu").long() for each in (frames, counts))
    if scores.ndim != 3 or not frames.shape == counts.shape == scores.shape[1:2] or frames.max() > len(scores):
        raise RuntimeError(f"ctc_loss: the lengths {frames.tolist()} do not fit scores of shape {tuple(scores.shape)}")
    places = torch.arange(max(int(counts.max()), 1), device="cpu")
    starts = (
        counts.cumsum(0) - counts if targets.ndim == 1 else torch.arange(len(counts), device="cpu") * targets.shape[1]
    )
    if min(frames.min(), counts.min()) < 0 or (targets.ndim == 2 and counts.max() > targets.shape[1]):
        raise RuntimeError(
            f"ctc_loss: the lengths {counts.tolist()} do not fit targets of shape {tuple(targets.shape)}"
        )
    padded = torch.nn.functional.pad(targets.to(DEVICE, torch.int64).flatten(), (0, 1))
    labels = padded[torch.where(places < counts[:, None], starts[:, None] + places, -1)]
    return [read(each.to(DEVICE)) for each in (scores, labels, frames, counts)]


@direct("_ctc_loss")
def _ctc_loss(scores: Any, targets: Any, frames: Any, counts: Any, blank: int = 0, zeroes: bool = False) -> Any:
    """The second result would be the forward variables, which the gradient here computes again."""
    with on_engine():
        return wrap(_losses(*_operands(scores, targets, frames, counts), blank=blank)), scores.new_empty(0)


@direct("_ctc_loss_backward")
def _ctc_loss_backward(
    grad: Any,
    scores: Any,
    targets: Any,
    frames: Any,
    counts: Any,
    losses: Any,
    _: Any,
    blank: int,
    zeroes: bool = False,
) -> Any:
    with on_engine():
        operands = _operands(scores, targets, frames, counts)
        return wrap(_gradient(read(grad), *operands, read(losses), blank=blank, zeroes=zeroes))
