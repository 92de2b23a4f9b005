"""`portanet train images`: the trainer and the options of `train mnist`, with the data as an argument."""

from pathlib import Path
from typing import Any

import click

from portanet.cli.train import mnist


@click.command(
    params=[option for option in mnist.params if option.name not in ("folder", "download")],
    context_settings=mnist.context_settings,
)
@click.argument("path", type=click.Path(readable=False, path_type=Path))
def images(path: Path, **options: Any) -> None:
    """Train a classifier of your own labelled images.

    PATH is a folder with a folder of pictures for each class, a CSV or .npz file, or a folder of CSV or IDX files.
    """
    assert mnist.callback
    mnist.callback(folder=path, download=False, **options)
