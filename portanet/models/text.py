"""Finds the model and the tokenizer that a command's MODEL argument names."""

import os
from functools import partial
from pathlib import Path

import portanet as pn
from portanet.errors import ArgumentError, FileFormatError
from portanet.models import text_file
from portanet.models.language import LanguageModel
from portanet.models.pretrained import from_pretrained, published_checksum
from portanet.models.tokenizer import Tokenizer, load_tokenizer


def load_text_model(source: str, precision: pn.Precision | str = "f32") -> tuple[LanguageModel, Tokenizer]:
    """The language model in a folder, on the hub or in a file from `portanet train text`, and its tokenizer."""
    return _load(source, precision, ())


def lineage(source: str | None) -> list[str]:
    """The model that `source` names, the one that it was trained from, and so on. It needs them all to load."""
    models: dict[str, str] = {}
    while source is not None and (place := os.path.realpath(source)) not in models:
        models[place] = source
        source = text_file.base_of(Path(source)) if _is_a_file(source) else None
    return list(models.values())


def checksum_of(source: str) -> str:
    """Stands for the weights of a model that loads. It comes from the files, so no engine or precision changes it."""
    return text_file.checksum_of(Path(source)) if _is_a_file(source) else published_checksum(source)


def _is_a_file(source: str) -> bool:
    return os.path.isfile(source) or source.endswith(".safetensors")  # noqa: PTH113  (Path.is_file can raise)


def _load(source: str, precision: pn.Precision | str, built_on_it: tuple[str, ...]) -> tuple[LanguageModel, Tokenizer]:
    if _is_a_file(source):
        if (place := os.path.realpath(source)) in built_on_it:
            raise FileFormatError(f"{source} has replaced a model that it was trained from; put that one back")
        load_base = partial(_load, precision=precision, built_on_it=(*built_on_it, place))
        return text_file.read(Path(source), precision, load_base, checksum_of)
    model = from_pretrained(source, precision)
    if not isinstance(model, LanguageModel):
        raise ArgumentError(f"{source} is a {type(model).__name__}, not a language model; try `portanet predict`")
    return model, load_tokenizer(source)
