"""Writes and reads safetensors files."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from portanet.core.placement import DeviceLike, as_device
from portanet.core.trace import forbid
from portanet.core.transfer import upload
from portanet.errors import DTypeError, FileAccessError, FileFormatError, MissingFileError, PortanetError
from portanet.files.atomic import replacing
from portanet.files.structure import put_together, take_apart

FORMAT_VERSION = 1
_VERSION, _OUTLINE, _CHECKSUM = "portanet.format", "portanet.outline", "portanet.crc32"


def save(obj: object, path: str | os.PathLike[str]) -> None:
    """Write tensors and plain values, nested in dicts, lists and tuples, as a safetensors file.

    A flat dict of tensors is one that any safetensors reader opens. If saving fails, the old file is left as it was.
    """
    forbid("saving", "return the tensors, and save them outside the function")
    path = _as_path("save(obj, path)", path)
    outline, arrays = take_apart(obj)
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
    start = _first_bytes(path)
    where = as_device(device)
    checksums: dict[str, int] = {}
    try:
        with safetensors.safe_open(path, "numpy") as file:

            def read(name: str) -> NDArray[Any]:
                array: NDArray[Any] = file.get_tensor(name)
                checksums[name] = _checksum(name, array)
                return array

            metadata = file.metadata() or {}
            if metadata.keys().isdisjoint({_VERSION, _OUTLINE, _CHECKSUM}):
                return {name: upload(file.get_tensor(name), where) for name in file.offset_keys()}
            if int(metadata[_VERSION]) > FORMAT_VERSION:
                raise FileFormatError(
                    f"load: {path} has format version {metadata[_VERSION]}, and this portanet reads up to "
                    f"{FORMAT_VERSION}; upgrade portanet"
                )
            obj = put_together(json.loads(metadata[_OUTLINE]), read, lambda array: upload(array, where))
            if _total(metadata[_OUTLINE], checksums) != metadata[_CHECKSUM]:
                raise ValueError("its contents do not match its checksum")
            return obj
    except PortanetError:
        raise
    except (safetensors.SafetensorError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        if start.startswith((b"PK\x03\x04", b"\x80")) and start[8:9] != b"{":
            raise FileFormatError(
                f"load: {path} is a pickle or a zip archive, as torch.save writes, and loading it could run code; "
                "save it again as safetensors"
            ) from None
        raise FileFormatError(
            f"load: {path} is damaged, or is not a safetensors file of portanet's dtypes ({error}); use another copy"
        ) from None


def _as_path(call: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"{call}: the path is a {type(path).__name__}; pass a string or a pathlib.Path")
    return Path(path)


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(9)
    except FileNotFoundError:
        raise MissingFileError(f"load: there is no file {path}; check the path") from None
    except OSError as error:
        raise FileAccessError(f"load: cannot read {path}: {error.strerror}") from None


def _checksum(name: str, array: NDArray[Any]) -> int:
    header = json.dumps([name, array.dtype.name, array.shape]).encode()
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(header))


def _total(outline: str, checksums: dict[str, int]) -> str:
    return f"{zlib.crc32((outline + json.dumps(sorted(checksums.values()))).encode()):08x}"
