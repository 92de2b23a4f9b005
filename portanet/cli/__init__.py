"""The `portanet` command: one file a subcommand. What is slow to import waits until it is used."""

import sys
from collections.abc import Sequence
from functools import partial

import click

import portanet as pn
from portanet.cli.bench import bench
from portanet.cli.chat import chat
from portanet.cli.check import check
from portanet.cli.conform import conform
from portanet.cli.devices import devices
from portanet.cli.export import export
from portanet.cli.generate import generate
from portanet.cli.mistakes import INTERRUPTED, MISTAKE, report
from portanet.cli.output import escaping_warnings, say
from portanet.cli.predict import predict
from portanet.cli.train import train
from portanet.cli.train_images import images
from portanet.cli.train_text import text
from portanet.cli.tune import tune
from portanet.distributed.job import leave
from portanet.distributed.link import RankLeftError

__all__ = ["main"]

train.add_command(images)
train.add_command(text)


@click.group(
    commands=[bench, chat, check, conform, devices, export, generate, predict, train, tune],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(pn.__version__, message="%(prog)s %(version)s")
def _portanet() -> None:
    """Deep learning on OpenCL and pluggable engines."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default the one in `sys.argv`, and return its exit status."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # Windows gives a pipe a legacy code page
    # On Windows click would expand wildcards and variables in every argument, a prompt included.
    run = partial(_portanet.main, prog_name="portanet", standalone_mode=False, windows_expand_args=False)
    try:
        with escaping_warnings():
            status: int | None = run(arguments)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return MISTAKE
    except RankLeftError:  # the rank that left has printed the reason
        return MISTAKE
    except (click.ClickException, pn.PortanetError) as error:
        if (rank := leave()) is not None:
            report(error, f"on rank {rank}, " if rank else "")
        return MISTAKE
    except click.Abort:
        if leave() is not None:
            say("portanet: interrupted", err=True)
        return INTERRUPTED
    return status or 0
