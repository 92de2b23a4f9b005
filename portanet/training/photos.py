"""Fine-tunes a ResNet on photos that stay on the disk."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import portanet as pn
from portanet import optim
from portanet.data.photo import CentreCrop
from portanet.data.photo_folder import PhotoFolder
from portanet.models import ImageClassifier
from portanet.training.photo_batches import PhotoBatches
from portanet.training.trainer import Trainer

_HEAD_RATE = 30  # times that of the other layers, which have far less to learn


class PhotoTrainer(Trainer):
    """Adam, with rates that fall to zero along a cosine. The trained layers start at `lr`, and the head higher.

    The device holds one batch. `warn` is told of each photo that proves unreadable.
    """

    model: ImageClassifier
    counts_epochs = True

    def __init__(
        self,
        model: ImageClassifier,
        data: PhotoFolder,
        *,
        epochs: int,
        batch_size: int,
        lr: float,
        seed: int,
        warn: Callable[[str], None],
    ) -> None:
        examples = len(data.train.labels)
        steps_an_epoch = math.ceil(examples / batch_size)
        steps = epochs * steps_an_epoch
        super().__init__(
            model,
            optim.lr_scheduler.CosineAnnealingLR(_optimizer(model, lr), steps),
            examples=examples,
            batch_size=batch_size,
            steps=steps,
            round_length=steps_an_epoch,
            seed=seed,
        )
        crop = CentreCrop.of(model.style)
        assert crop
        self._photos, self._batch_size = PhotoBatches(data, model.image_size, crop, seed=seed, warn=warn), batch_size
        share = math.ceil(min(batch_size, examples) / self.job.size)
        self._pixels = pn.zeros((share, *model.image_shape), dtype=pn.uint8)
        self._labels = pn.zeros(share, dtype=pn.int64)

    def _epoch(self) -> Iterator[pn.Tensor]:
        ahead = copy.copy(self.loader)  # the loader's own place is saved, and must not move before a batch is taken
        rows = [each.numpy() for each in ahead.indices()]
        for (pixels, labels), _ in zip(self._photos.training(ahead.epoch, rows), self.loader.indices(), strict=True):
            self._pixels[: len(labels)], self._labels[: len(labels)] = pn.asarray(pixels), pn.asarray(labels)
            yield pn.arange(len(labels))

    def _examples(self, indices: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        return self._pixels[indices], self._labels[indices]

    def _held_out(self) -> Iterator[tuple[pn.Tensor, pn.Tensor]]:
        for pixels, labels in self._photos.test(self._batch_size):
            pn.synchronize()  # or a slow device's queue would come to hold every batch
            yield pn.asarray(pixels), pn.asarray(labels)

    def _enter_training_mode(self) -> None:
        """The batch norms keep their statistics, so that small batches, short runs and any number of ranks work."""
        self.model.eval()

    def model_file(self) -> dict[str, Any]:
        return self.model._as_saved()

    def load_weights(self, model_file: Mapping[str, Any]) -> None:
        self.model.network.load_state_dict(model_file["weights"])


def _optimizer(model: ImageClassifier, lr: float) -> optim.Adam:
    named = dict(model.network.named_parameters())
    head = [named.pop("fc.weight"), named.pop("fc.bias")]
    groups: list[dict[str, Any]] = [{"params": list(named.values())}, {"params": head, "lr": _HEAD_RATE * lr}]
    return optim.Adam(groups, lr=lr)
