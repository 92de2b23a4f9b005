"""The layout of a saved `ImageClassifier`, which docs/cli.md describes.

Every release reads the files of all earlier ones, and tests/ keeps one of each version. A reader ignores keys that it
does not know, so `VERSION` rises only for a change that an older reader would get wrong.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import portanet as pn
from portanet.errors import FileFormatError
from portanet.files.versions import require_readable
from portanet.models.architectures import ALL_ARCHITECTURES

KIND = "portanet.image_classifier"
VERSION = 1
_SLOTS = ("param", "compute", "stable", "optimizer")


@dataclass(frozen=True)
class Contents:
    """`arguments` are those of `ImageClassifier`, and `weights` is its network's state."""

    arguments: Mapping[str, Any]
    precision: pn.Precision
    weights: Mapping[str, Any]


def to_dict(contents: Contents) -> dict[str, Any]:
    given = contents.arguments
    return {
        "kind": KIND,
        "version": VERSION,
        "architecture": {"name": given["architecture"], "settings": given["settings"]},
        "input": {
            "size": list(given["image_size"]),
            **{key: given[key] for key in ("channels", "style", "mean", "std")},
        },
        "classes": list(given["classes"]),
        "precision": contents.precision.as_dict(),
        # As arrays they load into host memory, so even a device that lacks their dtype can take them.
        "weights": {name: tensor.numpy() for name, tensor in contents.weights.items()},
    }


def read(path: str | os.PathLike[str]) -> Contents:
    saved = pn.load(path)
    match saved:
        case {"kind": str(kind), "version": int(version)} if kind == KIND:
            require_readable(version, VERSION, f"{path} is a classifier of")
            return _read_version_1(saved, path)
    raise FileFormatError(
        f"{path} does not hold an image classifier; give a file that `portanet train mnist` or `train images` saved"
    )


def _read_version_1(saved: Mapping[str, Any], path: str | os.PathLike[str]) -> Contents:
    match saved:
        case {"architecture": {"name": str(name)}} if name not in ALL_ARCHITECTURES:
            raise FileFormatError(f"{path} holds a {name!r} model, which this portanet cannot build; upgrade portanet")
        case {
            "architecture": {"name": str(name), "settings": dict(settings)},
            "input": {
                "size": [int(height), int(width)],
                "mean": float() | [*_] as mean,
                "std": float() | [*_] as std,
            },
            "classes": list(classes),
            "precision": dict(slots),
            "weights": dict(weights),
        } if slots.keys() >= set(_SLOTS):
            arguments = {"architecture": name, "settings": settings, "classes": classes}
            inputs = {"image_size": (height, width), "mean": mean, "std": std}
            inputs |= {key: saved["input"].get(key, usual) for key, usual in [("channels", 1), ("style", "digit")]}
            return Contents(arguments | inputs, _runnable_precision(slots), weights)
    raise FileFormatError(f"{path} is an incomplete classifier; train it again, or use another copy")


def _runnable_precision(slots: Mapping[str, str]) -> pn.Precision:
    """The saved precision, but with float32 for float64 on a device that has none."""
    stand_ins = {} if pn.asarray(0).device.info.float64 else {"float64": "float32"}
    return pn.Precision(**{slot: stand_ins.get(slots[slot], slots[slot]) for slot in _SLOTS})
