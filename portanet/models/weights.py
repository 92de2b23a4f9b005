"""The tensors in a published model's safetensors files, which are read only as they are needed."""

import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

import portanet as pn
from portanet.errors import FileFormatError, PortanetError
from portanet.files.diagnosis import explain
from portanet.files.opening import open_safetensors
from portanet.models.filling import StoredWeight, row_spans
from portanet.models.repository import Repository

PREFIX = re.compile(r"^(?:(?:model\.)?language_model\.)?(?:transformer\.|model\.)?")
"""What comes before a weight's name if the model was saved with its head, or as part of one that sees pictures."""

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PLAIN_DTYPES = {"F16", "BF16", "F32", "F64", "I64"}  # the last is for a batch norm's count
_ROWS_IN_A_SAMPLE = 8  # saved checksums depend on it


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is still in its file."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


def list_weights(repository: Repository) -> list[LazyTensor]:
    return [stored for path in _files(repository) for stored in list_file(path)]


def list_file(path: Path) -> list[LazyTensor]:
    with _opened(path) as file:
        headers = {key: file.get_slice(key) for key in file.offset_keys()}
        return [LazyTensor(path, key, tuple(each.get_shape()), each.get_dtype()) for key, each in headers.items()]


def as_stored_weight(stored: LazyTensor, is_transposed: bool) -> StoredWeight:
    if stored.dtype not in _PLAIN_DTYPES:
        raise FileFormatError(
            f"{stored.key} is quantized, to {stored.dtype}, which portanet does not read; use a copy of the model "
            "in float32, float16 or bfloat16, or a GGUF file"
        )
    if is_transposed and len(stored.shape) == 2:
        return StoredWeight(stored.key, stored.shape[::-1], lambda rows: pn.asarray(_read(stored, rows, axis=1)).T)
    return StoredWeight(stored.key, stored.shape, partial(_read, stored))


def are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors hold the same numbers. Quantized ones cannot be read, so they count as different."""
    if first.shape != second.shape or not {first.dtype, second.dtype} <= _PLAIN_DTYPES:
        return False
    return all(
        np.array_equal(_read(first, rows).astype(np.float32), _read(second, rows).astype(np.float32))
        for rows in row_spans(first.shape)
    )


def sample(weights: Mapping[str, LazyTensor]) -> dict[str, NDArray[Any]]:
    """A few evenly spaced rows of each matrix, and the whole of each vector, as they are stored."""
    samples: dict[str, NDArray[Any]] = {}
    for path in {stored.path for stored in weights.values()}:
        with _opened(path) as file:
            samples |= {name: _sampled(file, stored) for name, stored in weights.items() if stored.path == path}
    return samples


def checksum(arrays: Mapping[str, Any]) -> str:
    """A CRC-32 of each name, in order, and its values as float32. Files hold it, so it must never change."""
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[name], "<f4").data, zlib.crc32(name.encode(), total))
    return f"{total:08x}"


def _sampled(file: Any, stored: LazyTensor) -> Any:
    if len(stored.shape) < 2:
        return file.get_tensor(stored.key)
    rows = [stored.shape[0] * part // _ROWS_IN_A_SAMPLE for part in range(_ROWS_IN_A_SAMPLE)]
    return np.concatenate([file.get_slice(stored.key)[row : row + 1] for row in rows])


def _read(stored: LazyTensor, span: Any, axis: int = 0) -> Any:
    """A slice along an axis, or with `...` the whole."""
    with _opened(stored.path) as file:  # each time, or what has been read would stay mapped
        if span is ...:
            return file.get_tensor(stored.key)
        return file.get_slice(stored.key)[(slice(None),) * axis + (span,)]


def _files(repository: Repository) -> list[Path]:
    if whole := repository.find(_WHOLE):
        return [whole]
    match repository.settings(_INDEX, required=False):
        case {"weight_map": dict(shards)}:
            return [repository.file(shard) for shard in sorted(set(map(str, shards.values())))]
    raise repository.lacking(
        f"{_WHOLE} and no index of shards",
        "weights in pickles, which could run code, and in ONNX are not read, so save them as safetensors, and a GGUF "
        "file goes by its own name, as in owner/repository/model.gguf",
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with open_safetensors(path) as file:
            yield file
    except PortanetError:
        raise
    except safetensors.SafetensorError as error:
        raise FileFormatError(f"{path} {explain(path, error)}") from None
    except OSError as error:
        raise FileFormatError(f"{path} cannot be read ({error}); fetch or copy it again") from None
