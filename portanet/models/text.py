"""Finds the model and the tokenizer that a command's MODEL argument names."""

import os
from functools import partial
from pathlib import Path

import portanet as pn
from portanet import nn
from portanet.errors import ArgumentError, FileFormatError
from portanet.models import peft, text_file
from portanet.models.gguf.file import is_gguf
from portanet.models.language import LanguageModel
from portanet.models.pretrained import from_pretrained, published_checksum
from portanet.models.repository import Repository
from portanet.models.tokenizer import Tokenizer, load_tokenizer
from portanet.nn.lora import has_adapters
from portanet.nn.quantization import is_quantized


def load_text_model(
    source: str, precision: pn.Precision | str = "f32", quantize: str | None = None, *, merge: bool = True
) -> tuple[LanguageModel, Tokenizer]:
    """The language model in a folder, a GGUF file, on the hub or from `portanet train text`, and its tokenizer.

    With `merge`, adapters are added into the weights, unless those are quantized.
    """
    return _load(source, quantize, precision, (), merge)


def lineage(source: str | None) -> list[str]:
    """The model that `source` names, the one that it was trained from, and so on. It needs them all to load."""
    models: dict[str, str] = {}
    while source is not None and (place := os.path.realpath(source)) not in models:
        models[place] = source
        source = text_file.base_of(Path(source)) if is_trained_here(source) else _base_of_adapters(source)
    return list(models.values())


def checksum_of(source: str) -> str:
    """Stands for the weights of a model that loads. It comes from the files, so no engine or precision changes it."""
    return text_file.checksum_of(Path(source)) if is_trained_here(source) else published_checksum(source)


def is_trained_here(source: str) -> bool:
    is_a_file = os.path.isfile(source) or source.endswith(".safetensors")  # noqa: PTH113  (Path.is_file can raise)
    return is_a_file and not is_gguf(source)


def _base_of_adapters(source: str) -> str | None:
    base = None if is_gguf(source) else peft.base_of(Repository(source))
    return base[0] if base else None


def _load(
    source: str, quantize: str | None, precision: pn.Precision | str, built_on_it: tuple[str, ...], merge: bool = True
) -> tuple[LanguageModel, Tokenizer]:
    if is_trained_here(source):
        if (place := os.path.realpath(source)) in built_on_it:
            raise FileFormatError(f"{source} has replaced a model that it was trained from; put that one back")
        load_base = partial(_load, precision=precision, built_on_it=(*built_on_it, place))
        model, tokenizer = text_file.read(Path(source), precision, quantize, load_base, checksum_of)
    else:
        model = from_pretrained(source, precision, quantize=quantize)
        if not isinstance(model, LanguageModel):
            raise ArgumentError(f"{source} is a {type(model).__name__}, not a language model; try `portanet predict`")
        tokenizer = load_tokenizer(source)
    can_merge = merge and has_adapters(model) and not is_quantized(model)
    return nn.merge_lora(model) if can_merge else model, tokenizer
