"""Names the kinds of weights that `from_pretrained` does not read, so that none is called damaged."""

import os
from pathlib import Path

from portanet.errors import FileFormatError, MissingFileError
from portanet.models.gguf.file import is_gguf

_BY_NAME = {
    **dict.fromkeys(["*model*.bin", "*.pt", "*.pth", "*.ckpt"], "a PyTorch pickle, which could run code"),
    "*.onnx": "an ONNX model",
    "*.h5": "an HDF5 file, as Keras saves",
    "*.msgpack": "a Flax model",
}
_REMEDY = "portanet reads weights only as safetensors beside a config.json, or as GGUF"


def refuse_other_formats(source: str | os.PathLike[str]) -> None:
    """Raise if `source` is a file or a folder of weights that would not be read. The hub's files are not listed."""
    path = Path(source)
    if not os.path.exists(source):  # noqa: PTH110  (Path.exists raises for a name that is too long)
        return
    if path.is_file() and (kind := _named_as(path)):
        raise FileFormatError(f"{path} is {kind}; {_REMEDY}")
    files = sorted(path.glob("*"))
    if not any(file.match("*.safetensors*") for file in files):
        if gguf := next(filter(is_gguf, files), None):
            raise MissingFileError(f"{path} has no model.safetensors; to load a GGUF file, name it, as in {gguf}")
        for file in files:
            if kind := _named_as(file):
                raise MissingFileError(
                    f"{path} has no model.safetensors, and {file.name} is {kind}; to load these weights, save them as "
                    "safetensors, beside a config.json"
                )


def _named_as(path: Path) -> str | None:
    return next((kind for pattern, kind in _BY_NAME.items() if path.match(pattern)), None)
