"""Writes and reads safetensors files."""

import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from portanet.core.placement import DeviceLike, as_device
from portanet.core.tensor import Tensor
from portanet.core.trace import forbid
from portanet.core.transfer import upload
from portanet.dtypes import UnknownDTypeError
from portanet.errors import DTypeError, FileAccessError, FileFormatError, MissingFileError, PortanetError
from portanet.files.atomic import replacing
from portanet.files.diagnosis import explain
from portanet.files.opening import open_safetensors
from portanet.files.structure import flatten, unflatten
from portanet.files.versions import require_readable

FORMAT_VERSION = 1
_VERSION, _OUTLINE, _CHECKSUM = "portanet.format", "portanet.outline", "portanet.crc32"


class FileDTypeError(FileFormatError, UnknownDTypeError):
    """A file holds a dtype that NumPy has and portanet lacks. Callers catch it as a ValueError or a TypeError."""


def save(obj: object, path: str | os.PathLike[str]) -> None:
    """Write tensors and plain values, nested in dicts, lists and tuples, as a safetensors file.

    A flat dict of tensors is one that any safetensors reader opens. If saving fails, the old file is left as it was.
    """
    forbid("saving", "return the tensors, and save them outside the function")
    path = _as_path("save(obj, path)", path)
    outline, arrays = flatten(obj)
    text = json.dumps(outline, separators=(",", ":"))
    checksums = {name: _checksum(name, array) for name, array in arrays.items()}
    metadata = {_VERSION: str(FORMAT_VERSION), _OUTLINE: text, _CHECKSUM: _total(text, checksums)}
    try:
        with replacing(path) as draft:
            safetensors.numpy.save_file(arrays, draft, metadata)
    except FileNotFoundError:
        raise MissingFileError(f"save: the folder {path.parent} does not exist; create it first") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise FileAccessError(f"save: cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def load(path: str | os.PathLike[str], device: DeviceLike | None = None) -> Any:
    """What `save` wrote, or any other safetensors file as a dict, with its tensors on `device`. No code is run."""
    path = _as_path("load(path)", path)
    where = as_device(device)
    try:
        path.open("rb").close()  # safetensors does not say why it cannot
        with open_safetensors(path) as file:
            return _read(file, path, lambda array: upload(array, where))
    except FileNotFoundError:
        raise MissingFileError(f"load: there is no file {path}; check the path") from None
    except OSError as error:
        raise FileAccessError(f"load: cannot read {path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        if isinstance(error, PortanetError) and not isinstance(error, UnknownDTypeError):
            raise
        kind = FileDTypeError if isinstance(error, UnknownDTypeError) else FileFormatError
        raise kind(f"load: {path} {explain(path, error)}") from None


def _read(file: Any, path: Path, to_tensor: Callable[[NDArray[Any]], Tensor]) -> Any:
    metadata = file.metadata() or {}
    if metadata.keys().isdisjoint({_VERSION, _OUTLINE, _CHECKSUM}):
        return {name: to_tensor(file.get_tensor(name)) for name in file.offset_keys()}
    version = int(metadata[_VERSION])
    require_readable(version, FORMAT_VERSION, f"load: {path} has format")
    if version < 1:
        raise ValueError(f"there is no format version {version}")
    checksums: dict[str, int] = {}

    def read(name: str) -> NDArray[Any]:
        if name in checksums:  # a small file could otherwise fill any amount of memory
            raise ValueError(f"its outline names {name} twice")
        array: NDArray[Any] = file.get_tensor(name)
        checksums[name] = _checksum(name, array)
        return array

    obj = unflatten(json.loads(metadata[_OUTLINE]), read, to_tensor)
    if checksums.keys() != set(file.keys()) or _total(metadata[_OUTLINE], checksums) != metadata[_CHECKSUM]:
        raise ValueError("its contents do not match its checksum")
    return obj


def _as_path(call: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"{call}: the path is a {type(path).__name__}; pass a string or a pathlib.Path")
    return Path(path)


def _checksum(name: str, array: NDArray[Any]) -> int:
    header = json.dumps([name, array.dtype.name, array.shape]).encode()
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(header))


def _total(outline: str, checksums: dict[str, int]) -> str:
    return f"{zlib.crc32((outline + json.dumps(sorted(checksums.values()))).encode()):08x}"
