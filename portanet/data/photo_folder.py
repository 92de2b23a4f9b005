"""A folder of photos for each class, listed and checked but left on the disk."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from portanet.data.class_folders import list_class_folders, unwrapped
from portanet.data.labelled import held_out, numbered
from portanet.data.opening import as_path, explaining_refusals
from portanet.data.picture import check_header
from portanet.errors import FileFormatError, MissingFileError, PortanetError

_BYTES_SUMMED = 1 << 14  # of each file; summing them whole would read the whole dataset before every resumed run
_OTHERS_NAMED = 3


class Photos(NamedTuple):
    """The path of each photo, and its class's number."""

    paths: NDArray[np.object_]
    labels: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class PhotoFolder:
    """The sets and the classes that `load_images` would give. `checksums` has a row that stands for each file."""

    train: Photos
    test: Photos
    classes: tuple[str, ...]
    source: str
    checksums: NDArray[np.int64]


def list_photos(given: Path) -> PhotoFolder:
    """Every photo's header is read, so a file that is no picture, or of a format that is not read, is refused now."""
    given = as_path(given)
    with explaining_refusals(given):
        if not given.exists():
            raise MissingFileError(f"{given} does not exist; check the path")
        for folder in unwrapped(given) if given.is_dir() else ():
            if listed := list_class_folders(folder):
                return _split(folder, [each for each in listed if each])
    raise FileFormatError(
        f"--from fine-tunes on photos, and {given} does not hold a folder of them for each of two or more classes; "
        "give a folder that does, or leave out --from"
    )


def _split(folder: Path, sets: list[dict[str, list[Path]]]) -> PhotoFolder:
    classes, labels = numbered([[name for name, paths in each.items() for _ in paths] for each in sets])
    paths = [np.array([str(path) for paths in each.values() for path in paths], object) for each in sets]
    source = f"the photos in {folder}"
    if len(sets) == 1:
        held = held_out(labels[0], str(folder))
        paths, labels = [paths[0][~held], paths[0][held]], [labels[0][~held], labels[0][held]]
        source += ", with a fifth held out"
    train, test = map(Photos, paths, labels)
    return PhotoFolder(train, test, classes, source, _checked(np.concatenate(paths)))


def _checked(paths: NDArray[np.object_]) -> NDArray[np.int64]:
    """Each file's length, and a checksum of its start."""
    checksums, problems = np.zeros((len(paths), 2), np.int64), {}
    for row, path in zip(checksums, map(Path, paths), strict=True):
        try:
            check_header(path)
            with path.open("rb") as file:
                row[:] = os.fstat(file.fileno()).st_size, zlib.crc32(file.read(_BYTES_SUMMED))
        except PortanetError as error:
            problems[str(path)] = str(error)
    if problems:
        first, *others = problems
        named = ", ".join(others[:_OTHERS_NAMED]) + ", ..." * (len(others) > _OTHERS_NAMED)
        raise FileFormatError(problems[first] + (f". {len(others):,} more cannot be read: {named}" if others else ""))
    return checksums
