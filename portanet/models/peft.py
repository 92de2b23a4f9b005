"""Low-rank adapters in the folders that PEFT saves and loads."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from portanet import nn
from portanet.errors import ArgumentError, FileFormatError
from portanet.files.atomic import creating_folder
from portanet.models.gpt2 import GPT2
from portanet.models.repository import Repository
from portanet.models.settings import FLAG, NUMBER, SIZE, TEXT, Settings
from portanet.models.weights import PREFIX, LazyTensor, as_stored_weight, list_file

M = TypeVar("M", bound=nn.Module)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_WRAPPER = "base_model.model."
_KEY = re.compile(rf"{re.escape(_WRAPPER)}(?P<path>.+)\.lora_(?P<factor>[AB])\.weight")
_FACTORS = {"A": "down", "B": "up"}
# These are followed, or say only what the weights' own names and shapes do, or mattered only to training. Any other
# that is set makes a variant of LoRA, of which PEFT has more in each release.
_UNDERSTOOD = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha",
    "lora_dropout", "megatron_core", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision",
    "runtime_config", "target_modules", "task_type", "use_rslora",
}  # fmt: skip
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def holds_adapters(repository: Repository) -> bool:
    """The hub is asked only if it has no model of that name, which saves a request for each model."""
    may_have_them = os.path.isdir(repository.name) or not repository.find("config.json")  # noqa: PTH112
    return may_have_them and repository.find(CONFIG) is not None


def base_of(repository: Repository) -> tuple[str, str | None] | None:
    """The name and the revision of the model that a folder's adapters are for, unless that is in the folder too."""
    if not holds_adapters(repository) or repository.find("config.json"):
        return None
    settings = Settings(repository.settings(CONFIG))
    try:
        name, revision = settings.need("base_model_name_or_path", TEXT), settings.get("revision", TEXT)
    except ArgumentError as error:
        raise FileFormatError(f"cannot load {repository}: in {CONFIG}, {error}") from None
    if os.path.realpath(name) == os.path.realpath(repository.name):
        raise FileFormatError(f"cannot load {repository}: its {CONFIG} names itself as the base model; correct that")
    return name, revision


def load_adapters(model: M, name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> M:
    """Give `model` the LoRA adapters that PEFT saved in a folder or on the hub, as `nn.load_lora` does.

    A variant that portanet does not compute, such as DoRA, is refused by name.
    """
    repository = Repository(name_or_folder, revision)
    settings, stored = Settings(repository.settings(CONFIG)), adapter_weights(repository)
    try:
        _require_plain_lora(settings)
        state: dict[str, Any] = {}
        for each in stored:
            if not (key := _KEY.fullmatch(each.key)) or len(each.shape) != 2:
                raise ArgumentError(f"{each.key} is not a factor of a linear layer's adapter, and only those are read")
            layer = f"{PREFIX.sub('', key['path'])}.lora"
            state[f"{layer}.{_FACTORS[key['factor']]}"] = as_stored_weight(each, is_transposed=False).read(...)
            if key["factor"] == "A":
                state[f"{layer}.scale"] = np.float32(_scale(settings, key["path"], each.shape[0]))
        return nn.load_lora(model, state)
    except ArgumentError as error:
        raise FileFormatError(f"cannot load the adapters of {repository}: {error}") from None


def adapter_weights(repository: Repository) -> list[LazyTensor]:
    if (path := repository.find(WEIGHTS)) is None:
        raise repository.lacking(WEIGHTS, "pickles, which could run code, are not read, so save them as safetensors")
    return list_file(path)


def save_adapters(
    model: nn.Module, folder: str | os.PathLike[str], *, base: str | os.PathLike[str], prefix: str | None = None
) -> None:
    """Write a language model's adapters as a new folder, which PEFT loads onto the model named `base`.

    `prefix` is the path of the model's body in transformers' class: by default "transformer." for GPT-2, else "model.".
    """
    state, usual = nn.lora_state_dict(model), "transformer." if isinstance(model, GPT2) else "model."
    layers = [key.removesuffix(".lora.down") for key in state if key.endswith(".lora.down")]
    paths = {layer: layer if layer == "lm_head" else f"{prefix or usual}{layer}" for layer in layers}
    ranks = {layer: state[f"{layer}.lora.down"].shape[0] for layer in layers}
    alphas = {layer: float(state[f"{layer}.lora.scale"]) * ranks[layer] for layer in layers}
    names = {layer.rpartition(".")[2] for layer in layers}
    named_so = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in names]
    (rank, rank_pattern), (alpha, alpha_pattern) = _usual_and_others(ranks, paths), _usual_and_others(alphas, paths)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": os.fspath(base),
        "target_modules": sorted(names if len(named_so) == len(layers) and not prefix else paths.values()),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "fan_in_fan_out": isinstance(model, GPT2),
        "inference_mode": True,
    }
    arrays = {
        f"{_WRAPPER}{path}.lora_{factor}.weight": np.ascontiguousarray(state[f"{layer}.lora.{name}"].numpy())
        for layer, path in paths.items()
        for factor, name in _FACTORS.items()
    }
    with creating_folder(Path(folder)) as draft:
        (draft / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        (draft / WEIGHTS).write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))


def _usual_and_others(by_layer: Mapping[str, Any], paths: Mapping[str, str]) -> tuple[Any, dict[str, Any]]:
    ((usual, _),) = Counter(by_layer.values()).most_common(1)
    return usual, {paths[layer]: value for layer, value in by_layer.items() if value != usual}


def _require_plain_lora(settings: Settings) -> None:
    start = settings.values.get("init_lora_weights")
    supported: dict[str, Any] = {"peft_type": "LORA", "bias": "none"}
    supported |= {name: None for name, value in settings.values.items() if value and name not in _UNDERSTOOD}
    supported |= {} if start in _STARTS_THAT_KEEP_THE_BASE else {"init_lora_weights": None}
    settings.refuse_other_than(supported, "merge the adapters with PEFT's merge_and_unload, and load that model")


def _scale(settings: Settings, path: str, rank: int) -> float:
    def of_this_layer(name: str, patterns: Settings, kind: Any) -> Any:
        try:
            found = next((each for each in patterns.values if re.match(rf"(.*\.)?({each})$", path)), None)
        except re.error as error:
            raise ArgumentError(f"{patterns.path[:-1]} has a key that is no regular expression ({error})") from None
        return settings.get(name, kind, 8) if found is None else patterns.need(found, kind)

    if (stated := of_this_layer("r", settings.section("rank_pattern"), SIZE)) != rank:
        raise ArgumentError(f"the adapter of {path} has rank {rank}, and {CONFIG} says {stated}")
    alpha = of_this_layer("lora_alpha", settings.section("alpha_pattern"), NUMBER)
    return float(alpha / (math.sqrt(rank) if settings.get("use_rslora", FLAG) else rank))
