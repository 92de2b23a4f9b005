"""`portanet tune`."""

import click

from portanet import settings
from portanet.bench.tuning import search
from portanet.cli.engine import engine_option, running_on, title
from portanet.cli.options import positive
from portanet.engines.tuning import Tiles, Tunable


@click.command(context_settings={"show_default": True})
@engine_option
@click.option("--seconds", type=float, callback=positive, default=60.0, metavar="X", help="The time for the search.")
@click.option("--reset", is_flag=True, help="Go back to the default tiles.")
def tune(engine: str | None, seconds: float, reset: bool) -> None:
    """Find the fastest tiles for a device, and store them."""
    with running_on(engine) as device:
        tunable = device.engine
        if not isinstance(tunable, Tunable):
            raise click.UsageError(f"{device} has nothing to tune; choose an OpenCL device with --engine.")
        default = tunable.tile_choices()[0]
        click.echo(f"Device: {device}, {title(device.info)}", err=True)
        if reset:
            _store(tunable, default)
            click.echo(f"Stored {default}, the default.")
            return
        for trial in search(tunable, seconds):
            outcome = f"refused, because {trial.problem}" if trial.speed is None else f"{trial.speed:.2f}×"
            click.echo(f"{trial.tiles}: {outcome}", err=True)
            if trial.is_best:
                best = trial
                if best.tiles != default:  # Ctrl-C loses neither a winner nor, before there is one, an earlier search's
                    _store(tunable, best.tiles)
        _store(tunable, best.tiles)
        standing = "the default" if best.tiles == default else f"at {best.speed:.2f}× the speed of the default"
        click.echo(f"Stored {best.tiles}, {standing}.")


def _store(engine: Tunable, tiles: Tiles) -> None:
    if not engine.remember(tiles):
        raise click.UsageError(
            f"{settings.cache_dir()} cannot be written; set PORTANET_CACHE_DIR to a folder that can."
        )
