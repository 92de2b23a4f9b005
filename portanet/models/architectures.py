"""The networks that an `ImageClassifier` can be built on. Each maps a batch of images to logits.

Saved files name an architecture, its settings and its weights. So none of those names may change, and a new setting
needs a default that builds what was built before.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

import portanet as pn
from portanet import nn


class MLP(nn.Module):
    """Flattens each image, then applies linear layers with a ReLU between each two."""

    def __init__(self, image_size: Sequence[int], classes: int, *, hidden: Sequence[int]) -> None:
        self.pixels = prod(image_size)
        widths = pairwise([self.pixels, *hidden, classes])
        layers = [layer for inputs, outputs in widths for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
        self.layers = nn.Sequential(*layers[:-1])

    def forward(self, images: pn.Tensor) -> pn.Tensor:
        logits: pn.Tensor = self.layers(images.reshape(images.shape[0], self.pixels))
        return logits


@dataclass(frozen=True)
class Architecture:
    """`build(image_size, classes, **settings)` makes the network.

    The usual `settings` stand here and not in its signature, so that files record them and they are free to change.
    """

    build: Callable[..., nn.Module]
    settings: Mapping[str, Any]


ARCHITECTURES = {"mlp": Architecture(MLP, {"hidden": [512, 256]})}
