"""Opens a GGUF file, on disk or on the Hugging Face hub, whole or in parts. Its tensors are read as they are used."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portanet.errors import FileAccessError, FileFormatError, MissingFileError
from portanet.files.kinds import START_BYTES, kind_of
from portanet.models.repository import Repository, hub_package

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_ON_THE_HUB = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)/(?P<folder>(?:[^./\\][^/\\]*/)*)(?P<file>[^/\\]+)")
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-\d{5}(?P<suffix>\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class GgufTensor:
    """A tensor that is still in its file."""

    name: str
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of ggml's."""
    type: str
    """GGML's name in lower case, such as "f16" or "q4_k"."""
    path: Path
    offset: int
    row_bytes: int

    @property
    def row_count(self) -> int:
        """A row runs along the last axis, so a vector is one."""
        return prod(self.shape[:-1])

    def read(self, rows: slice) -> NDArray[np.uint8]:
        """The stored bytes of some rows, as a new array of shape (rows, `row_bytes`)."""
        chosen = range(self.row_count)[rows]
        array = np.empty((len(chosen), self.row_bytes), np.uint8)
        runs = [(chosen.start, array.reshape(-1))] if chosen.step == 1 else zip(chosen, array, strict=True)
        with _reading(self.path), self.path.open("rb") as file:  # mapped pages would count as resident memory
            for row, run in runs:
                file.seek(self.offset + row * self.row_bytes)
                if file.readinto(run.data) != run.size:
                    raise FileFormatError(f"{self.path} has shrunk since it was opened; load it again")
        return array


@dataclass(frozen=True, eq=False, repr=False)
class GgufFile:
    name: str
    """As the user gave it."""
    path: Path
    """Of the first part, if there are several."""
    metadata: Mapping[str, Any]
    """Its lists are shared by all who open the file, so copy one to change it."""
    tensors: Mapping[str, GgufTensor]

    def __str__(self) -> str:
        return self.name


class _Stamp(NamedTuple):
    """A file, and what changes when it is written or replaced."""

    name: str
    path: Path
    size: int
    changes: tuple[int, ...]


