"""Finds the model of pictures that a command's argument names."""

import os
import re

from portanet.errors import ArgumentError
from portanet.models.pretrained import from_pretrained
from portanet.models.resnet import ResNet


def names_a_pretrained_model(name: str) -> bool:
    """A folder, or owner/name. A file's name that was mistyped should not go to the hub."""
    is_like_a_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.endswith(".safetensors")
    return os.path.isdir(name) or bool(is_like_a_hub_name and not os.path.exists(name))  # noqa: PTH110, PTH112


def load_resnet(name: str, *, remedy: str) -> ResNet:
    """`remedy` is for one who named a language model."""
    model = from_pretrained(name)
    if not isinstance(model, ResNet):
        raise ArgumentError(f"{name} is a language model, and labels no pictures; {remedy}")
    return model
