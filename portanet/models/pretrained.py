"""From a published config and weights to a model. The quirks of each family's weights stand here, not in the models."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

import portanet as pn
from portanet import nn
from portanet.errors import ArgumentError, FileFormatError
from portanet.models import peft
from portanet.models.configs import read_config
from portanet.models.filling import fill
from portanet.models.formats import refuse_other_formats
from portanet.models.generation import generation_settings, sampling_arguments
from portanet.models.gguf import model as gguf
from portanet.models.gguf.file import GgufFile, is_gguf, open_gguf
from portanet.models.gpt2 import GPT2
from portanet.models.language import LanguageModel
from portanet.models.llama import Llama
from portanet.models.repository import Repository
from portanet.models.weights import PREFIX, LazyTensor, are_equal, as_stored_weight, checksum, list_weights, sample
from portanet.nn.quantization import require_encodable

STORED_AS_IN_BY_OUT = re.compile(r"\.c_(attn|proj|fc)\.weight$")  # GPT-2's linear layers
_NOT_A_WEIGHT = re.compile(r"\.attn\.(masked_)?bias$|\.rotary_emb\.inv_freq$")  # causal masks, and a table of angles
_FOR_PICTURES = ("vision_tower.", "multi_modal_projector.")  # of Gemma 3, whose text model does without them
_BYTES_IN_A_SAMPLE = 4096  # saved checksums depend on it


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    precision: pn.Precision | str = "f32",
    *,
    revision: str | None = None,
    quantize: str | None = None,
) -> Any:
    """A `GPT2`, a `Llama` or a `ResNet`, in eval mode and on the default device. Calling it gives logits.

    A name that is not a folder or a file is fetched from the Hugging Face hub, at `revision`, which needs the `hub`
    extra. No code from the model is run. An architecture or option that portanet does not compute is refused by name.

    A GGUF file's matrices stay in their blocks. `quantize`, "q8_0" or "q4_0", does what `nn.quantize` would, a few rows
    at a time as they are read. A folder of PEFT's adapters gives its base model with those adapters.
    """
    if quantize is not None:
        require_encodable("from_pretrained", quantize)
    if is_gguf(name_or_folder):
        file = open_gguf(name_or_folder, revision)
        with _loading(file, precision):
            return _load_gguf(file, quantize).eval()
    repository = _repository(name_or_folder, revision)
    if base := peft.base_of(repository):
        model = _load_base(*base, precision, quantize)
    else:
        settings = repository.settings("config.json")
        with _loading(repository, precision):
            model = _load(repository, settings, quantize).eval()
    return peft.load_adapters(model, name_or_folder, revision=revision) if peft.holds_adapters(repository) else model


def published_checksum(name_or_folder: str, revision: str | None = None) -> str:
    """Tells one set of weights from another, however they are sharded, by a sample of each."""
    if is_gguf(name_or_folder):
        tensors = open_gguf(name_or_folder, revision).tensors
        return checksum({name: each.read(slice(1))[0, :_BYTES_IN_A_SAMPLE] for name, each in tensors.items()})
    repository = Repository(name_or_folder, revision)
    if base := peft.base_of(repository):
        samples = {"base": np.frombuffer(published_checksum(*base).encode(), np.uint8)}
    else:
        samples = sample(_weights(repository))
    adapters = peft.adapter_weights(repository) if peft.holds_adapters(repository) else []
    return checksum(samples | sample({each.key: each for each in adapters}))


def _repository(name_or_folder: str | os.PathLike[str], revision: str | None) -> Repository:
    refuse_other_formats(name_or_folder)
    return Repository(name_or_folder, revision)


def _load_base(name: str, revision: str | None, precision: pn.Precision | str, quantize: str | None) -> Any:
    if not is_gguf(name) and peft.holds_adapters(_repository(name, revision)):
        raise FileFormatError(f"the base model {name} has adapters of its own; merge those into its weights first")
    return from_pretrained(name, precision, revision=revision, quantize=quantize)


@contextmanager
def _loading(source: object, precision: pn.Precision | str) -> Iterator[None]:
    with pn.use_precision(precision):
        try:
            yield
        except (ArgumentError, FileFormatError) as error:
            raise FileFormatError(f"cannot load {source}: {error}") from None
    pn.empty_cache()


def _weights(repository: Repository) -> dict[str, LazyTensor]:
    weights: dict[str, LazyTensor] = {}
    for stored in list_weights(repository):
        if not _NOT_A_WEIGHT.search(stored.key):
            first = weights.setdefault(PREFIX.sub("", stored.key), stored)
            if first is not stored and not are_equal(first, stored):
                raise FileFormatError(
                    f"{first.key} in {first.path.name} and {stored.key} in {stored.path.name} give one weight two "
                    "values; save the model again"
                )
    return weights


def _load(repository: Repository, settings: Mapping[str, Any], quantize: str | None) -> nn.Module:
    build, config = read_config(settings)  # first, so that nothing large is fetched for a model that is refused
    weights = _weights(repository)
    if settings.get("model_type") == "gemma3":
        weights = {name: stored for name, stored in weights.items() if not name.startswith(_FOR_PICTURES)}
    if getattr(config, "tie_word_embeddings", False) and (head := weights.get("lm_head.weight")):
        # A file may hold tied weights under either name. If it has both and they differ, they were trained untied.
        table = weights.setdefault("wte.weight" if build is GPT2 else "embed_tokens.weight", head)
        if table is head or are_equal(table, head):
            del weights["lm_head.weight"]
        else:
            config = dataclasses.replace(config, tie_word_embeddings=False)
    for name in ("n_layer", "num_hidden_layers"):  # before the time and the memory are spent on building them
        if (layers := getattr(config, name, 0)) > len(weights):
            raise FileFormatError(f"its weights do not fit its config: {name} is {layers}, for {len(weights)} tensors")
    model: nn.Module = nn.utils.skip_init(build, config)
    stored = {name: as_stored_weight(each, bool(STORED_AS_IN_BY_OUT.search(name))) for name, each in weights.items()}
    fill(model, stored, quantize)
    if isinstance(model, LanguageModel):
        generation = repository.settings("generation_config.json", required=False)
        ends = generation.get("eos_token_id", settings.get("eos_token_id"))
        model.end_tokens = tuple(end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int))
        # Older models have no such file, and these settings among the others.
        stated = generation if generation or repository.find("generation_config.json") else settings
        model.generation_config, model.sampling = generation_settings(stated), sampling_arguments(stated)
    return model


def _load_gguf(file: GgufFile, quantize: str | None) -> Llama:
    config = gguf.read_config(file)
    weights = gguf.read_weights(file, config)
    model = nn.utils.skip_init(Llama, config)
    fill(model, weights, quantize)
    model.end_tokens, model.sampling = gguf.end_tokens(file), gguf.sampling(file)
    return model
