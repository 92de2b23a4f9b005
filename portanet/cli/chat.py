"""`portanet chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from portanet.cli.engine import running_on
from portanet.cli.options import count_option
from portanet.cli.output import say, write_text
from portanet.cli.standard_input import typed_lines
from portanet.cli.writing import load_writer, writing_options
from portanet.errors import ShapeError
from portanet.models import Conversation


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="MODEL")
@count_option("--max-new-tokens", "-n", default=512, help="The most tokens in a reply.")
@writing_options
def chat(
    source: str,
    system: str | None,
    settings: dict[str, Any],
    precision: str,
    quantize: str | None,
    engine: str | None,
    **sampling: Any,
) -> None:
    """Talk to a language model, a line a turn.

    MODEL is named as for `generate`. Ctrl-C stops a reply, and the end of the input ends the chat.
    """
    with running_on(engine) as device:
        conversation = Conversation(*load_writer(source, precision, quantize, settings), system)
        is_typed = sys.stdin is not None and sys.stdin.isatty()
        if is_typed:
            ending = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
            say(f"Chatting with {source} on {device}. Ctrl-C stops a reply, and {ending} ends the chat.", err=True)
        for line in filter(str.strip, _questions(is_typed)):
            try:
                _answer(conversation, line, sampling)
            except ShapeError as error:  # a line that is too long need not cost someone the whole chat
                if not is_typed:
                    raise
                say(f"portanet: {error}", err=True)


def _questions(is_typed: bool) -> Iterator[str]:
    if not (is_typed and sys.stdout.isatty()):
        yield from typed_lines()
        return
    with suppress(ImportError):  # which gives `input` line editing and a history; Windows' console has its own
        import_module("readline")
    with suppress(EOFError):
        while True:
            yield input("> ")
    say("")


def _answer(conversation: Conversation, line: str, sampling: dict[str, Any]) -> None:
    forgotten = conversation.forgotten
    pieces = conversation.reply(line, **sampling)
    if conversation.forgotten > forgotten:
        say(f"portanet: the context is full, so the first {conversation.forgotten} messages are left out", err=True)
    try:
        for piece in pieces:
            write_text(piece)
    except KeyboardInterrupt:
        pass
    finally:
        write_text("\n")
