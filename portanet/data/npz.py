"""A dataset in a NumPy archive, such as Keras's `mnist.npz`. `np.load` would allocate whatever a header claims."""

import math
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from portanet.data.labelled import Examples, LabelledImages, assemble
from portanet.data.opening import open_file, read_at_most, require_inflatable
from portanet.data.pixels import as_levels, as_squares, is_square
from portanet.errors import FileFormatError, PortanetError

_TRAINING_NAMES = (("x_train", "y_train"), ("train_images", "train_labels"), ("x", "y"), ("images", "labels"))
_TEST_NAMES = (("x_test", "y_test"), ("test_images", "test_labels"))
_KNOWN_NAMES = {name for pair in _TRAINING_NAMES + _TEST_NAMES for name in pair}


def read_npz(path: Path) -> LabelledImages:
    arrays = _read_arrays(path)
    train, test = (_find_examples(arrays, names, path) for names in (_TRAINING_NAMES, _TEST_NAMES))
    if not train:
        raise FileFormatError(f"{path} has no arrays x_train and y_train; save the images and labels by those names")
    return assemble(train, test, str(path))


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    with open_file(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = {each.filename.lower(): each for each in archive.infolist()}
                if not any(name.endswith(".npy") for name in members):
                    raise FileFormatError(
                        f"{path} is a zip archive with no NumPy arrays; unpack it, or save a spreadsheet as CSV"
                    )
                wanted = {name: members[f"{name}.npy"] for name in sorted(_KNOWN_NAMES) if f"{name}.npy" in members}
                require_inflatable(path, sum(member.file_size for member in wanted.values()))
                return {name: _read_array(archive, member, f"{name} in {path}") for name, member in wanted.items()}
        except PortanetError:
            raise
        except Exception as error:  # zipfile, zlib and NumPy's header parser report damage with many built-in types
            reason = " ".join(str(error).split())[:100]
            raise FileFormatError(f"{path} is a damaged archive ({reason}); download or copy it again") from error


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, place: str) -> NDArray[Any]:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile inflates others unbounded
        raise FileFormatError(f"{place} is not compressed as NumPy does it; save it again with numpy.savez")
    with archive.open(member) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns of a header from Python 2, and reads it
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        if dtype.kind not in "biufUS":
            raise FileFormatError(f"{place} holds {dtype.name} values; save numbers, or strings for the labels")
        claimed, held = math.prod(shape) * dtype.itemsize, member.file_size - stream.tell()
        if claimed != held:
            raise FileFormatError(
                f"{place} claims {claimed:,} bytes in its header but holds {held:,}; download or copy it again"
            )
        array = np.frombuffer(read_at_most(stream, claimed), dtype).reshape(shape, order="F" if is_fortran else "C")
        return array.astype(str) if dtype.kind == "S" else array


def _find_examples(arrays: dict[str, NDArray[Any]], names: tuple[tuple[str, str], ...], path: Path) -> Examples | None:
    for x, y in names:
        if (x in arrays) != (y in arrays):
            raise FileFormatError(f"{path} has only one of {x} and {y}; save both, or neither")
        if x in arrays:
            images, labels = _as_images(arrays[x], f"{x} in {path}"), _as_names(arrays[y], f"{y} in {path}")
            if len(images) != len(labels):
                raise FileFormatError(
                    f"{path} has {len(images):,} images in {x} but {len(labels):,} labels in {y}; give each image one"
                )
            return Examples(images, labels, f"{x} in {path}")
    return None


def _as_images(array: NDArray[Any], place: str) -> NDArray[np.uint8]:
    if not array.size or array.dtype.kind == "U":
        raise FileFormatError(f"{place} holds no pixels; save an array of numbers, (n, height, width)")
    levels = as_levels(array, lambda index: f"image {index // (array.size // len(np.atleast_1d(array)))} of {place}")
    match levels.shape:
        case (_, int(count)) if is_square(count):
            levels = as_squares(levels)
        case (_, _, _) | (_, _, _, 3):
            pass
        case (_, _, _, 1):
            levels = levels[..., 0]
        case (_, 1, _, _):
            levels = levels[:, 0]
        case (_, 3, _, _):
            levels = np.moveaxis(levels, 1, -1)
        case _:
            raise FileFormatError(
                f"{place} has shape {levels.shape}; save images as (n, height, width) or (n, height, width, 3)"
            )
    return np.ascontiguousarray(levels)


def _as_names(array: NDArray[Any], place: str) -> list[str]:
    is_text = array.dtype.kind == "U"
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and array.size and not is_text and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(axis=1)
    if array.ndim != 1:
        raise FileFormatError(f"{place} has shape {array.shape}; save a label, or a one-hot row, for each image")
    if is_text:
        return list(array.tolist())
    if not (whole := np.isfinite(array) & (np.floor(array) == array)).all():
        raise FileFormatError(
            f"label {whole.argmin()} of {place} is {array[whole.argmin()]}; save whole numbers or strings"
        )
    return [str(int(label)) for label in array.tolist()]
