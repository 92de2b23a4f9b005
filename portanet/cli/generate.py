"""`portanet generate`."""

import time
from collections.abc import Iterator
from typing import Any

import click

from portanet.cli.engine import running_on
from portanet.cli.options import count_option
from portanet.cli.output import say, write_text
from portanet.cli.standard_input import typed_lines
from portanet.cli.writing import load_writer, writing_options
from portanet.errors import ArgumentError


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="MODEL")
@click.argument("prompt")
@count_option("--max-new-tokens", "-n", default=200, help="The most tokens to write.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the model's chat template.")
@writing_options
def generate(
    source: str,
    prompt: str,
    raw: bool,
    system: str | None,
    settings: dict[str, Any],
    precision: str,
    quantize: str | None,
    engine: str | None,
    **sampling: Any,
) -> None:
    """Write text with a language model.

    MODEL is a name on the Hugging Face hub, a folder, a GGUF file, or a file from `train text`.
    A chat model answers PROMPT, and any other continues it. A PROMPT of - is read from standard input.
    """
    if raw and system is not None:
        raise click.UsageError("--system is part of the chat template; give it or --raw, not both.")
    prompt = "\n".join(typed_lines()) if prompt == "-" else prompt
    with running_on(engine) as device:
        model, tokenizer = load_writer(source, precision, quantize, settings)
        is_chat = tokenizer.has_chat_template and not raw
        if system is not None and not is_chat:
            raise ArgumentError(f"{source} has no chat template, and so no place for --system; put it in the prompt")
        roles = {"system": system, "user": prompt}
        messages = [{"role": role, "content": text} for role, text in roles.items() if text is not None]
        tokens = tokenizer.encode_chat(messages) if is_chat else tokenizer.encode(prompt)
        if not tokens:
            raise ArgumentError("the prompt is empty; give some text to continue")
        ends = {*model.end_tokens, *tokenizer.end_tokens}
        steps = model.stream([tokens], end_tokens=ends, **sampling)
        times = [time.perf_counter()]

        def chosen() -> Iterator[int]:
            for (token,) in steps:
                times.append(time.perf_counter())
                if token not in ends:
                    yield token

        write_text("" if is_chat else prompt)
        try:
            for piece in tokenizer.decode_stream(chosen(), after=tokens):
                write_text(piece)
        finally:
            write_text("\n")
    say(f"{_speed(times)} on {device}", err=True)


def _speed(times: list[float]) -> str:
    """The first token waits for the prompt and the second for the step to compile, so the rate is that of the rest."""
    count = len(times) - 1
    timed = times[2:] if count > 2 else times
    rate = (len(timed) - 1) / (timed[-1] - timed[0])
    return f"{count} token{'s' * (count != 1)} in {times[-1] - times[0]:.1f} s, {rate:.1f} tokens a second"
