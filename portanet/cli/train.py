"""`portanet train`, and its classifier of digits."""

from pathlib import Path
from typing import Any

import click

import portanet as pn
from portanet.cli.options import PATH, count_option, positive_option
from portanet.cli.output import say
from portanet.cli.run import Run, run_options
from portanet.data import load_mnist
from portanet.models.architectures import ARCHITECTURES
from portanet.training.checkpoints import fingerprint
from portanet.training.fitting import classifier_for
from portanet.training.images import ImageTrainer

BATCH_SIZE, LR = 128, 1e-3
model_option = click.option(
    "--model", "architecture", type=click.Choice(list(ARCHITECTURES)), default="mlp", help="The network."
)
epochs_option = count_option("--epochs", default=5, help="Passes over the training set.")


@click.group()
def train() -> None:
    """Train a model and save it. Under mpiexec, the ranks share each batch."""
    pn.distributed.init()


@train.command(context_settings={"show_default": True})
@click.option("--data", "folder", type=PATH, help="As `train images` takes.  [default: cached MNIST, else a sample]")
@click.option("--download", is_flag=True, help="Fetch the full MNIST into the cache.")
@model_option
@epochs_option
@count_option("--batch-size", default=BATCH_SIZE, help="Examples in a step.")
@positive_option("--lr", default=LR, help="The initial learning rate.")
@run_options
def mnist(
    folder: Path | None, download: bool, architecture: str, epochs: int, batch_size: int, lr: float, **options: Any
) -> None:
    """Train a classifier of handwritten digits."""
    if download and folder is not None:
        raise click.UsageError("Give --data or --download, not both.")
    run = Run(**options)
    with run.started(folder):
        if download and run.job.rank == 0:
            say("Downloading MNIST (11 MB), unless it is in the cache already", err=True)
        data = load_mnist(folder, download=download)
        with pn.use_precision(run.precision):
            model = classifier_for(data, architecture)
        trainer = ImageTrainer(model, data, epochs=epochs, batch_size=batch_size, lr=lr)
        content = fingerprint(data.train_images, data.train_labels, data.test_images, data.test_labels)
        settings = {"the data": content, "--model": architecture, "--epochs": epochs}
        settings |= {"--batch-size": batch_size, "--lr": lr}
        sizes = f"{len(data.train_labels):,} to train on, {len(data.test_labels):,} to test"
        run.print_result(run.train(trainer, settings, data=f"{data.source} ({sizes})", model=architecture))
