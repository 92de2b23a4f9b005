"""`portanet train images`: `train mnist` with the data as an argument, or with --from the fine-tuning of a ResNet."""

from pathlib import Path
from typing import Any

import click

from portanet.cli.options import PATH, count_option, positive_option
from portanet.cli.output import say
from portanet.cli.run import Run, run_options
from portanet.cli.train import BATCH_SIZE, LR, epochs_option, mnist, model_option
from portanet.data.photo_folder import list_photos
from portanet.training.checkpoints import fingerprint
from portanet.training.photos import PhotoTrainer
from portanet.training.transfer import transferred


@click.command(context_settings=mnist.context_settings)
@click.argument("path", type=PATH)
@click.option(
    "--from",
    "source",
    metavar="MODEL",
    help="Fine-tune this ResNet: one on the Hugging Face hub or in a folder, or a file from an earlier --from.",
)
@model_option
@epochs_option
@count_option("--batch-size", help=f"Examples in a step.  [default: {BATCH_SIZE}; 16 with --from]")
@positive_option("--lr", help=f"The initial learning rate.  [default: {LR}; 0.0001 with --from]")
@run_options
def images(
    path: Path, source: str | None, architecture: str, batch_size: int | None, lr: float | None, **options: Any
) -> None:
    """Train a classifier of your own labelled images.

    PATH is a folder with a folder of pictures for each class, a CSV or .npz file, or a folder of CSV or IDX files.

    The model is a small new one, unless --from names a ResNet to fine-tune. That takes only folders of pictures, which
    it reads as it goes, at the model's own size and with random crops and flips.
    """
    if source is None:
        assert mnist.callback
        mnist.callback(path, False, architecture, batch_size=batch_size or BATCH_SIZE, lr=lr or LR, **options)
    elif click.get_current_context().get_parameter_source("architecture") is not click.core.ParameterSource.DEFAULT:
        raise click.UsageError("--model is for a new model; give it or --from, not both.")
    else:
        _fine_tune(path, source, batch_size=batch_size or 16, lr=lr or 1e-4, **options)


def _fine_tune(path: Path, source: str, *, epochs: int, batch_size: int, lr: float, **options: Any) -> None:
    run = Run(**options)
    if run.precision == "ternary":
        raise click.UsageError("--precision ternary is for a new model; with --from, use a precision of floats.")
    with run.started(path, source):
        data = list_photos(path)
        model, checksum = transferred(source, data.classes, run.precision)
        trainer = PhotoTrainer(model, data, epochs=epochs, batch_size=batch_size, lr=lr, seed=run.seed, warn=_warn)
        content = fingerprint(data.checksums, data.train.labels, data.test.labels)
        settings = {"the data": content, "the model in --from": checksum, "--epochs": epochs}
        settings |= {"--batch-size": batch_size, "--lr": lr}
        sizes = f"{len(data.train.labels):,} to train on, {len(data.test.labels):,} to test"
        name = f"{source} at {model.image_size[0]}×{model.image_size[1]}"
        run.print_result(run.train(trainer, settings, data=f"{data.source} ({sizes})", model=name))


def _warn(problem: str) -> None:
    say(f"portanet: warning: {problem}", err=True)
