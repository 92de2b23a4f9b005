"""The `--engine` option, which the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import click

import portanet as pn

engine_option = click.option(
    "--engine",
    metavar="NAME",
    help="cpu, opencl, opencl:1, opencl:radeon or a plugin.  [default: PORTANET_ENGINE, else the best that works]",
)


def default_device() -> pn.Device:
    return pn.asarray(0).device


@contextmanager
def running_on(engine: str | None) -> Iterator[pn.Device]:
    """Use the engine, or with None the default one, and yield its device. Raises at once if it cannot run."""
    with nullcontext() if engine is None else pn.use_engine(engine):
        yield default_device()


def title(info: pn.engines.DeviceInfo) -> str:
    return f"{info.name} ({info.platform})" if info.platform else info.name
