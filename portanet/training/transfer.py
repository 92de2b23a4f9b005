"""Makes a classifier for new classes out of a trained ResNet."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import portanet as pn
from portanet import nn
from portanet.data.photo import CentreCrop
from portanet.data.picture import WHITE
from portanet.errors import ArgumentError
from portanet.models import ImageClassifier
from portanet.models.architectures import RESNET
from portanet.models.photos import load_resnet, names_a_pretrained_model
from portanet.training.checkpoints import fingerprint

_REMEDY = "give --from a ResNet, such as timm/resnet18.a1_in1k"


def transferred(source: str, classes: Sequence[str], precision: str) -> tuple[ImageClassifier, str]:
    """A classifier with the weights and the preprocessing of `source`, and a checksum that stands for those."""
    network, known, arguments = _published(source) if names_a_pretrained_model(source) else _fine_tuned(source)
    if not CentreCrop.of(arguments["style"]):
        raise ArgumentError(f"{source} asks for photos as {arguments['style']!r}, which cannot be made; {_REMEDY}")
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    checksum = fingerprint(np.frombuffer(repr(arguments).encode(), np.uint8), *weights.values())
    with pn.use_precision(precision):
        model = nn.utils.skip_init(ImageClassifier, RESNET, classes=classes, channels=3, **arguments)
    if tuple(known) != tuple(classes):
        # A random head would send noise into the trained layers, and a short run would not outgrow it.
        fresh = model.network.state_dict()
        weights |= {name: np.zeros(fresh[name].shape, np.float32) for name in ("fc.weight", "fc.bias")}
    model.network.load_state_dict(weights)
    return model, checksum


def _published(source: str) -> tuple[nn.Module, Sequence[str], dict[str, Any]]:
    """The network, the classes of a head worth keeping, and the arguments of `ImageClassifier` that it decides."""
    network = load_resnet(source, remedy=_REMEDY)
    config = network.config
    arguments = {
        "settings": {"blocks": list(config.blocks), "bottleneck": config.bottleneck, "width": config.width},
        "image_size": config.image_size,
        "style": CentreCrop(config.crop_pct, config.interpolation).style,
        "mean": [WHITE * each for each in config.mean],
        "std": [WHITE * each for each in config.std],
    }
    return network, (), arguments


def _fine_tuned(file: str) -> tuple[nn.Module, Sequence[str], dict[str, Any]]:
    model = ImageClassifier.load(file)
    if model.architecture != RESNET:
        raise ArgumentError(f"{file} holds a small {model.architecture}, which cannot be fine-tuned; {_REMEDY}")
    arguments = {name: getattr(model, name) for name in ("settings", "image_size", "style", "mean", "std")}
    return model.network, model.classes, arguments
