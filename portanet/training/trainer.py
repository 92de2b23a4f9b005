"""The one training loop. A subclass supplies the examples, the held-out data, and the layout of the model's file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, count
from typing import Any, ClassVar, NamedTuple

import numpy as np

import portanet as pn
from portanet import nn, optim
from portanet.data import Loader

IGNORED = -100
"""A target that is neither learnt nor scored, as in `cross_entropy`."""

_STEPS_BETWEEN_READS = 50  # reading the loss waits for the device, which then idles until the next step is queued


class DivergedError(pn.PortanetError, ArithmeticError):
    """The loss is no longer a finite number."""


class LossReading(NamedTuple):
    """The mean training loss of the `examples` since the last reading, read from the device after `step` steps."""

    step: int
    loss: float
    examples: int


class Score(NamedTuple):
    """The mean loss on the held-out data after `step` steps, and the share of it that the model got right."""

    step: int
    loss: float
    accuracy: float


class Trainer(ABC):
    """Takes `steps` steps, in rounds of `round_length` that each end with a score. All the work is on the device.

    Args:
        examples: How many there are. `_examples` is given a batch of their numbers.
        seed, drop_last: As for `Loader`.
        accumulate: Split each batch into this many micro-batches, and add up their gradients.
        clip: The largest norm that the gradients may have.

    A model that computes in `float16` has its loss scaled. Under mpiexec, the ranks share every batch.
    """

    counts_epochs: ClassVar[bool]
    """Whether a round is an epoch."""

    def __init__(
        self,
        model: nn.Module,
        schedule: optim.lr_scheduler.LRScheduler,
        *,
        examples: int,
        batch_size: int,
        steps: int,
        round_length: int,
        seed: int | None = None,
        drop_last: bool = False,
        accumulate: int = 1,
        clip: float | None = None,
    ) -> None:
        self.model, self.optimizer, self.schedule = model, schedule.optimizer, schedule
        self.scaler = optim.GradScaler(enabled=pn.float16 in (model.precision.param, model.precision.compute))
        self.job = job = pn.distributed.init()
        job.broadcast(model)
        self.loader = Loader(
            np.arange(examples),
            batch_size=batch_size,
            shuffle=True,
            drop_last=drop_last,
            seed=seed,
            rank=job.rank,
            ranks=job.size,
        )
        self.steps, self.round_length, self._accumulate, self._clip = steps, round_length, accumulate, clip
        self.step = 0
        self.readings: list[LossReading] = []
        self.scores: list[Score] = []
        self._unread_loss, self._unread_examples = pn.asarray(0.0), 0
        self._batches = chain.from_iterable(self._epoch() for _ in count())
        # A resumed run meets its shapes in another order, and must round as the unbroken one does.
        self._compiled_learn = pn.jit(self._learn, specialize=True)
        self._compiled_evaluate = pn.jit(self._evaluate, specialize=True)

    @abstractmethod
    def _examples(self, indices: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        """The inputs and the target classes of these training examples."""

    @abstractmethod
    def _held_out(self) -> Iterator[tuple[pn.Tensor, pn.Tensor]]:
        """Batches of inputs and target classes to score the model on."""

    @abstractmethod
    def model_file(self) -> dict[str, Any]:
        """What `pn.save` should write so that the model can be used."""

    @abstractmethod
    def load_weights(self, model_file: Mapping[str, Any]) -> None:
        """Take the weights from a `model_file`."""

    def _epoch(self) -> Iterator[pn.Tensor]:
        """What `_examples` is given for each batch. A trainer that streams puts the batch on the device first."""
        return self.loader.indices()

    def _loss(self, inputs: pn.Tensor, targets: pn.Tensor) -> pn.Tensor:
        """The mean over some examples, so that a batch's parts add up to it."""
        return nn.functional.cross_entropy(self.model(inputs), targets)

    def _totals(self, inputs: pn.Tensor, targets: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        """The sum of the targets' losses, and how many of them the model got right."""
        logits = self.model(inputs)
        return nn.functional.cross_entropy(logits, targets, reduction="sum"), (logits.argmax(axis=-1) == targets).sum()

    def _enter_training_mode(self) -> None:
        self.model.train()

    def train_round(self, between_steps: Callable[[], object] = lambda: None) -> Score:
        """Train to the end of this round, and score the model. `between_steps` may save the state, or raise."""
        self._enter_training_mode()
        end = self.round_end()
        while True:
            self._take_step()
            if self.step == end:
                self._read_loss()
                return self.score()
            if self.step % self.round_length % _STEPS_BETWEEN_READS == 0:
                self._read_loss()
            between_steps()

    def round_end(self) -> int:
        """The step at which the round that comes next, or is under way, ends."""
        return min((self.step // self.round_length + 1) * self.round_length, self.steps)

    def round_loss(self) -> float | None:
        """The mean training loss of the latest round, as far as it has been read."""
        start = (self.step - 1) // self.round_length * self.round_length
        read = [each for each in self.readings[-self.round_length :] if each.step > start]
        return sum(each.loss * each.examples for each in read) / sum(each.examples for each in read) if read else None

    def score(self) -> Score:
        """Test the model on the held-out data, and add the result to `scores`."""
        self.scores.append(self._score_on(self._held_out()))
        return self.scores[-1]

    def require_sound(self) -> None:
        """Raise `DivergedError` unless the model still works. No training loss shows what the last update did."""
        self._require_finite(float(self._unread_loss))
        self._score_on(iter([next(self._held_out())]))

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs besides the weights. For a finished run, that is only its history."""
        history = {
            "step": self.step,
            "stretches": np.array(self.readings, np.float64),  # the key that saved checkpoints have
            "scores": np.array(self.scores, np.float64),
        }
        if self.step == self.steps:
            return history
        optimizer = self.optimizer.state_dict()
        for state in optimizer["state"].values():  # as arrays, they stay on the host when the model is only used
            state.update({name: tensor.numpy() for name, tensor in state.items()})
        return history | {
            "unread": (float(self._unread_loss), self._unread_examples),
            "optimizer": optimizer,
            "schedule": self.schedule.state_dict(),
            "scaler": self.scaler.state_dict(),
            "loader": self.loader.state_dict(),
            "random": pn.get_rng_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. This is for a trainer that has not taken a step."""
        self.step = state["step"]
        self.readings = [LossReading(int(step), loss, int(size)) for step, loss, size in state["stretches"].tolist()]
        self.scores = [Score(int(step), loss, accuracy) for step, loss, accuracy in state["scores"].tolist()]
        if self.step == self.steps:
            return
        loss, self._unread_examples = state["unread"]
        self._unread_loss = pn.asarray(loss)
        self.optimizer.load_state_dict(state["optimizer"])
        self.schedule.load_state_dict(state["schedule"])
        self.scaler.load_state_dict(state["scaler"])
        self.loader.load_state_dict(state["loader"])
        pn.set_rng_state(state["random"])

    def _take_step(self) -> None:
        indices = next(self._batches)
        share, whole = len(indices), self.loader.whole_batch_size
        # All ranks take as many parts as the largest share, so that their random streams stay in step.
        largest = math.ceil(whole / self.job.size)
        for part in spans(largest, math.ceil(largest / self._accumulate)):
            size = len(micro_batch := indices[part])
            micro_batch = micro_batch if size else pn.asarray([0])  # weighted by 0; some layers refuse an empty batch
            is_last = part.stop == largest
            self._unread_loss = self._compiled_learn(micro_batch, size, share, self._unread_loss, then_update=is_last)
        self._unread_examples += whole
        self.schedule.step()
        self.step += 1

    def _learn(self, indices: pn.Tensor, size: int, share: int, total: pn.Tensor, *, then_update: bool) -> pn.Tensor:
        """Add the gradients of `size` examples, out of this rank's `share` of a batch, and their losses to `total`."""
        loss = self._loss(*self._examples(indices))
        self.scaler.scale(loss * (size and size / share)).backward()
        if size:  # times the number of ranks, because job.mean below divides by that
            total = total + self.job.size * size * loss.detach().astype(total.dtype)
        if then_update:
            self.job.average_gradients(self.model, examples=share)
            total = self.job.mean(total)
            if self._clip is not None:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), self._clip)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return total

    def _read_loss(self) -> None:
        total = self._require_finite(float(self._unread_loss))
        self.readings.append(LossReading(self.step, total / self._unread_examples, self._unread_examples))
        self._unread_loss, self._unread_examples = pn.asarray(0.0), 0

    def _score_on(self, batches: Iterator[tuple[pn.Tensor, pn.Tensor]]) -> Score:
        self.job.broadcast(self.model.buffers())  # the running statistics that are saved are those of rank 0
        shares = (map(self.job.shard, batch) for batch in batches)
        self.model.eval()
        with pn.no_grad():
            queued = [self._compiled_evaluate(x, targets) for x, targets in shares if targets.size]
        self._enter_training_mode()
        local = [(float(loss), int(correct), int(size)) for loss, correct, size in queued]
        results = list(chain.from_iterable(self.job.gather(local)))
        size = sum(size for _, _, size in results)
        loss = self._require_finite(sum(loss for loss, _, _ in results) / size)
        return Score(self.step, loss, sum(correct for _, correct, _ in results) / size)

    def _evaluate(self, inputs: pn.Tensor, targets: pn.Tensor) -> tuple[pn.Tensor, ...]:
        return *self._totals(inputs, targets), (targets != IGNORED).sum()

    def _require_finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise DivergedError(
                f"training stopped because the loss is {loss} by step {self.step}; "
                f"try a learning rate below {self.schedule.base_lrs[0]:g}"
            )
        return loss


def spans(count: int, length: int) -> list[slice]:
    """Slices that cover `count` items, `length` at a time. The last may be shorter."""
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]
