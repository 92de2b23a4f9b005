"""A dataset of pictures, with a folder for each class."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from portanet.data.labelled import Examples, LabelledImages, assemble, natural_order
from portanet.data.opening import unreadable
from portanet.data.picture import read_colour
from portanet.errors import FileFormatError

_LONGEST_SIDE = 64  # pixels; the trainer keeps every image on the device, and its networks are small
_PICTURES_MEASURED = 64
_DEEPEST_WRAPPING = 3
_TRAINING_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
# Some of these cannot be read, and are listed so that they are refused and not passed over.
_SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".heic",
    ".avif",
    ".pgm",
    ".ppm",
}

_Pictures = dict[str, list[Path]]  # by class


def read_class_folders(folder: Path) -> LabelledImages | None:
    """Read all the pictures that `list_class_folders` finds, at one small size."""
    if not (listed := list_class_folders(folder)):
        return None
    train, test = listed
    size = _usual_size([path for paths in train.values() for path in paths])
    source = f"the pictures in {folder}, at {size[0]}×{size[1]}"
    return assemble(_read(train, size, folder), _read(test, size, folder) if test else None, source)


def list_class_folders(folder: Path) -> tuple[_Pictures, _Pictures] | None:
    """The training and any test pictures: `folder/class/picture`, or `folder/train/class/picture` and its like."""
    parts = {each.name.lower(): each for each in contents(folder) if each.is_dir()}
    splits = [[parts[name] for name in names if name in parts] for names in (_TRAINING_NAMES, _TEST_NAMES)]
    train_sets, test_sets = ([found for each in split if (found := _by_class(each))] for split in splits)
    if train_sets:
        train, test = train_sets[0], next(iter(test_sets), {})
    elif splits[0] and splits[1]:  # not the classes "train" and "test", but pictures whose labels are elsewhere
        return None
    else:
        train, test = _by_class(folder), {}
    if len(train) < 2:
        return None
    if unknown := [name for name in test if name not in train]:
        raise FileFormatError(
            f"the test pictures in {folder} have a class {unknown[0]!r} that the training pictures lack; "
            "give the folders of a class the same name"
        )
    return train, test


def unwrapped(folder: Path) -> Iterator[Path]:
    """A folder, the only one in it, and so on. Unpacking an archive often wraps a dataset in a folder more."""
    for _ in range(_DEEPEST_WRAPPING):
        yield folder
        inner = [each for each in contents(folder) if each.is_dir()]
        if len(inner) != 1:
            return
        folder = inner[0]


def contents(folder: Path) -> list[Path]:
    """What a folder holds in natural order, without what file managers and archivers leave in it."""
    return [folder / name for name in _visible([each.name for each in folder.iterdir()])]


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _visible(names: list[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".") and name != "__MACOSX"), key=natural_order)


def _by_class(folder: Path) -> _Pictures:
    found = {each.name: _pictures_under(each) for each in contents(folder) if each.is_dir()}
    return {_printable(name): paths for name, paths in found.items() if paths}


def _printable(name: str) -> str:
    """macOS decomposes accents in names, and a name from an old archive may not be UTF-8 at all."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _pictures_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise unreadable(Path(error.filename), error) from error

    paths: list[Path] = []
    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = _visible(folders)
        paths += filter(is_picture, (Path(parent, name) for name in _visible(files)))
    return paths


def _usual_size(paths: list[Path]) -> tuple[int, int]:
    """The commonest height and width, scaled down to `_LONGEST_SIDE`."""
    sample = paths[:: -(-len(paths) // _PICTURES_MEASURED)]
    (height, width), _ = Counter(read_colour(path, _LONGEST_SIDE).shape[:2] for path in sample).most_common(1)[0]
    return height, width


def _read(pictures: _Pictures, size: tuple[int, int], folder: Path) -> Examples:
    names = [name for name, paths in pictures.items() for _ in paths]
    images = np.empty((len(names), *size, 3), np.uint8)
    for image, path in zip(images, (path for paths in pictures.values() for path in paths), strict=True):
        image[...] = read_colour(path, size)
    return Examples(images, names, str(folder))
