"""`portanet train`."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import click

import portanet as pn
from portanet.cli.destination import require_writable, unused_path
from portanet.cli.engine import engine_option, running_on, title
from portanet.cli.options import COUNT, positive
from portanet.cli.plot import require_plottable, save_plot
from portanet.cli.progress import progress_bar
from portanet.core.precision import PRESETS
from portanet.data import LabelledImages, load_mnist
from portanet.models.architectures import ARCHITECTURES
from portanet.training.fitting import classifier_for
from portanet.training.trainer import Trainer

_PATH = click.Path(readable=False, path_type=Path)  # the readers and writers explain a bad one better than click


@click.group()
def train() -> None:
    """Train a model and save it."""


@train.command(context_settings={"show_default": True})
@click.option("--data", "folder", type=_PATH, help="A folder of IDX files.  [default: MNIST if cached, else a sample]")
@click.option("--download", is_flag=True, help="Fetch the full MNIST into the cache.")
@click.option("--model", "architecture", type=click.Choice(list(ARCHITECTURES)), default="mlp", help="The network.")
@click.option("--epochs", type=COUNT, default=5, metavar="N", help="Passes over the training set.")
@click.option("--batch-size", type=COUNT, default=128, metavar="N", help="Examples in a step.")
@click.option("--lr", type=float, callback=positive, default=1e-3, metavar="X", help="The initial learning rate.")
@click.option("--seed", type=int, default=0, metavar="N", help="Decides the initial weights and the examples' order.")
@click.option("--precision", type=click.Choice(list(PRESETS)), default="f32", help="The float types.")
@engine_option
@click.option("--out", type=_PATH, metavar="FILE", help="Where to save.  [default: mnist.safetensors, or a free name]")
@click.option("--plot", type=_PATH, metavar="FILE", help="Draw the loss and accuracy curves, as PNG, JPEG, SVG or PDF.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and all else to standard error.")
def mnist(
    folder: Path | None,
    download: bool,
    architecture: str,
    epochs: int,
    batch_size: int,
    lr: float,
    seed: int,
    precision: str,
    engine: str | None,
    out: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Train a classifier of handwritten digits."""
    if download and folder is not None:
        raise click.UsageError("Give --data or --download, not both.")
    require_writable(out or unused_path("mnist"), "the model", "--out")
    if plot:
        require_plottable(plot)
        if out and os.path.realpath(out) == os.path.realpath(plot):
            raise click.UsageError("Give --out and --plot different files.")
    say = partial(click.echo, err=as_json)

    with running_on(engine) as device:
        if precision == "f64" and not device.info.float64:
            raise click.ClickException(f"{device}, {title(device.info)}, has no float64; use --precision f32")
        data = _load(folder, download)
        pn.manual_seed(seed)
        with pn.use_precision(precision):
            model = classifier_for(data, architecture)
        say(f"Device: {device}, {title(device.info)}")
        say(f"Data:   {data.source} ({len(data.train_labels):,} to train on, {len(data.test_labels):,} to test)")
        say(f"Model:  {architecture}, {sum(each.size for each in model.parameters()):,} parameters, {precision}")

        started = perf_counter()
        trainer = Trainer(model, data, epochs=epochs, batch_size=batch_size, lr=lr)
        loss, accuracy = _run_epochs(trainer, epochs, say)
        seconds = perf_counter() - started

        out = out or unused_path("mnist")  # chosen only now, as another run may have finished meanwhile
        model.save(out)
    say(f"Saved the model as {click.format_filename(out)}")
    if plot:
        save_plot(trainer.curves, f"{architecture}, {precision}", plot)
        say(f"Saved the plot as {click.format_filename(plot)}")
    if as_json:
        result = {
            "engine": str(device).partition(":")[0],
            "device": device.info.name,
            "train_examples": len(data.train_labels),
            "loss": loss,
            "accuracy": accuracy,
            "seconds": round(seconds, 3),
            "out": str(out),
        }
        click.echo(json.dumps(result))


def _load(folder: Path | None, download: bool) -> LabelledImages:
    if download:
        click.echo("Downloading MNIST (11 MB), unless it is in the cache already", err=True)
    return load_mnist(folder, download=download)


def _run_epochs(trainer: Trainer, epochs: int, say: Callable[[str], None]) -> tuple[float, float]:
    """Report each epoch, and return the last one's training loss and test accuracy."""
    for epoch in range(1, epochs + 1):
        label, started = f"Epoch {epoch:>{len(str(epochs))}}/{epochs}", perf_counter()
        with progress_bar(label, trainer.examples) as show:
            loss = trainer.train_epoch(show)
            accuracy = trainer.test_accuracy()
        say(f"{label}  loss {loss:.4f}  test accuracy {accuracy:.2%}  {perf_counter() - started:.1f} s")
    return loss, accuracy
