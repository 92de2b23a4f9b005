"""The layout of the file that `portanet train text` saves, which docs/cli.md describes.

As for a classifier, every release reads the files of all earlier ones, and ignores keys that it does not know.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import portanet as pn
from portanet import nn
from portanet.errors import FileFormatError, MissingFileError
from portanet.files.versions import require_readable
from portanet.models.characters import CharacterTokenizer
from portanet.models.gpt2 import GPT2, GPT2Config
from portanet.models.language import LanguageModel
from portanet.models.tokenizer import Tokenizer
from portanet.models.weights import checksum
from portanet.nn.lora import has_adapters

KIND = "portanet.language_model"
VERSION = 1

Origin = Mapping[str, Any]
"""How to build the model that the saved weights belong to."""


def from_scratch(model: GPT2, tokenizer: CharacterTokenizer) -> Origin:
    config = dataclasses.asdict(model.config)
    return {"gpt2": config, "characters": tokenizer.characters, "ternary": model.precision.ternary}


def based_on(source: str, quantize: str | None = None) -> Origin:
    """A local model goes by its absolute path, so that it is found from any working directory."""
    base = str(Path(source).absolute()) if os.path.exists(source) else source  # noqa: PTH110
    return {"base": base} | ({"quantize": quantize} if quantize else {})


def to_dict(model: LanguageModel, origin: Origin) -> dict[str, Any]:
    """What `pn.save` writes. For a model with adapters, it holds only those."""
    key, state = ("adapters", nn.lora_state_dict(model)) if has_adapters(model) else ("weights", model.state_dict())
    return {"kind": KIND, "version": VERSION, **origin, key: {name: tensor.numpy() for name, tensor in state.items()}}


def read(
    path: Path,
    precision: pn.Precision | str,
    quantize: str | None,
    load_base: Callable[[str, str | None], tuple[LanguageModel, Tokenizer]],
    checksum_of_base: Callable[[str], str],
) -> tuple[LanguageModel, Tokenizer]:
    """Adapters go on a base that is quantized as it was in training, unless `quantize` names another format."""
    saved = pn.load(path)
    match saved:
        case {"kind": str(kind), "version": int(version)} if kind == KIND:
            require_readable(version, VERSION, f"{path} is a language model of")
    match saved:
        case {"kind": str(kind), "base": str(base)} if kind == KIND:
            found, format = _found(base, path), quantize or saved.get("quantize")
            model, tokenizer = load_base(found, format if "adapters" in saved else None)
            if format and has_adapters(model):  # the base's own, which only floats can take in
                del model
                model = nn.quantize(load_base(found, None)[0], format)
            if "adapters" in saved and saved.get("base_checksum") != checksum_of_base(found):
                raise FileFormatError(
                    f"{path} holds adapters for other weights than {found} has now; put back the model that they were "
                    "trained on, or train them again"
                )
            problem = f"does not fit the model that it was trained from, {base}, which must have changed"
        case {"kind": str(kind), "gpt2": dict(config), "characters": str(characters)} if kind == KIND:
            problem = "has settings and weights that do not make a model"
            try:
                sized = dataclasses.replace(GPT2Config(**config), vocab_size=len(characters))
                with pn.use_precision("ternary" if saved.get("ternary") else precision):
                    model = nn.utils.skip_init(GPT2, sized)
            except (TypeError, ValueError) as error:
                raise FileFormatError(f"{path} {problem}; train it again, or upgrade portanet") from error
            tokenizer = CharacterTokenizer(characters)
        case _:
            raise FileFormatError(
                f"{path} is a file that `portanet train text` did not save; give one that it did, or the folder that "
                "holds a model's config.json"
            )
    try:
        if "adapters" in saved:
            nn.load_lora(model, saved["adapters"])
        else:
            _tie_as_trained(model, saved["weights"])
            model.load_state_dict(saved["weights"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FileFormatError(f"{path} {problem}; train it again") from error
    return (nn.quantize(model, quantize) if quantize and "weights" in saved else model).eval(), tokenizer


def _tie_as_trained(model: Any, weights: Mapping[str, Any]) -> None:
    """Earlier releases tied a base whose config said so, even if it had a head of its own."""
    if model.lm_head is not None and "lm_head.weight" not in weights:
        model.lm_head, model.config = None, dataclasses.replace(model.config, tie_word_embeddings=True)


def base_of(path: Path) -> str | None:
    """The model that a file was trained from, if it was."""
    match pn.load(path, "cpu"):
        case {"kind": str(kind), "base": str(base)} if kind == KIND:
            return _found(base, path)
    return None


def checksum_of(path: Path) -> str:
    """The checksum of the weights in the file. The base of adapters is checked when they are read."""
    saved = pn.load(path, "cpu")
    return checksum(saved["adapters" if "adapters" in saved else "weights"])


def _found(base: str, path: Path) -> str:
    """A local model that has moved is looked for beside the file."""
    if not Path(base).is_absolute():
        return base
    for place in (Path(base), path.parent / Path(base).name):
        if place.exists():
            return str(place)
    raise MissingFileError(f"{path} was trained from {base}, which is gone; put it back, or beside {path.name}")
