"""A network, together with all that it takes to apply it to a picture."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import portanet as pn
from portanet import nn
from portanet.errors import ArgumentError, FileFormatError, ShapeError
from portanet.models import classifier_file
from portanet.models.architectures import ALL_ARCHITECTURES


class ImageClassifier(nn.Module):
    """Maps raw pixels, `(n, *image_shape)` from 0 to 255, to logits, `(n, len(classes))`.

    Args:
        architecture: The network's name: `"mlp"`, `"cnn"`, `"vit"` or, for colour, `"timm_resnet"`.
        image_size: `(height, width)`.
        classes: The name of each class, in the order of the logits.
        channels: 1 for grey images, `(height, width)`, or 3 for colour ones, `(height, width, 3)`.
        style: How `portanet.data.read_picture` should prepare a picture for this model.
        mean, std: The network sees `(pixel − mean) / std`. Each is one number, or one for each channel.
        settings: Replaces some of the architecture's usual settings, as in `{"hidden": [64]}`.
    """

    def __init__(
        self,
        architecture: str,
        *,
        image_size: tuple[int, int],
        classes: Sequence[str],
        channels: int = 1,
        style: str = "plain",
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 255.0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if architecture not in ALL_ARCHITECTURES:
            raise ArgumentError(
                f"ImageClassifier: there is no architecture {architecture!r}; "
                f"choose from {', '.join(ALL_ARCHITECTURES)}"
            )
        height, width = image_size
        self.architecture = architecture
        self.settings = {**ALL_ARCHITECTURES[architecture].settings, **(settings or {})}
        self.image_size = (height, width)
        self.channels, self.style = channels, style
        self.image_shape = self.image_size if channels == 1 else (height, width, channels)
        self.classes = tuple(classes)
        self.mean, self.std = _levels("mean", mean, channels), _levels("std", std, channels)
        build = ALL_ARCHITECTURES[architecture].build
        self.network = build((channels, height, width), len(self.classes), **self.settings)

    def forward(self, pixels: pn.Tensor) -> pn.Tensor:
        if pixels.shape[1:] != self.image_shape:
            sides = ", ".join(map(str, self.image_shape))
            raise ShapeError(f"ImageClassifier: got shape {pixels.shape}; pass a batch of shape (n, {sides})")
        dtype = self.precision.param.arithmetic
        mean, std = (
            pn.asarray(each, dtype=dtype, device=pixels.device) if isinstance(each, tuple) else each
            for each in (self.mean, self.std)
        )
        images = (pixels.astype(dtype) - mean) / std
        logits: pn.Tensor = self.network(images[:, None] if self.channels == 1 else images.permute(0, 3, 1, 2))
        return logits

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file from which `load` rebuilds the whole classifier."""
        pn.save(self._as_saved(), path)

    def _as_saved(self) -> dict[str, Any]:
        arguments = {
            "architecture": self.architecture,
            "settings": self.settings,
            "image_size": self.image_size,
            "classes": self.classes,
            "channels": self.channels,
            "style": self.style,
            "mean": self.mean,
            "std": self.std,
        }
        return classifier_file.to_dict(classifier_file.Contents(arguments, self.precision, self.network.state_dict()))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The classifier in a file from `save` or `portanet train`, on the default device and in eval mode."""
        contents = classifier_file.read(path)
        try:
            with pn.use_precision(contents.precision):
                classifier = cls(**contents.arguments)
            classifier.network.load_state_dict(contents.weights)
        except (TypeError, ValueError) as error:
            raise FileFormatError(
                f"the settings and weights in {path} do not make a model; train it again, or upgrade portanet"
            ) from error
        return classifier.eval()


def _levels(name: str, given: float | Sequence[float], channels: int) -> float | tuple[float, ...]:
    if not isinstance(given, Sequence):
        return float(given)
    if len(given) != channels:
        raise ArgumentError(f"ImageClassifier: {name} has {len(given)} numbers; give one, or one a channel")
    return tuple(map(float, given))
