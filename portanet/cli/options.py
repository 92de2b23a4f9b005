"""Kinds of option that the commands share."""

import glob
import json
import math
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from portanet.nn.quantization import ENCODABLE

PATH = click.Path(readable=False, path_type=Path)  # the readers and writers explain a bad one better than click


def _positive(_context: click.Context, _option: click.Parameter, number: float | None) -> float | None:
    if number is not None and not 0 < number < math.inf:  # click's own ranges let NaN through
        raise click.BadParameter(f"{number} is not a positive number.")
    return number


count_option = partial(click.option, type=click.IntRange(min=1), metavar="N")
positive_option = partial(click.option, type=float, callback=_positive, metavar="X")
quantize_option = click.option(
    "--quantize", type=click.Choice(list(ENCODABLE)), help="Hold the model's matrices in 8 or 4 bits a weight."
)


def assignments(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    """Each text is a name, `=` and a value in JSON."""
    values = {}
    for text in texts:
        name, _, value = text.partition("=")
        try:
            values[name] = json.loads(value)
        except (RecursionError, ValueError):
            raise click.BadParameter(f"{text!r} is not NAME=VALUE with a value in JSON, such as min_p=0.1.") from None
    return values


def expand_wildcards(_context: click.Context, _argument: click.Parameter, paths: tuple[str, ...]) -> tuple[str, ...]:
    """Windows' shells leave `*` and `?` to the program. No name there can hold either, but one may hold brackets."""
    if sys.platform != "win32":
        return paths
    return tuple(found for path in paths for found in sorted(glob.glob(path.replace("[", "[[]"))) or [path])  # noqa: PTH207
