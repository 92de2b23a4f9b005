"""`portanet devices`."""

import click

import portanet as pn
from portanet.cli.engine import default_device, title
from portanet.cli.mistakes import one_line


@click.command()
def devices() -> None:
    """List every engine and device, and why one does not work."""
    reports = pn.engines.survey()
    default = None
    try:
        default = str(default_device())
    finally:  # someone whose PORTANET_ENGINE cannot run needs the list most of all
        _print_columns([("name", "status", "kind", "device"), *(_row(report, default) for report in reports)])


def _row(report: pn.engines.DeviceReport, default: str | None) -> tuple[str, ...]:
    status = "unusable" if report.problem else "default" if report.name == default else "works"
    about = [title(report.info) if report.info else "", one_line(report.problem or "")]
    return report.name, status, report.info.kind if report.info else "-", ": ".join(filter(None, about))


def _print_columns(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
