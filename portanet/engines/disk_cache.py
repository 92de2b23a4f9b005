"""Keeps compiled kernels between runs."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from portanet import settings

_DIGEST_SIZE = hashlib.sha256().digest_size


class DiskCache:
    """Bytes by key, in the user's cache folder. It is only ever a shortcut: a damaged or unwritable entry is a miss.

    `identity` names whatever else the bytes depend on, such as the device and its driver's version.
    """

    def __init__(self, engine: str, identity: str) -> None:
        self._engine = engine
        self._identity = identity

    def get(self, key: str) -> bytes | None:
        try:
            entry = self._path(key).read_bytes()
        except OSError:
            return None
        digest, data = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
        return data if hashlib.sha256(data).digest() == digest else None

    def put(self, key: str, data: bytes) -> None:
        path = self._path(key)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".part")
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(hashlib.sha256(data).digest() + data)
                Path(draft).replace(path)  # atomic, so that other processes see all of an entry or none
            finally:
                Path(draft).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(f"{self._identity}\0{key}".encode()).hexdigest()
        return settings.cache_dir() / "kernels" / self._engine / name
