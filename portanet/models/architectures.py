"""The networks that an `ImageClassifier` can be built on.

Each maps images, `(n, channels, height, width)`, to logits, `(n, classes)`, and takes images of any one size.

Saved files name an architecture, its settings and its weights. So none of those names may change, and a new setting
needs a default that builds what was built before.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, prod
from typing import Any

import portanet as pn
from portanet import nn
from portanet.models.resnet import ResNet, ResNetConfig

ImageShape = tuple[int, int, int]  # channels, height, width


class MLP(nn.Module):
    """Flattens each image, then applies linear layers with a ReLU between each two."""

    def __init__(self, image_shape: ImageShape, classes: int, *, hidden: Sequence[int]) -> None:
        self.pixels = prod(image_shape)
        widths = pairwise([self.pixels, *hidden, classes])
        layers = [layer for inputs, outputs in widths for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
        self.layers = nn.Sequential(*layers[:-1])

    def forward(self, images: pn.Tensor) -> pn.Tensor:
        logits: pn.Tensor = self.layers(images.reshape(images.shape[0], self.pixels))
        return logits


class CNN(nn.Module):
    """For each of `channels`, a 3×3 convolution, batch norm, ReLU and a 2×2 max pool; then a linear layer."""

    def __init__(self, image_shape: ImageShape, classes: int, *, channels: Sequence[int]) -> None:
        depth, height, width = image_shape
        layers: list[nn.Module] = []
        for outputs in channels:
            convolution = nn.Conv2d(depth, outputs, 3, padding=1, bias=False)  # the norm would cancel a bias
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)]
            depth, height, width = outputs, ceil(height / 2), ceil(width / 2)
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(depth * height * width, classes))

    def forward(self, images: pn.Tensor) -> pn.Tensor:
        logits: pn.Tensor = self.layers(images)
        return logits


class ViT(nn.Module):
    """A vision transformer: up to `grid` × `grid` patches go through `depth` blocks, and their mean is classified."""

    def __init__(
        self, image_shape: ImageShape, classes: int, *, grid: int, width: int, depth: int, heads: int, hidden: int
    ) -> None:
        channels, *sides = image_shape
        patch = [ceil(side / grid) for side in sides]
        # The images get a margin, below and on the right, that completes the last patches.
        self.margins = [(0, 0), (0, 0), *[(0, -side % step) for side, step in zip(sides, patch, strict=True)]]
        patches = prod(ceil(side / step) for side, step in zip(sides, patch, strict=True))
        self.embedding = nn.Conv2d(channels, width, patch, stride=patch)
        self.positions = nn.Parameter(pn.randn((patches, width)))  # small ones would be slow to take effect
        options: dict[str, Any] = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *[nn.TransformerEncoderLayer(width, heads, hidden, **options) for _ in range(depth)]
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, images: pn.Tensor) -> pn.Tensor:
        tokens = self.embedding(pn.pad(images, self.margins)).flatten(2).swapaxes(1, 2) + self.positions
        logits: pn.Tensor = self.head(self.norm(self.blocks(tokens)).mean(axis=1))
        return logits


def _resnet(image_shape: ImageShape, classes: int, *, blocks: Sequence[int], bottleneck: bool, width: int) -> ResNet:
    first, second, third, fourth = blocks
    stages = (first, second, third, fourth)
    return ResNet(ResNetConfig(blocks=stages, bottleneck=bottleneck, width=width, num_classes=classes))


@dataclass(frozen=True)
class Architecture:
    """`build(image_shape, classes, **settings)` makes the network.

    The usual `settings` stand here and not in its signature, so that files record them and they are free to change.
    """

    build: Callable[..., nn.Module]
    settings: Mapping[str, Any]


ARCHITECTURES = {
    "mlp": Architecture(MLP, {"hidden": [512, 256]}),
    "cnn": Architecture(CNN, {"channels": [32, 64]}),
    "vit": Architecture(ViT, {"grid": 4, "width": 64, "depth": 2, "heads": 4, "hidden": 128}),
}
"""Those that `portanet train` offers to train from scratch."""

RESNET = "timm_resnet"
ALL_ARCHITECTURES = ARCHITECTURES | {
    RESNET: Architecture(_resnet, {"blocks": [2, 2, 2, 2], "bottleneck": False, "width": 64})
}
