"""Kinds of option that the commands share."""

import math
from pathlib import Path

import click

COUNT = click.IntRange(min=1)
PATH = click.Path(readable=False, path_type=Path)  # the readers and writers explain a bad one better than click


def positive(_context: click.Context, _option: click.Parameter, number: float | None) -> float | None:
    if number is not None and not 0 < number < math.inf:  # click's own ranges let NaN through
        raise click.BadParameter(f"{number} is not a positive number.")
    return number
