"""Replaces a file all at once."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which then becomes `path`. Whatever goes wrong, `path` is the old file or the new one."""
    path = path.resolve()  # write through a link, not over it
    if path.exists() and not path.is_file():  # a device or a pipe would be replaced, not written to
        raise OSError(errno.EINVAL, "it is not a regular file; give a file's name")
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        draft.touch(exist_ok=False)
        mode = stat.S_IMODE((path if path.exists() else draft).stat().st_mode)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)  # the writer may have put a private file in the draft's place
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
    with suppress(OSError):  # not every system can open a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
