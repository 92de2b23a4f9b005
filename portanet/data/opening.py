"""Opening a user's file, with the system's refusals turned into portanet's errors."""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import IO

from portanet.errors import ArgumentError, DTypeError, FileAccessError, FileFormatError, MissingFileError, PortanetError

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20
_ALWAYS_INFLATED = 256 << 20  # bytes
_GREATEST_RATIO = 100  # real data sets shrink by about 5, and a file of zeros by 1,000


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"the path is a {type(path).__name__}; pass a string or a pathlib.Path")
    if "\0" in str(path):
        raise ArgumentError(f"the path {str(path)!r} has a zero byte; check the path")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` raises for a name like "~old")


def open_file(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"{path} does not exist; check the path") from None
    except OSError as error:
        if os.path.isdir(path):  # noqa: PTH112 (Windows calls this a lack of permission, and `Path.is_dir` can raise)
            raise FileAccessError(f"{path} is a folder; give a file inside it") from None
        raise unreadable(path, error) from error


@contextmanager
def open_unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """Stream a file's content, inflated if it is gzipped. Browsers unpack and rename freely, so the name is ignored."""
    with open_file(path) as file:
        try:
            if file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
                with gzip.GzipFile(fileobj=file) as inflated:
                    yield inflated
            else:
                yield file
        except EOFError as error:
            raise FileFormatError(f"{path} is a gzip file that is cut short; download or copy it again") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise FileFormatError(f"{path} is a damaged gzip file ({error}); download or copy it again") from error
        except OSError as error:
            raise unreadable(path, error) from error


def read_unpacked(path: Path) -> bytes:
    """A file's whole content. A gzip file does not state its true size, so it is measured before any is kept."""
    with open_unpacked(path) as stream:
        if not isinstance(stream, gzip.GzipFile):
            return stream.read()
        if path.is_file():
            while stream.read(_CHUNK_BYTES):
                require_inflatable(path, stream.tell())
            stream.seek(0)
            return stream.read()
        content = read_at_most(stream, _ALWAYS_INFLATED + 1)  # a pipe can be read only once
        require_inflatable(path, len(content))
        return bytes(content)


def read_at_most(stream: IO[bytes] | BufferedIOBase, limit: int) -> bytearray:
    """`stream.read(limit)` allocates `limit` bytes first. This grows with what is really there."""
    content = bytearray()
    while chunk := stream.read(min(_CHUNK_BYTES, limit - len(content))):
        content += chunk
    return content


def require_inflatable(path: Path, size: int) -> None:
    """Refuse a compressed file that would inflate to `size` bytes, if that is out of proportion to its own."""
    limit = max(_ALWAYS_INFLATED, _GREATEST_RATIO * path.stat().st_size)
    if size > limit:
        raise FileFormatError(
            f"{path} claims or inflates to over {limit >> 20:,} MiB, the limit for an archive of its size; "
            "if it is really that large, unpack it first"
        )


@contextmanager
def explaining_refusals(path: Path) -> Iterator[None]:
    """Turn the system's errors, about `path` or anything in it, into portanet's."""
    try:
        yield
    except PortanetError:
        raise
    except OSError as error:
        raise unreadable(Path(error.filename or path), error) from error


def unreadable(path: Path, error: OSError) -> FileAccessError:
    return FileAccessError(f"cannot read {path} ({error.strerror or error}); check the path and its permissions")
