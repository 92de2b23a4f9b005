"""`portanet export`."""

import os
from pathlib import Path

import click

import portanet as pn
from portanet.cli.engine import engine_option, running_on
from portanet.cli.options import PATH
from portanet.cli.output import say
from portanet.models import export as exporting

_DTYPES: dict[str | None, pn.DType] = {"f32": pn.float32, "f16": pn.float16, "bf16": pn.bfloat16}


@click.command()
@click.argument("file", type=PATH)
@click.argument("folder", type=PATH)
@click.option("--merge", is_flag=True, help="Add the adapters into the weights, and write the whole model.")
@click.option("--precision", type=click.Choice(list(_DTYPES)), help="A whole model's type.  [default: f32]")
@engine_option
def export(file: Path, folder: Path, merge: bool, precision: str | None, engine: str | None) -> None:
    """Write a language model from `train text` for other libraries.

    FOLDER, which must be new or empty, gets adapters that PEFT loads, or a whole model that transformers loads.
    """
    with running_on(engine):
        kind, caveat = exporting.export(os.fspath(file), folder, merge=merge, dtype=_DTYPES.get(precision))
    say(f"Saved the {kind} in {folder}")
    if caveat:
        say(f"{caveat} For the same logits elsewhere, export with --merge.", err=True)
