"""Writes what `portanet train text` saved as a folder that PEFT or transformers loads."""

import dataclasses
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import portanet as pn
from portanet import nn
from portanet.errors import ArgumentError
from portanet.files.atomic import creating_folder, require_new_folder
from portanet.models import peft, text
from portanet.models.characters import CharacterTokenizer
from portanet.models.gguf.file import is_gguf
from portanet.models.gpt2 import GPT2
from portanet.models.language import LanguageModel
from portanet.models.llama_configs import as_published
from portanet.models.pretrained import STORED_AS_IN_BY_OUT
from portanet.models.repository import Repository
from portanet.models.tokenizer import PublishedTokenizer
from portanet.nn.lora import has_adapters, merged_weight
from portanet.nn.quantization import is_quantized

_SHARD_BYTES = 2 << 30  # a shard is all that is held in floats at once


class Exported(NamedTuple):
    kind: Literal["adapters", "model"]
    caveat: str | None = None
    """Why other libraries will not give quite the same logits."""


def export(source: str, folder: Path, *, merge: bool, dtype: pn.DType | None = None) -> Exported:
    """Write the adapters, or with `merge` or if there are none, the whole model in `dtype`, by default `float32`."""
    require_new_folder(folder)
    model, tokenizer = text.load_text_model(source, merge=False)
    lineage = text.lineage(source)
    if has_adapters(model) and not merge:
        if dtype:
            raise ArgumentError("--precision needs --merge; adapters are written in f32")
        base = lineage[-1]
        if len(lineage) != 2 or not (is_gguf(base) or _is_plain(base)):
            raise ArgumentError(f"{source} is built on a fine-tuned model, so PEFT has no base for it; add --merge")
        sees_pictures = _published_config(base).get("model_type") == "gemma3"
        peft.save_adapters(model, folder, base=base, prefix="model.language_model." if sees_pictures else None)
        return Exported("adapters", _caveat(model, base))
    dtype = dtype or pn.float32
    ends = list(dict.fromkeys([*tokenizer.end_tokens, *model.end_tokens]))
    generation = {**model.generation_config, "eos_token_id": ends or None}
    generation |= {"do_sample": True, **model.sampling, "top_k": model.sampling["top_k"] or 0} if model.sampling else {}
    config = _config(model, lineage[-1]) | {"dtype": dtype.name}
    with creating_folder(folder) as draft:
        for name, values in {"config.json": config, "generation_config.json": generation}.items():
            (draft / name).write_text(json.dumps(values, indent=2), encoding="utf-8")
        assert isinstance(tokenizer, PublishedTokenizer | CharacterTokenizer)
        tokenizer.save(draft)
        _write_shards(draft, _published_weights(model, dtype))
    return Exported("model")


def _is_plain(base: str) -> bool:
    return bool(_published_config(base)) and not peft.holds_adapters(Repository(base))


def _caveat(model: LanguageModel, base: str) -> str | None:
    if is_gguf(base):
        return "PEFT cannot read their base, a GGUF file, so load them onto the model that it was made from."
    return "They were trained on quantized weights." if is_quantized(model) else None


def _published_config(source: str) -> Mapping[str, Any]:
    return {} if is_gguf(source) or text.is_trained_here(source) else Repository(source).settings("config.json")


def _config(model: Any, origin: str) -> dict[str, Any]:
    """That of the model that it came from, since transformers may read more of it than portanet does."""
    if published := _published_config(origin):
        if published["model_type"] == "gemma3":
            published = {**published["text_config"], "model_type": "gemma3_text"}
            published["architectures"] = ["Gemma3ForCausalLM"]
        kept = {name: value for name, value in published.items() if name != "torch_dtype"}
        return kept | {"tie_word_embeddings": model.config.tie_word_embeddings}
    if isinstance(model, GPT2):
        names = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "bos_token_id": None, "eos_token_id": None}
        return names | dataclasses.asdict(model.config)
    return as_published(model.config)


def _published_weights(model: LanguageModel, dtype: pn.DType) -> Iterator[tuple[str, NDArray[Any]]]:
    prefix = "transformer." if isinstance(model, GPT2) else "model."
    tensors: dict[str, Any] = {name: each for name, each in model.named_parameters() if ".lora." not in name}
    layers = {f"{path}.weight": layer for path, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    tensors |= {path: each for path, each in model.named_modules() if isinstance(each, nn.QuantizedWeight)}
    for name, weight in tensors.items():
        if name in layers:
            weight = merged_weight(layers[name])
        elif isinstance(weight, nn.QuantizedWeight):
            weight = weight.dequantize()
        weight = weight.detach().T if STORED_AS_IN_BY_OUT.search(name) else weight.detach()
        if not pn.isfinite(weight := weight.astype(dtype)).all():
            raise ArgumentError(f"{name} has values that are not finite as {dtype}; export it in f32 or bf16")
        yield name if name.startswith("lm_head.") else prefix + name, np.ascontiguousarray(weight.numpy())


def _write_shards(folder: Path, weights: Iterator[tuple[str, NDArray[Any]]]) -> None:
    shards: list[list[str]] = []
    held: dict[str, NDArray[Any]] = {}

    def flush() -> None:
        safetensors.numpy.save_file(held, path := folder / f"{len(shards)}.part", {"format": "pt"})
        shutil.copymode(folder / "config.json", path)  # it may have been made private
        shards.append(list(held))
        held.clear()

    for name, array in weights:
        if held and sum(each.nbytes for each in held.values()) + array.nbytes > _SHARD_BYTES:
            flush()
        held[name] = array
    flush()
    names = [f"model-{at + 1:05}-of-{len(shards):05}.safetensors" for at in range(len(shards))]
    for at, name in enumerate(names if len(shards) > 1 else ["model.safetensors"]):
        (folder / f"{at}.part").rename(folder / name)
    if len(shards) > 1:
        index = {
            "metadata": {},
            "weight_map": {key: name for name, keys in zip(names, shards, strict=True) for key in keys},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
