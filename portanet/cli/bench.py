"""`portanet bench`."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from portanet.bench import groups, machine, report
from portanet.bench.frameworks import RIVALS, Place
from portanet.bench.harness import Effort, Harness
from portanet.bench.networks import HEADS
from portanet.bench.rows import Shapes
from portanet.cli import output
from portanet.cli.engine import running_on, title
from portanet.cli.options import count_option, positive_option
from portanet.cli.progress import status_line


def _multiple_of_heads(_context: click.Context, _option: click.Parameter, width: int | None) -> int | None:
    if width and width % HEADS:
        raise click.BadParameter(f"{width} is not a multiple of {HEADS}, the number of heads.")
    return width


_rivals = partial(click.option, multiple=True, metavar="NAME")


@click.command(context_settings={"show_default": True})
@click.argument("names", metavar="[GROUP | ROW]...", nargs=-1)
@click.option("--list", "only_list", is_flag=True, help="Show the rows, and run nothing.")
@click.option("--engine", "engines", multiple=True, metavar="NAME", help="A device; repeatable.  [default: the best]")
@_rivals(
    "--rival", "rivals", type=click.Choice([*RIVALS, "none"]), help=f"Only this one of {', '.join(RIVALS)}; or none."
)
@_rivals("--without", type=click.Choice(list(RIVALS)), help="Leave out a rival. Both are repeatable.")
@positive_option("--seconds", default=Effort.seconds, help="The time for timing each line of a row.")
@count_option("--rounds", default=Effort.rounds, help="The turns that this time is split into.")
@positive_option("--timeout", default=Effort.timeout, help="Seconds after which a silent process is given up.")
@count_option("--batch-size", help="For the networks.")
@count_option("--width", callback=_multiple_of_heads, help="Of the gpt's blocks, or of another network's first layer.")
@count_option("--layers", help="The gpt's blocks.")
@count_option("--tokens", help="The length of the gpt's sequences.")
@count_option("--size", "sizes", multiple=True, help="The side of the matrices; repeatable.")
@count_option("--elements", help="For element-wise ops, reductions and the loader.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON, and all else to standard error.")
def bench(
    names: Sequence[str],
    only_list: bool,
    engines: Sequence[str],
    rivals: Sequence[str],
    without: Sequence[str],
    seconds: float,
    rounds: int,
    timeout: float,
    as_json: bool,
    **asked: Any,
) -> int:
    """Measure a device beside the installed rivals.

    Without names, it runs every group but `loader` and `sweep`, and `gpu` only on GPUs. The exit status is 1 if
    portanet fails or gives a wrong result.
    """
    shapes, effort = Shapes(**asked), Effort(seconds, rounds, timeout)
    rows = groups.select(names, shapes)
    if only_list:
        for group, row in rows:
            output.say(f"{group:11} {row.name:20} {row.title}")
        return 0
    say = partial(output.say, err=as_json)
    places = list(dict.fromkeys(map(_place, engines))) or [_place(None)]
    for place in places:
        say(f"Device: {place.name}, {title(place.info)}")
    if not names:  # `loader` takes gigabytes of disk and memory, and `sweep` most of an hour
        left_out = {"loader", "sweep"} | (set() if all(place.is_gpu for place in places) else {"gpu"})
        rows = [(group, row) for group, row in rows if group not in left_out]

    host = machine.describe_host()
    if machine.is_busy(host):
        say(f"The machine is busy (load {host['load']:.1f}). That spoils timings, and PyTorch's most of all.")

    results = []
    with Harness(places, set(rivals or RIVALS) - set(without), effort) as harness:
        for _, row in rows:
            with status_line() as show:
                results.append(harness.measure(row, show))
            say("", *report.row_lines(results[-1]))
    say("", *report.summary_lines(results))
    if as_json:
        run = {
            "host": host,
            "devices": [machine.describe_device(place) for place in places],
            "options": asdict(effort) | asdict(shapes),
            "rows": [report.row_json(group, result) for (group, _), result in zip(rows, results, strict=True)],
        }
        output.say_json(run)
    return int(any(result.has_failed for result in results))


def _place(engine: str | None) -> Place:
    with running_on(engine) as device:
        return Place(str(device), device.info)
