"""Finding out what kind of dataset a path holds."""

import gzip
import os
import re
from pathlib import Path

from portanet.data.class_folders import contents, is_picture, read_class_folders, unwrapped
from portanet.data.csv_images import read_csv_images
from portanet.data.idx_folder import has_idx_files, read_idx_folder
from portanet.data.labelled import LabelledImages
from portanet.data.npz import read_npz
from portanet.data.opening import as_path, explaining_refusals, open_unpacked
from portanet.errors import FileAccessError, FileFormatError, MissingFileError
from portanet.files.kinds import START_BYTES, kind_of

_TABLE_NAME = re.compile(r".*\.(csv|tsv)(\.gz)?", re.IGNORECASE)
_KINDS = (
    "give IDX files' folder, an .npz or CSV file, or a folder with a folder of pictures for each of two or more classes"
)


def load_images(path: str | os.PathLike[str]) -> LabelledImages:
    """Load labelled images. Their size, channels and classes come from the data.

    Where there is no test set, every fifth example of each class is held out as one.

    Args:
        path: An `.npz` or CSV file; or a folder that holds one, a training and a test CSV file, IDX files, or a folder
            of pictures for each class.
    """
    path = as_path(path)
    with explaining_refusals(path):
        return _read_folder(path) if path.is_dir() else _read_file(path)


def _read_file(path: Path) -> LabelledImages:
    if path.exists() and not path.is_file():
        raise FileAccessError(f"{path} is a pipe or a device; save the data as a file first")
    with open_unpacked(path) as stream:
        start = stream.read(START_BYTES)
    if start.startswith(b"PK") and start[2:4] < b"\x09":
        if isinstance(stream, gzip.GzipFile):
            raise FileFormatError(f"{path} is an archive inside a gzip file; unpack it first")
        return read_npz(path)
    if start.startswith(b"\0\0\x08"):
        raise FileAccessError(f"{path} is one IDX file; give the folder that holds it and the others")
    if kind := "a picture" if is_picture(path) else kind_of(start):
        raise FileFormatError(f"{path} is {kind}; {_KINDS}")
    return read_csv_images(path)


def _read_folder(given: Path) -> LabelledImages:
    for folder in unwrapped(given):
        if has_idx_files(folder):
            return read_idx_folder(folder, f"the IDX files in {folder}")
        if data := read_class_folders(folder) or _read_files_in(folder):
            return data
    raise MissingFileError(f"{given} holds no dataset; {_KINDS}")


def _read_files_in(folder: Path) -> LabelledImages | None:
    files = [each for each in contents(folder) if each.is_file()]
    tables = [each for each in files if _TABLE_NAME.fullmatch(each.name)]
    train, test = ([each for each in tables if word in each.name.lower()] for word in ("train", "test"))
    if len(train) == len(test) == 1 and train != test:
        return read_csv_images(train[0], test[0])
    candidates = tables + [each for each in files if each.suffix.lower() == ".npz"]
    if len(candidates) > 1:
        raise FileFormatError(
            f"{folder} holds several datasets ({', '.join(each.name for each in candidates[:5])}); "
            "give one file, or a folder with one CSV file named for train and one for test"
        )
    return _read_file(candidates[0]) if candidates else None
