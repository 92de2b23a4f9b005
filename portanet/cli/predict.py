"""`portanet predict`."""

import click

import portanet as pn
from portanet.cli.engine import engine_option, running_on
from portanet.cli.mistakes import MISTAKE, report
from portanet.data import read_picture
from portanet.models import ImageClassifier
from portanet.nn import functional as F


@click.command()
@click.argument("file", type=click.Path(readable=False))
@click.argument("images", metavar="IMAGE...", type=click.Path(readable=False), nargs=-1, required=True)
@engine_option
def predict(file: str, images: tuple[str, ...], engine: str | None) -> int:
    """Label pictures with a trained model.

    FILE is what `portanet train` saved. Each IMAGE gets a line with its path, label and confidence, separated by tabs.
    """
    status = 0
    with running_on(engine), pn.no_grad():
        model = ImageClassifier.load(file)
        probabilities_of = pn.jit(lambda pixels: F.softmax(pn.stable(model(pixels)), -1))
        for image in images:
            try:
                pixels = read_picture(image, model.image_shape, model.style)
            except pn.PortanetError as error:  # one bad picture should not cost the others their labels
                report(error)
                status = MISTAKE
                continue
            (probabilities,) = probabilities_of(pn.asarray(pixels[None])).numpy()
            best = probabilities.argmax()
            click.echo(f"{click.format_filename(image)}\t{model.classes[best]}\t{probabilities[best]:.4f}")
    return status
