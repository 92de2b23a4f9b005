"""Opening a user's file, with the system's refusals turned into portanet's errors."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from pathlib import Path

from portanet.errors import FileAccessError, FileFormatError, MissingFileError

_GZIP_MAGIC = b"\x1f\x8b"


def open_file(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"{path} does not exist; check the path") from None
    except IsADirectoryError:
        raise FileAccessError(f"{path} is a folder; give a file inside it") from None
    except OSError as error:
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


def unreadable(path: Path, error: OSError) -> FileAccessError:
    return FileAccessError(f"cannot read {path} ({error.strerror or error}); check the path and its permissions")
