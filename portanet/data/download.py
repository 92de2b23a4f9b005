"""Fetching checksummed files from mirrors.

A checksum is the SHA-256 of a file's unpacked content, because mirrors gzip the same bytes in different ways.
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from portanet.data.opening import open_unpacked
from portanet.errors import DownloadError, FileAccessError, FileFormatError, MissingFileError

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 16


class _MirrorError(Exception):
    """One mirror failed, for the reason given. The next may still serve."""


def has_checksum(path: Path, sha256: str) -> bool:
    """Whether the file is there and whole."""
    digest = hashlib.sha256()
    try:
        with open_unpacked(path) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
    except (MissingFileError, FileFormatError):
        return False
    return digest.hexdigest() == sha256


def fetch_missing(folder: Path, checksums: Mapping[str, str], mirrors: Sequence[str], *, remedy: str) -> None:
    """Make `folder` hold every file named in `checksums`, fetching only those that are absent or damaged.

    If the mirrors cannot supply them, the `DownloadError` gives each one's reason and ends with `remedy`.
    """
    wanted = [name for name, sha256 in checksums.items() if not has_checksum(folder / name, sha256)]
    failures = []
    for mirror in mirrors:
        try:
            while wanted:
                _fetch(f"{mirror.rstrip('/')}/{wanted[0]}", folder / wanted[0], checksums[wanted[0]])
                del wanted[0]
        except _MirrorError as failure:
            failures.append(f"{mirror} ({failure})")
        except OSError as error:
            raise FileAccessError(
                f"cannot write to {folder} ({error.strerror or error}); set PORTANET_CACHE_DIR to a writable folder"
            ) from error
    if wanted:
        raise DownloadError(f"could not download {wanted[0]} from {' or '.join(failures)}; {remedy}")


def _fetch(url: str, target: Path, sha256: str) -> None:
    """The file takes its name only once it is verified, so neither a failure nor another process sees half of it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".download-") as scratch:
        arriving = Path(scratch, target.name)
        _transfer(url, arriving)
        if not has_checksum(arriving, sha256):
            raise _MirrorError("wrong checksum")
        arriving.replace(target)


def _transfer(url: str, path: Path) -> None:
    import pooch

    try:
        pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS, chunk_size=_CHUNK_BYTES)(url, str(path), None)
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise  # the disk's fault: errors of the HTTP client carry no number
        raise _MirrorError(_reason(error)) from error


def _reason(error: BaseException) -> str:
    """A few words for a failure that the HTTP client wraps in several layers of its own."""
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code}"
    while inner := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = inner
    return " ".join(str(getattr(error, "strerror", None) or error).split())
