"""Text that is piped or typed in."""

import io
import sys
from collections.abc import Iterator

import click


def typed_lines() -> Iterator[str]:
    """Each line as it comes, without its ending. The text is UTF-8, whatever the locale."""
    if not isinstance(sys.stdin, io.TextIOWrapper):
        raise click.ClickException("there is no standard input to read")
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        for line in sys.stdin:
            yield line.removesuffix("\n")
    except UnicodeDecodeError:
        raise click.ClickException("standard input is not UTF-8 text; convert it to that") from None
