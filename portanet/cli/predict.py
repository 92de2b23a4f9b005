"""`portanet predict`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

import portanet as pn
from portanet.cli.engine import engine_option, running_on
from portanet.cli.mistakes import MISTAKE, report
from portanet.cli.options import expand_wildcards
from portanet.cli.output import say_columns
from portanet.data import read_photo, read_picture
from portanet.errors import ArgumentError
from portanet.models import ImageClassifier
from portanet.models.photos import load_resnet, names_a_pretrained_model
from portanet.nn import functional as F


class _Labeller(NamedTuple):
    read: Callable[[str], NDArray[np.uint8]]
    logits_of: Callable[[pn.Tensor], pn.Tensor]
    classes: Sequence[str]


@click.command()
@click.argument("model")
@click.argument(
    "images", metavar="IMAGE...", type=click.Path(readable=False), nargs=-1, required=True, callback=expand_wildcards
)
@engine_option
def predict(model: str, images: tuple[str, ...], engine: str | None) -> int:
    """Label pictures with a trained model.

    MODEL is a file from `train mnist` or `train images`, or a ResNet on the Hugging Face hub or in a folder. Each IMAGE
    gets a line with its path, label and confidence, separated by tabs.
    """
    status = 0
    with running_on(engine), pn.no_grad():
        read, logits_of, classes = _pretrained(model) if names_a_pretrained_model(model) else _trained(model)
        probabilities_of = pn.jit(lambda pixels: F.softmax(pn.stable(logits_of(pixels)), -1))
        for image in images:
            try:
                pixels = read(image)
            except pn.PortanetError as error:  # one bad picture should not cost the others their labels
                report(error)
                status = MISTAKE
                continue
            (probabilities,) = probabilities_of(pn.asarray(pixels[None])).numpy()
            best = probabilities.argmax()
            say_columns(image, str(classes[best]), f"{probabilities[best]:.4f}")
    return status


def _trained(file: str) -> _Labeller:
    model = ImageClassifier.load(file)
    return _Labeller(lambda image: read_picture(image, model.image_shape, model.style), model, model.classes)


def _pretrained(name: str) -> _Labeller:
    model = load_resnet(name, remedy="try `portanet generate`")
    config = model.config
    if not config.num_classes:
        raise ArgumentError(f"{name} gives features and has no classes; use a ResNet with a classifier")
    return _Labeller(
        lambda image: read_photo(image, config.image_size, config.crop_pct, config.interpolation),
        lambda pixels: model(model.normalize(pixels)),
        config.class_names,
    )
