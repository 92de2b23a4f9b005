"""What `generate` and `chat` share: the options that choose a model and its tokens."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from portanet.cli.engine import engine_option
from portanet.cli.options import assignments, count_option, quantize_option
from portanet.models import LanguageModel, Tokenizer
from portanet.models.text import load_text_model

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = [
    click.option("--system", metavar="TEXT", help="The system message, in place of the template's own."),
    click.option("--temperature", type=click.FloatRange(min=0), default=0.8, help="0 takes the likeliest token."),
    count_option("--top-k", help="Draw only from this many of the likeliest tokens."),
    click.option(
        "--top-p",
        type=click.FloatRange(0, 1, min_open=True),
        default=0.95,
        help="Draw only from the likeliest tokens that hold this share of the probability.",
    ),
    click.option("--seed", type=int, help="Repeat a text.  [default: a new one each time]"),
    click.option(
        "--set",
        "settings",
        metavar="NAME=VALUE",
        multiple=True,
        callback=assignments,
        help="Replace one of the model's generation settings, as in repetition_penalty=1.2. null turns it off.",
    ),
    click.option("--precision", type=click.Choice(["f32", "f16", "bf16"]), default="f32"),
    quantize_option,
    engine_option,
]


def writing_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def load_writer(
    source: str, precision: str, quantize: str | None, settings: dict[str, Any]
) -> tuple[LanguageModel, Tokenizer]:
    model, tokenizer = load_text_model(source, precision, quantize)
    model.generation_config = {**model.generation_config, **settings}
    return model, tokenizer