class _Part(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def is_gguf(source: str | os.PathLike[str]) -> bool:
    """By its name, or else by its first bytes, since Ollama's files have no suffix."""
    name = os.fspath(source)
    if name.lower().endswith(".gguf"):
        return True
    if not os.path.isfile(name):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
        return False
    with _reading(name), Path(name).open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def open_gguf(source: str | os.PathLike[str], revision: str | None = None) -> GgufFile:
    """`source` is a path, or else `owner/repository/file.gguf` on the hub. Of several parts, it names the first."""
    hub_package("gguf")  # before a long download
    name = os.fspath(source)
    file, find = os.path.basename(name), _finder(source, revision)  # noqa: PTH119  (a Path would tidy the name)
    stamp = find(file, "check the name")
    first = _first_part(stamp)
    later = tuple(
        find(each, f"it is a part of {name}, and all the parts must be in one folder")
        for each in _names_of_later_parts(name, file, first.metadata)
    )
    tensors: dict[str, GgufTensor] = {}
    for part in (first, *_later_parts(later)):
        for tensor in part.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise FileFormatError(f"{name} is damaged (it holds {tensor.name!r:.80} twice); use another copy")
    if later and (stated := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise FileFormatError(
            f"the parts of {name} hold {len(tensors)} tensors, not {stated!r:.20}; fetch them all from one place"
        )
    return GgufFile(name, stamp.path, MappingProxyType(first.metadata), MappingProxyType(tensors))


def _finder(source: str | os.PathLike[str], revision: str | None) -> Callable[[str, str], _Stamp]:
    """A function from the name of a file in `source`'s folder, and the remedy if there is none, to that file."""
    name = os.fspath(source)
    folder = name.removesuffix(os.path.basename(name))  # noqa: PTH119
    remote = None if isinstance(source, os.PathLike) or os.path.lexists(name) else _ON_THE_HUB.fullmatch(name)
    repository = Repository(remote["repository"], revision, remote["folder"]) if remote else None

    def find(file: str, remedy: str) -> _Stamp:
        if repository is None:
            if not os.path.lexists(path := Path(folder, file)):
                raise MissingFileError(f"there is no file {folder}{file}; {remedy}")
        elif found := repository.find(file):
            path = found
        else:
            raise repository.lacking(f"{folder}{file}".removeprefix(f"{repository}/"), remedy)
        with _reading(folder + file):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise FileFormatError(f"{folder}{file} is {what}; give the path of a GGUF file")
        changes = (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        return _Stamp(folder + file, path.absolute(), status.st_size, changes)

    return find


def _names_of_later_parts(name: str, file: str, metadata: Mapping[str, Any]) -> Iterator[str]:
    """As llama-gguf-split writes them."""
    count = metadata.get("split.count", 1)
    if not isinstance(count, int):
        raise FileFormatError(f"{name} is damaged (its split.count is {count!r:.20}); use another copy")
    if count <= 1:
        return
    if not (named := _PART.fullmatch(file)):
        raise FileFormatError(
            f"{name} is one of {count} parts; give them names from NAME-00001-of-{count:05}.gguf up, and load the first"
        )
    names = (f"{named['stem']}-{number:05}-of-{count:05}{named['suffix']}" for number in range(1, count + 1))
    first = next(names)
    if metadata.get("split.no", 0) != 0:
        raise FileFormatError(f"{name} is not the first of its {count} parts; load {first}")
    yield from names


# A model's file is opened for its weights and again for its tokenizer.
@lru_cache(maxsize=1)
def _first_part(stamp: _Stamp) -> _Part:
    return _read_part(stamp)


@lru_cache(maxsize=1)
def _later_parts(stamps: tuple[_Stamp, ...]) -> list[_Part]:
    parts = [_read_part(stamp) for stamp in stamps]
    for number, (stamp, part) in enumerate(zip(stamps, parts, strict=True), start=1):
        if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (number, len(parts) + 1):
            raise FileFormatError(f"{stamp.name} is not the part that its name says; fetch it again")
    return parts


def _read_part(stamp: _Stamp) -> _Part:
    from portanet.models.gguf.header import read_header

    try:
        with _reading(stamp.name):
            with stamp.path.open("rb") as file:
                _check_start(file.read(START_BYTES))
            metadata, entries = read_header(stamp.path)
    except FileFormatError as error:
        raise FileFormatError(f"{stamp.name} {error}") from None
    tensors = [GgufTensor(path=stamp.path, **entry._asdict()) for entry in entries]
    needed = max((each.offset + each.row_count * each.row_bytes for each in tensors), default=0)
    if needed > stamp.size:
        raise FileFormatError(
            f"{stamp.name} is truncated: it has {stamp.size:,} bytes, and its tensors need {needed:,}; fetch or copy "
            "it again"
        )
    return _Part(metadata, tensors)


def _check_start(start: bytes) -> None:
    if not start:
        raise FileFormatError("is empty; fetch or copy it again")
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        if kind := kind_of(start):
            raise FileFormatError(f"is {kind}, not a GGUF file; get the model in that format")
        raise FileFormatError(
            "is not a GGUF file, since it does not begin with GGUF; check the path, or fetch it again"
        )
    if len(start) < 8:
        raise FileFormatError(f"is truncated: it has only {len(start)} bytes; fetch or copy it again")
    if int.from_bytes(start[4:8], "big") in (1, *_VERSIONS):
        raise FileFormatError("is big-endian, which is not supported; use a little-endian copy")
    if (version := int.from_bytes(start[4:8], "little")) not in _VERSIONS:
        raise FileFormatError(f"is GGUF version {version}, which is not supported; use a copy in version 2 or 3")


@contextmanager
def _reading(name: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileAccessError(f"cannot read {name}: {error.strerror}") from None
