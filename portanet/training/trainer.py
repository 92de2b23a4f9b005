"""Trains an image classifier, with the data and all the work on the device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import portanet as pn
from portanet import nn, optim
from portanet.data import LabelledImages
from portanet.nn import functional as F

_STEPS_BETWEEN_READS = 50  # reading the loss waits for the device, which then idles until the next step is queued
_TEST_BATCH = 1000


class DivergedError(pn.PortanetError, ArithmeticError):
    """The loss is no longer a finite number."""


@dataclass
class Curves:
    """Points of (epochs done, value): the mean training loss since the point before, and the test accuracy."""

    losses: list[tuple[float, float]] = field(default_factory=list)
    accuracies: list[tuple[float, float]] = field(default_factory=list)


class Trainer:
    """Adam on cross-entropy, with a rate that falls from `lr` to zero along a cosine in the course of `epochs`.

    A model that computes in `float16` has its loss scaled.
    """

    def __init__(self, model: nn.Module, data: LabelledImages, *, epochs: int, batch_size: int, lr: float) -> None:
        self.model = model
        self.batch_size = batch_size
        self.examples = len(data.train_labels)
        self._steps_an_epoch = math.ceil(self.examples / batch_size)
        self.optimizer = optim.Adam(model.parameters(), lr=lr)
        self.schedule = optim.lr_scheduler.CosineAnnealingLR(self.optimizer, epochs * self._steps_an_epoch)
        self.scaler = optim.GradScaler(enabled=pn.float16 in (model.precision.param, model.precision.compute))
        self.curves = Curves()
        self._images, self._labels = pn.asarray(data.train_images), pn.asarray(data.train_labels)
        self._test_images, self._test_labels = pn.asarray(data.test_images), pn.asarray(data.test_labels)
        self._compiled_step, self._compiled_score = pn.jit(self._step), pn.jit(self._score)

    def train_epoch(self, on_progress: Callable[[int, float], object] | None = None) -> float:
        """Learn from every example once, in a new random order, and return their mean loss.

        Now and then `on_progress` is given the number of examples so far, and their mean loss.
        """
        self.model.train()
        order = pn.randperm(self.examples)
        total, done = 0.0, 0
        for stretch in _spans(self.examples, _STEPS_BETWEEN_READS * self.batch_size):
            loss = self._train_on(order[stretch])
            self.curves.losses.append((self._epochs_done(), loss / (stretch.stop - done)))
            total, done = total + loss, stretch.stop
            if on_progress:
                on_progress(done, total / done)
        return total / done

    def test_accuracy(self) -> float:
        """The share of the test set that the model gets right."""
        self.model.eval()
        count = len(self._test_labels)
        with pn.no_grad():
            batches = _spans(count, _TEST_BATCH)
            scores = [self._compiled_score(self._test_images[batch], self._test_labels[batch]) for batch in batches]
        self._require_finite(sum(float(loss) for loss, _ in scores))  # no training loss has seen the last update
        accuracy = sum(int(correct) for _, correct in scores) / count
        self.curves.accuracies.append((self._epochs_done(), accuracy))
        return accuracy

    def _epochs_done(self) -> float:
        return self.schedule.last_epoch / self._steps_an_epoch

    def _train_on(self, indices: pn.Tensor) -> float:
        """Take a step for each batch of these examples, and return the sum of their losses."""
        total = pn.asarray(0.0)
        for batch in _spans(len(indices), self.batch_size):
            total = self._compiled_step(indices[batch], total)
            self.schedule.step()
        return self._require_finite(float(total))

    def _step(self, indices: pn.Tensor, total: pn.Tensor) -> pn.Tensor:
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(self._images[indices]), self._labels[indices])
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return total + len(indices) * loss.detach().astype(total.dtype)

    def _score(self, images: pn.Tensor, labels: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        logits = self.model(images)
        return F.cross_entropy(logits, labels), (logits.argmax(axis=-1) == labels).sum()

    def _require_finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise DivergedError(
                f"training stopped because the loss is {loss} by step {self.schedule.last_epoch}; "
                f"try a learning rate below {self.schedule.base_lrs[0]:g}"
            )
        return loss


def _spans(count: int, length: int) -> list[slice]:
    """Slices that cover `count` items, `length` at a time. The last may be shorter."""
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]
