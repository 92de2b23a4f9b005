"""`portanet train text`."""

from pathlib import Path
from typing import Any

import click

import portanet as pn
from portanet import nn
from portanet.cli.options import PATH, count_option, positive_option, quantize_option
from portanet.cli.run import Run, run_options
from portanet.data import read_text
from portanet.data.records import Record, holds_records, read_records
from portanet.layout import round_up
from portanet.models import LanguageModel, Tokenizer, text_file
from portanet.models.characters import CharacterTokenizer
from portanet.models.text import checksum_of, lineage, load_text_model
from portanet.nn.lora import has_adapters
from portanet.nn.quantization import is_quantized
from portanet.training.checkpoints import fingerprint
from portanet.training.corpus import Chats, Corpus, joined
from portanet.training.text import TextTrainer, small_gpt

Start = tuple[LanguageModel, Tokenizer, text_file.Origin]

_SHAPE = ("blocks", "width", "heads", "dropout")
_CONTEXT, _MOST_CONTEXT_FOR_CHATS = 64, 1024


def _probability(_context: click.Context, _option: click.Parameter, number: float) -> float:
    if not 0 <= number < 1:
        raise click.BadParameter(f"{number} is not from 0 up to 1.")
    return number


@click.command(context_settings={"show_default": True})
@click.argument("file", type=PATH)
@click.option("--from", "source", metavar="MODEL", help="Fine-tune this model, named as for `generate`.")
@count_option("--lora", "rank", metavar="RANK", help="With --from: train and save only low-rank adapters.")
@quantize_option
@count_option("--steps", default=2000, help="Updates of the weights.")
@count_option("--batch-size", help="Windows in a step.  [default: 16; 4 with --from]")
@count_option("--context", help="Tokens in a window.  [default: 64; for chats, the longest one's, up to 1,024]")
@positive_option("--lr", help="The highest learning rate.  [default: 0.003; 0.00005 with --from; 0.001 with --lora]")
@count_option("--blocks", default=4, help="A new model's transformer blocks.")
@count_option("--width", default=128, help="A new model's features for each token.")
@count_option("--heads", default=4, help="A new model's attention heads.")
@click.option("--dropout", type=float, callback=_probability, default=0.0, metavar="P", help="A new model's dropout.")
@count_option("--accumulate", default=1, help="Take each batch in N parts, to save memory.")
@click.option("--checkpoint-activations", is_flag=True, help="Recompute each block's activations, to save memory.")
@count_option("--eval-every", default=250, help="Steps between reports.")
@count_option("--eval-batches", help="The most batches to validate on.  [default: 128; 16 with --from]")
@run_options
def text(
    file: Path,
    source: str | None,
    rank: int | None,
    quantize: str | None,
    steps: int,
    batch_size: int | None,
    context: int | None,
    lr: float | None,
    accumulate: int,
    checkpoint_activations: bool,
    eval_every: int,
    eval_batches: int | None,
    **options: Any,
) -> None:
    """Train a language model on a text file, or on JSON Lines (.jsonl) of chats or texts.

    The model is a small new GPT that reads one character at a time, unless --from names one to fine-tune.
    Of a chat, it learns only the assistant's messages.
    """
    shape = {name: options.pop(name) for name in _SHAPE}
    _check_model_options(source, rank, quantize, shape)
    run = Run(**options)
    with run.started(file, *lineage(source)):
        content = _read(file)
        if source is None:
            model, tokenizer, origin = _new_model(_as_one_text(content), context or _CONTEXT, shape, run.precision)
        else:
            model, tokenizer, origin = _pretrained(source, rank, quantize, run.precision)
        model.checkpoint_activations = checkpoint_activations
        corpus = _tokenized(content, tokenizer)
        usual = min(round_up(corpus.longest, 32), _MOST_CONTEXT_FOR_CHATS) if isinstance(corpus, Chats) else _CONTEXT
        plan: dict[str, Any] = {
            "steps": steps,
            "batch_size": batch_size or (4 if source else 16),
            "context": context or min(usual, model.context_length),
            "lr": lr or (1e-3 if rank else 5e-5 if source else 3e-3),
            "eval_every": eval_every,
            "eval_batches": eval_batches or (16 if source else 128),
        }
        trainer = TextTrainer(model, origin, corpus, **plan, seed=run.seed, accumulate=accumulate)
        flags = {"from": origin.get("base"), "lora": rank, "quantize": quantize, **plan, **shape}
        settings = {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
        settings["the checksum of the weights in --from"] = origin.get("base_checksum")
        result = run.train(
            trainer,
            {"the text": fingerprint(*corpus.arrays()), **settings},
            data=f"{file} ({corpus.summary(plan['context'])})",
            model=source or f"GPT of {shape['blocks']} blocks and width {shape['width']}",
        )
        losses = {"initial_validation_loss": trainer.scores[0].loss, "validation_loss": trainer.scores[-1].loss}
        run.print_result(result | losses | {"steps": steps})


def _read(file: Path) -> str | list[Record]:
    if not (content := read_records(file) if holds_records(file) else read_text(file)):
        raise click.ClickException(f"{file} is empty; give a file with some text")
    if isinstance(content, str) and ".json" in file.suffixes[-2:] and '"messages"' in content:
        raise click.ClickException(
            f"{file} would be learnt as raw JSON; for chats, save it as JSON Lines, with one on each line, and name it "
            ".jsonl, or else name it .txt"
        )
    return content


def _as_one_text(content: str | list[Record]) -> str:
    if isinstance(content, str):
        return content
    if chat := next((each for each in content if not isinstance(each.content, str)), None):
        raise click.ClickException(f"{chat.place} is a chat, which needs a model's chat template; name one with --from")
    return joined([str(each.content) for each in content])


def _tokenized(content: str | list[Record], tokenizer: Tokenizer) -> Corpus | Chats:
    if isinstance(content, str):
        return Corpus.of(content, tokenizer)
    texts = [each.content for each in content if isinstance(each.content, str)]
    return Corpus.of_texts(texts, tokenizer) if len(texts) == len(content) else Chats.of(content, tokenizer)


def _check_model_options(source: str | None, rank: int | None, quantize: str | None, shape: dict[str, Any]) -> None:
    if quantize and not rank:
        raise click.UsageError("--quantize needs --from and --lora, since quantized weights are frozen.")
    if rank and source is None:
        raise click.UsageError("--lora needs --from, to name the model to adapt.")
    for name in shape if source is not None else ():
        if click.get_current_context().get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name} is for a new model; give it or --from, not both.")
    if shape["width"] % shape["heads"]:
        raise click.UsageError(f"--heads is {shape['heads']}, and must divide --width, {shape['width']}.")


def _new_model(content: str, context: int, shape: dict[str, Any], precision: str) -> Start:
    tokenizer = CharacterTokenizer("".join(sorted(set(content))))
    with pn.use_precision(precision):
        model = small_gpt(len(tokenizer.characters), context=context, **shape)
    return model, tokenizer, text_file.from_scratch(model, tokenizer)


def _pretrained(source: str, rank: int | None, quantize: str | None, precision: str) -> Start:
    model, tokenizer = load_text_model(source, precision, quantize)
    if model.precision.ternary:
        raise click.ClickException("ternary weights cannot be fine-tuned; use a model and a --precision of floats")
    if has_adapters(model):
        raise click.ClickException(
            f"the adapters of {source} cannot be added into quantized weights; train from the folder that "
            "`portanet export --merge` makes of it"
        )
    if rank is not None:
        origin = {**text_file.based_on(source, quantize), "base_checksum": checksum_of(source)}
        return nn.add_lora(model, rank), tokenizer, origin
    if is_quantized(model):
        raise click.ClickException(f"the weights of {source} stay in their blocks, and are frozen; add --lora 8")
    return model.requires_grad_(), tokenizer, text_file.based_on(source)
