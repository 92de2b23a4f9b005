"""A dataset laid out as MNIST is: four IDX files in a folder, or only the two to train on."""

from pathlib import Path

from portanet.data.idx import read_idx
from portanet.data.labelled import Examples, LabelledImages, assemble
from portanet.errors import FileFormatError, MissingFileError

_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_PLACES = (".", "MNIST/raw", "raw")  # the last two are torchvision's


def has_idx_files(folder: Path) -> bool:
    return any(_files_in(folder / place) for place in _PLACES)


def read_idx_folder(folder: Path, source: str) -> LabelledImages:
    """Read the files in `folder`, and describe them to the user as `source`."""
    paths = _find_files(folder)
    return assemble(_read_examples(*paths[:2]), _read_examples(*paths[2:]) if paths[2:] else None, source)


def _read_examples(images_path: Path, labels_path: Path) -> Examples:
    images, labels = read_idx(images_path, rank=3), read_idx(labels_path, rank=1)
    if len(images) != len(labels):
        raise FileFormatError(
            f"{images_path} holds {len(images):,} images but {labels_path.name} holds {len(labels):,} labels; "
            "use four files from the same dataset"
        )
    return Examples(images, list(map(str, labels.tolist())), str(images_path))


def _find_files(folder: Path) -> list[Path]:
    """The files in the order of `_NAMES`. They all come from one place, so that two datasets never mix."""
    found = {place: _files_in(folder / place) for place in _PLACES}
    fullest = max(_PLACES, key=lambda place: len(found[place]))
    needed = _NAMES[:2] if found[fullest].keys().isdisjoint(_NAMES[2:]) else _NAMES
    if missing := [name for name in needed if name not in found[fullest]]:
        raise MissingFileError(
            f"{folder / fullest} has no {', '.join(missing)}; give a folder with all four IDX files, gzipped or not"
        )
    return [found[fullest][name] for name in needed]


def _files_in(place: Path) -> dict[str, Path]:
    return {name: path for name in _NAMES if (path := _find_file(place, name))}


def _find_file(place: Path, name: str) -> Path | None:
    # The published archives record the dotted name, and some unpackers restore it.
    stems = (name, name.replace("t10k", "test"))
    spellings = [
        stem.replace("-idx", joint) + end for stem in stems for end in ("", ".gz") for joint in ("-idx", ".idx")
    ]
    return next((place / spelling for spelling in spellings if (place / spelling).is_file()), None)
