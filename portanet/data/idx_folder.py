"""A dataset laid out as MNIST is: four IDX files in a folder."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from portanet.data.idx import read_idx
from portanet.data.labelled import LabelledImages
from portanet.data.opening import unreadable
from portanet.errors import FileAccessError, FileFormatError, MissingFileError

_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_PLACES = (".", "MNIST/raw", "raw")  # the last two are torchvision's


def read_idx_folder(folder: Path, source: str) -> LabelledImages:
    """Read the four files in `folder`, and describe them to the user as `source`."""
    train_images_path, train_labels_path, test_images_path, test_labels_path = _find_files(folder)
    train_images, train_labels = _read_examples(train_images_path, train_labels_path)
    test_images, test_labels = _read_examples(test_images_path, test_labels_path)
    if train_images.shape[1:] != test_images.shape[1:]:
        raise FileFormatError(
            f"{train_images_path} holds images of {train_images.shape[1:]} pixels but {test_images_path.name} of "
            f"{test_images.shape[1:]}; use four files from the same dataset"
        )
    return LabelledImages(train_images, train_labels, test_images, test_labels, source)


def _read_examples(images_path: Path, labels_path: Path) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    images, labels = read_idx(images_path, rank=3), read_idx(labels_path, rank=1)
    if len(images) != len(labels):
        raise FileFormatError(
            f"{images_path} holds {len(images):,} images but {labels_path.name} holds {len(labels):,} labels; "
            "use four files from the same dataset"
        )
    return images, labels.astype(np.int64)


def _find_files(folder: Path) -> list[Path]:
    """The files in the order of `_NAMES`. They all come from one place, so that two datasets never mix."""
    try:
        exists, is_folder = folder.exists(), folder.is_dir()
        found = {place: _files_in(folder / place) for place in _PLACES}
    except OSError as error:
        raise unreadable(folder, error) from error
    if not exists:
        raise MissingFileError(f"the data folder {folder} does not exist; give the folder that holds the IDX files")
    if not is_folder:
        raise FileAccessError(f"{folder} is a file, not a folder; give the folder that holds the four IDX files")
    fullest = max(_PLACES, key=lambda place: len(found[place]))
    if missing := [name for name in _NAMES if name not in found[fullest]]:
        raise MissingFileError(
            f"{folder / fullest} has no {', '.join(missing)}; give a folder with all four IDX files, gzipped or not"
        )
    return [found[fullest][name] for name in _NAMES]


def _files_in(place: Path) -> dict[str, Path]:
    return {name: path for name in _NAMES if (path := _find_file(place, name))}


def _find_file(place: Path, name: str) -> Path | None:
    # The published archives record the dotted name, and some unpackers restore it.
    dotted = name.replace("-idx", ".idx")
    candidates = (place / spelling for spelling in (name, dotted, f"{name}.gz", f"{dotted}.gz"))
    return next((path for path in candidates if path.is_file()), None)
