"""From a published `config.json` to a model's class and config, as transformers and timm read it.

A setting that changes their result is either followed or in one of the tables here and in
`llama_configs.py`, which give the only value that portanet computes. The rest, such as `use_cache` and
`pretraining_tp`, change no result there either.
"""

import dataclasses
from collections.abc import Mapping
from importlib import resources
from typing import Any

from portanet.errors import FileFormatError
from portanet.models.gpt2 import GPT2, GPT2Config
from portanet.models.llama import FULL, Llama
from portanet.models.llama_configs import FAMILIES, read_llama_config
from portanet.models.resnet import ResNet, ResNetConfig
from portanet.models.settings import NUMBER, POSITIVE, SIZE, TEXT, WHOLE, Kind, Settings, filled, list_of, row_of

_ANY_MODEL = dict.fromkeys(["quantization_config", "auto_map", "configuration_files"]) | {
    "transformers_weights": "model.safetensors"
}
_LANGUAGE_MODEL: dict[str, Any] = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "attention_chunk_size": None,
    "kv_sharing_modes": None,
    "per_layer_config": {},
    "pruned_heads": {},
}
_GPT2 = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
_TIMM = {"global_pool": "avg", "crop_mode": "center", "label_offset": 0, "custom_load": False}
_TIMM_ARGUMENTS = {"global_pool": "avg", "in_chans": 3, "output_stride": 32, "drop_rate": 0, "drop_path_rate": 0}

_GPT2_ALIASES = {
    "n_embd": "hidden_size",
    "n_positions": "max_position_embeddings",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
}
_RESNETS = {
    "resnet18": ResNetConfig(blocks=(2, 2, 2, 2)),
    "resnet34": ResNetConfig(blocks=(3, 4, 6, 3)),
    "resnet50": ResNetConfig(blocks=(3, 4, 6, 3), bottleneck=True),
    "resnet101": ResNetConfig(blocks=(3, 4, 23, 3), bottleneck=True),
    "resnet152": ResNetConfig(blocks=(3, 8, 36, 3), bottleneck=True),
}
_PHOTO_SHAPE = row_of("[3, height, width]", Kind("3", lambda channels: channels == 3), SIZE, SIZE)
_NAMES = Kind("a list, or an object with numbers for keys", lambda value: isinstance(value, list | dict))


def read_config(values: Mapping[str, Any]) -> tuple[Any, Any]:
    settings = Settings(values)
    settings.refuse_other_than(_ANY_MODEL)
    match values:
        case {"model_type": "gpt2"}:
            return GPT2, _gpt2_config(settings)
        case {"model_type": str(model_type)} if model_type in FAMILIES:
            name = FAMILIES[model_type].name
            _require_a_plain_decoder(settings, f"{name}ForCausalLM", f"{name}Model", f"{name}TextModel")
            return Llama, read_llama_config(model_type, settings)
        case {"model_type": "gemma3"}:  # which also sees pictures
            _require_a_plain_decoder(settings, "Gemma3ForConditionalGeneration", "Gemma3ForCausalLM", "Gemma3Model")
            _require_a_plain_decoder(text := settings.section("text_config"), "Gemma3ForCausalLM")
            return Llama, read_llama_config("gemma3_text", text)
        case {"architecture": str(name)} if name in _RESNETS:
            return ResNet, _resnet_config(_RESNETS[name], settings)
    name = values.get("architecture") or values.get("model_type") or "is not named in config.json, and so"
    raise FileFormatError(
        f"the architecture {name} is not supported; use gpt2, {', '.join(FAMILIES)} as transformers saves them, or "
        f"{', '.join(_RESNETS)} as timm does. Other kinds of model run with their own library on the PyTorch device "
        "(portanet-torch)"
    )


def _gpt2_config(settings: Settings) -> GPT2Config:
    _require_a_plain_decoder(settings, "GPT2LMHeadModel", "GPT2Model")
    layers = settings.get("layer_types", list_of(TEXT), [])
    settings.refuse_other_than(_GPT2 | {"sliding_window": None, "layer_types": [FULL] * len(layers)})
    aliased = {name: settings.get(alias, SIZE) for name, alias in _GPT2_ALIASES.items()}
    return filled(GPT2Config, settings, [field.name for field in dataclasses.fields(GPT2Config)], aliased)


def _require_a_plain_decoder(settings: Settings, *classes: str) -> None:
    names = settings.values.get("architectures") or []
    for name in names if isinstance(names, list) else [names]:
        if name not in classes:
            raise FileFormatError(f"the architecture {name} is not supported; use a {classes[0]}")
    settings.refuse_other_than(_LANGUAGE_MODEL)


def _resnet_config(usual: ResNetConfig, settings: Settings) -> ResNetConfig:
    # Older files have everything at the top.
    photos = settings.section("pretrained_cfg") if "pretrained_cfg" in settings.values else settings
    settings.refuse_other_than(_TIMM)
    photos.refuse_other_than(_TIMM)
    classes = settings.get("num_classes", WHOLE, photos.get("num_classes", WHOLE, usual.num_classes))
    arguments = settings.section("model_args")  # all go to the model's constructor, so none can be passed over
    arguments.refuse_other_than(dict.fromkeys(arguments.values) | _TIMM_ARGUMENTS | {"num_classes": classes})
    size = photos.get("input_size", _PHOTO_SHAPE, [3, *usual.image_size])
    return dataclasses.replace(
        usual,
        num_classes=classes,
        class_names=_class_names(settings, classes) or _class_names(photos, classes) or _usual_names(classes),
        image_size=tuple(size[1:]),
        crop_pct=photos.get("crop_pct", POSITIVE, usual.crop_pct),
        interpolation=photos.get("interpolation", TEXT, "bicubic"),
        mean=tuple(photos.get("mean", row_of("three numbers", *[NUMBER] * 3), usual.mean)),
        std=tuple(photos.get("std", row_of("three positive numbers", *[POSITIVE] * 3), usual.std)),
    )


def _class_names(settings: Settings, classes: int) -> tuple[str, ...]:
    """They come as a list, or by number with gaps allowed."""
    key = "label_names" if settings.values.get("label_names") else "labels"
    names = settings.get(key, _NAMES)
    if not names:
        return ()
    if isinstance(names, list) and len(names) == classes:
        return tuple(map(str, names))
    if isinstance(names, dict) and names.keys() <= set(numbers := list(map(str, range(classes)))):
        return tuple(str(names.get(number, number)) for number in numbers)
    raise FileFormatError(f"its {len(names)} {settings.path}{key} do not fit num_classes, which is {classes}")


def _usual_names(classes: int) -> tuple[str, ...]:
    """timm's configs leave out the names of ImageNet's 1,000 classes. Other nameless classes get their numbers."""
    imagenet = (resources.files(__package__) / "imagenet" / "classes.txt").read_text(encoding="utf-8").splitlines()
    return tuple(imagenet if classes == len(imagenet) else map(str, range(classes)))
