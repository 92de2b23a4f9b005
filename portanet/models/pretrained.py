"""From a published config and weights to a model. The quirks of each family's files stand here, not in the models."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any, TypeVar

import portanet as pn
from portanet import nn
from portanet.errors import ArgumentError, FileFormatError
from portanet.models.gpt2 import GPT2, GPT2Config
from portanet.models.language import LanguageModel
from portanet.models.llama import Llama, LlamaConfig
from portanet.models.repository import Repository
from portanet.models.resnet import ResNet, ResNetConfig
from portanet.models.weights import Stored, checksum, list_weights, load_weights, sample

Settings = Mapping[str, Any]
C = TypeVar("C", GPT2Config, LlamaConfig)

_RESNETS = {
    "resnet18": ResNetConfig(blocks=(2, 2, 2, 2)),
    "resnet34": ResNetConfig(blocks=(3, 4, 6, 3)),
    "resnet50": ResNetConfig(blocks=(3, 4, 6, 3), bottleneck=True),
    "resnet101": ResNetConfig(blocks=(3, 4, 23, 3), bottleneck=True),
    "resnet152": ResNetConfig(blocks=(3, 8, 36, 3), bottleneck=True),
}
_PREFIX = re.compile(r"^(transformer|model)\.")  # there, or not, as the model was saved with its head or without
_NOT_A_WEIGHT = re.compile(r"\.attn\.(masked_)?bias$|\.rotary_emb\.inv_freq$")  # causal masks, and a table of angles
_STORED_AS_IN_BY_OUT = re.compile(r"\.c_(attn|proj|fc)\.weight$")  # GPT-2's linear layers


def from_pretrained(
    name_or_folder: str | os.PathLike[str], precision: pn.Precision | str = "f32", *, revision: str | None = None
) -> Any:
    """A `GPT2`, a `Llama` or a `ResNet`, in eval mode and on the default device. Calling it gives logits.

    A name that is not a folder is fetched from the Hugging Face hub, at `revision`, which needs the `hub` extra. No
    code from the model is run. An architecture or an option that portanet does not compute is refused by name.
    """
    repository = Repository(name_or_folder, revision)
    settings = repository.settings("config.json")
    with pn.use_precision(precision):
        try:
            model = _load(repository, settings)
        except (ArgumentError, FileFormatError) as error:
            raise FileFormatError(f"cannot load {repository}: {error}") from None
    pn.empty_cache()
    return model.eval()


def published_checksum(name_or_folder: str) -> str:
    """Tells one set of weights from another, however they are sharded, by a sample of each."""
    return checksum(sample(_weights(Repository(name_or_folder))))


def _weights(repository: Repository) -> dict[str, Stored]:
    stored = list_weights(repository)
    return {_PREFIX.sub("", key): each for key, each in stored.items() if not _NOT_A_WEIGHT.search(key)}


def _load(repository: Repository, settings: Settings) -> nn.Module:
    build, config = _read_config(settings)  # first, so that nothing large is fetched for a model that is refused
    weights = _weights(repository)
    if getattr(config, "tie_word_embeddings", False) and (head := weights.pop("lm_head.weight", None)):
        weights.setdefault("wte.weight" if build is GPT2 else "embed_tokens.weight", head)  # either may be the one kept
    for name in ("n_layer", "num_hidden_layers"):  # before the time and the memory are spent on building them
        if (layers := getattr(config, name, 0)) > len(weights):
            raise FileFormatError(f"its weights do not fit its config: {name} is {layers}, for {len(weights)} tensors")
    model: nn.Module = nn.utils.skip_init(build, config)
    load_weights(model, weights, lambda name: bool(_STORED_AS_IN_BY_OUT.search(name)))
    if isinstance(model, LanguageModel):
        generation = repository.settings("generation_config.json", required=False)
        ends = generation.get("eos_token_id", settings.get("eos_token_id"))
        model.end_tokens = tuple(end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int))
    return model


def _read_config(settings: Settings) -> tuple[Any, Any]:
    _refuse_other_than(settings, quantization_config=None, auto_map=None)
    match settings:
        case {"model_type": "gpt2"}:
            return GPT2, _gpt2_config(settings)
        case {"model_type": "llama"}:
            return Llama, _llama_config(settings)
        case {"architecture": str(name)} if name in _RESNETS:
            return ResNet, _resnet_config(_RESNETS[name], settings)
    name = settings.get("model_type") or settings.get("architecture") or "not named in config.json, and"
    raise FileFormatError(
        f"the architecture {name} is not supported; use gpt2 or llama as transformers saves them, or "
        f"{', '.join(_RESNETS)} as timm does"
    )


def _gpt2_config(settings: Settings) -> GPT2Config:
    _refuse_other_heads(settings, "GPT2LMHeadModel", "GPT2Model")
    _refuse_other_than(
        settings,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        add_cross_attention=False,
        pruned_heads={},
    )
    return _filled(GPT2Config, settings)


def _llama_config(settings: Settings) -> LlamaConfig:
    _refuse_other_heads(settings, "LlamaForCausalLM", "LlamaModel")
    # Older files have rope_theta at the top, and the rest under rope_scaling.
    for key in ("rope_parameters", "rope_scaling"):
        rope = _section(settings, key)
        _refuse_other_than(rope, f"{key}.", rope_type="default", type="default", partial_rotary_factor=1)
        settings = {**settings, **{name: rope[name] for name in rope.keys() & {"rope_theta"}}}
    _refuse_other_than(settings, rope_interleaved=False, partial_rotary_factor=1, sliding_window=None)
    return _filled(LlamaConfig, settings)


def _resnet_config(usual: ResNetConfig, settings: Settings) -> ResNetConfig:
    photos = _section(settings, "pretrained_cfg")
    _refuse_other_than(settings, model_args={}, global_pool="avg")
    _refuse_other_than(photos, "pretrained_cfg.", crop_mode="center")
    stated = {name: getattr(usual, name) for name in ("num_classes", "crop_pct", "interpolation", "mean", "std")}
    match stated | {"input_size": [3, *usual.image_size], "label_names": []} | dict(photos) | dict(settings):
        case {
            "num_classes": int(classes),
            "label_names": list(names),
            "input_size": [3, int(height), int(width)],
            "crop_pct": int() | float() as share,
            "interpolation": str(method),
            "mean": [_, _, _] as mean,
            "std": [_, _, _] as std,
        } if classes >= 0 and len(names) in (0, classes) and all(isinstance(x, int | float) for x in (*mean, *std)):
            return dataclasses.replace(
                usual,
                num_classes=classes,
                class_names=tuple(map(str, names)) or _usual_names(classes),
                image_size=(height, width),
                crop_pct=share,
                interpolation=method,
                mean=tuple(mean),
                std=tuple(std),
            )
    raise FileFormatError(
        "its num_classes, label_names, input_size, crop_pct, interpolation, mean and std do not describe a classifier "
        "of red, green and blue photos"
    )


def _usual_names(classes: int) -> tuple[str, ...]:
    """timm's configs leave out the names of ImageNet's 1,000 classes. Other nameless classes get their numbers."""
    imagenet = (resources.files(__package__) / "imagenet" / "classes.txt").read_text(encoding="utf-8").splitlines()
    return tuple(imagenet if classes == len(imagenet) else map(str, range(classes)))


def _filled(kind: type[C], settings: Settings) -> C:
    """A config with the settings that it has fields for."""
    given = {}
    for field in dataclasses.fields(kind):
        if (value := settings.get(field.name)) is not None:
            expected: Any = int | float if field.type is float else field.type
            if not isinstance(value, expected) or (field.type in (int, int | None) and value < 1):
                raise FileFormatError(f"{field.name} cannot be {json.dumps(value)}")
            given[field.name] = value
    return kind(**given)


def _section(settings: Settings, key: str) -> Settings:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise FileFormatError(f"{key} cannot be {json.dumps(section)}")
    return section


def _refuse_other_than(settings: Settings, section: str = "", /, **supported: object) -> None:
    for name, usual in supported.items():
        if settings.get(name) not in (None, usual):
            raise FileFormatError(
                f"the option {section}{name}={json.dumps(settings[name])} is not supported; use a model without it"
            )


def _refuse_other_heads(settings: Settings, *supported: str) -> None:
    names = settings.get("architectures") or []
    for name in names if isinstance(names, list) else [names]:
        if name not in supported:
            raise FileFormatError(f"the architecture {name} is not supported; use a {supported[0]}")
