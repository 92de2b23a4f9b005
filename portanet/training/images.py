"""Trains an image classifier."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import portanet as pn
from portanet import optim
from portanet.data import LabelledImages
from portanet.errors import ArgumentError
from portanet.models import ImageClassifier
from portanet.models.architectures import CNN
from portanet.training.trainer import Trainer, spans

_TEST_BATCH = 1000


class ImageTrainer(Trainer):
    """Adam, with a rate that falls from `lr` to zero along a cosine in the course of `epochs`."""

    model: ImageClassifier
    counts_epochs = True

    def __init__(
        self, model: ImageClassifier, data: LabelledImages, *, epochs: int, batch_size: int, lr: float
    ) -> None:
        examples = len(data.train_labels)
        steps_an_epoch = math.ceil(examples / batch_size)
        steps = epochs * steps_an_epoch
        schedule = optim.lr_scheduler.CosineAnnealingLR(optim.Adam(model.parameters(), lr=lr), steps)
        super().__init__(
            model, schedule, examples=examples, batch_size=batch_size, steps=steps, round_length=steps_an_epoch
        )
        least_share = (examples % batch_size or batch_size) // self.job.size
        is_cnn = any(isinstance(each, CNN) for each in model.modules())
        if is_cnn and max(data.train_images.shape[1:3]) <= 2 and least_share < 2:
            raise ArgumentError(
                "the cnn pools images this small to one pixel, so its batch norm needs two of them in every batch on "
                f"each rank, and {examples:,} in batches of {batch_size:,} leave fewer; use another --batch-size, or "
                "--model mlp"
            )
        self._images, self._labels = pn.asarray(data.train_images), pn.asarray(data.train_labels)
        self._test_images, self._test_labels = pn.asarray(data.test_images), pn.asarray(data.test_labels)

    def _examples(self, indices: pn.Tensor) -> tuple[pn.Tensor, pn.Tensor]:
        return self._images[indices], self._labels[indices]

    def _held_out(self) -> Iterator[tuple[pn.Tensor, pn.Tensor]]:
        for batch in spans(len(self._test_labels), _TEST_BATCH):
            yield self._test_images[batch], self._test_labels[batch]

    def model_file(self) -> dict[str, Any]:
        return self.model._as_saved()

    def load_weights(self, model_file: Mapping[str, Any]) -> None:
        self.model.network.load_state_dict(model_file["weights"])
