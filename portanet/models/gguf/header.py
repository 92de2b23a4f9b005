"""Parses the start of a GGUF file: its metadata, and where its tensors are. Importing this needs the `gguf` package."""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from portanet.errors import FileFormatError

# Each is many times what any model has. Without them a damaged count would have gigabytes of weights parsed as text.
_LONGEST_HEADER = 1 << 27  # bytes
_MOST_ITEMS = 1 << 22  # in an array
_MOST_ENTRIES = 1 << 15  # keys, or tensors
_MOST_AXES = 4  # ggml's own limit
_NOT_UTF8 = "backslashreplace"  # llama.cpp takes any bytes for a string, and this keeps two such tokens apart
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    """A tensor, as the header lists it."""

    name: str
    shape: tuple[int, ...]
    type: str
    offset: int
    row_bytes: int


def read_header(path: Path) -> tuple[dict[str, Any], list[Entry]]:
    """Of a little-endian file. The message of a `FileFormatError` is to follow the file's name."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            reader = _Reader(path, content)
        except FileFormatError:
            raise
        except (KeyError, ValueError) as error:
            _damaged("a name is not UTF-8" if isinstance(error, UnicodeError) else f"{error.args[0]:.200}")
    fields = (field for name, field in reader.fields.items() if not name.startswith("GGUF."))  # the reader adds those
    return {field.name: field.parts[-1].item() for field in fields}, reader.entries


class _Reader(GGUFReader):
    """The package's reader makes two NumPy views of each token, which takes seconds, and trusts every count."""

    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._content = content
        self.entries: list[Entry] = []
        try:
            super().__init__(path)
        finally:
            vars(self).pop("data", None)  # its own map, which a traceback would keep open

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        """A copy, so that nothing refers to the map once it is closed."""
        end = offset + np.dtype(dtype).itemsize * int(count)
        self._check_end(end)
        return np.frombuffer(self._content[offset:end], dtype)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """As with a number, the one part is an array of one item, which is the whole string or list."""
        kind, whole = GGUFValueType(int(raw_type)), np.empty(1, object)
        if kind == GGUFValueType.STRING:
            (whole[0],), end = self._strings(orig_offs, 1)
        elif kind == GGUFValueType.ARRAY:
            whole[0], end = self._array(orig_offs)
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        return end - orig_offs, [whole], [0], [kind]

    def _array(self, offset: int) -> tuple[list[Any], int]:
        kind = GGUFValueType(self._get(offset, np.uint32).item())
        count, start = self._get(offset + 4, np.uint64).item(), offset + 12
        _check_count(count, _MOST_ITEMS, "items in an array")
        if kind == GGUFValueType.ARRAY:
            raise FileFormatError("has an array of arrays, which llama.cpp does not read either; use another copy")
        if kind == GGUFValueType.STRING:
            return self._strings(start, count)
        numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
        return numbers.tolist(), start + numbers.nbytes

    def _strings(self, end: int, count: int) -> tuple[list[str], int]:
        content, length_at, strings = self._content, _LENGTH.unpack_from, []
        limit = min(len(content), _LONGEST_HEADER)
        for _ in range(count):
            start = end + 8
            if start > limit or (end := start + length_at(content, end)[0]) > limit:
                self._check_end(max(start, end))
            strings.append(content[start:end].decode("utf-8", _NOT_UTF8))
        return strings, end

    def _build_fields(self, offs: int, count: int) -> int:
        _check_count(count, _MOST_ENTRIES, "keys")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        _check_count(count, _MOST_ENTRIES, "tensors")
        return super()._build_tensor_info(offs, count)

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        _check_count(len(field.parts[3]), _MOST_AXES, "axes in a tensor")
        return field

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Only where each one is, since a view of it would keep the file mapped."""
        for field in fields:
            *_, lengths, number, offset = field.parts
            name, shape = field.name, tuple(reversed(lengths.tolist()))
            if number.item() not in GGML_QUANT_SIZES:
                raise FileFormatError(
                    f"holds {name!r:.80} as GGML type {number.item()}, which is not supported; use a copy of the model "
                    "in another type, such as Q8_0 or Q4_K_M"
                )
            kind = GGMLQuantizationType(number.item())
            block_length, block_bytes = GGML_QUANT_SIZES[kind]
            blocks, spare = divmod(shape[-1] if shape else 1, block_length)
            if spare:
                _damaged(f"the rows of {name!r:.80} are not whole blocks of {block_length}")
            start = int(start_offs) + offset.item()
            self.entries.append(Entry(name, shape, kind.name.lower(), start, blocks * block_bytes))

    def _check_end(self, end: int) -> None:
        if end > _LONGEST_HEADER:
            _damaged(f"its header claims to take {end:,} bytes or more")
        if end > len(self._content):
            raise FileFormatError(
                f"is truncated: it ends inside its header, after {len(self._content):,} bytes; fetch or copy it again"
            )


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        _damaged(f"it claims {count:,} {what}")


def _damaged(cause: str) -> NoReturn:
    raise FileFormatError(f"is damaged ({cause}); use another copy") from None
