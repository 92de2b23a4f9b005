"""Replaces a file atomically: write a draft beside it, fsync, rename, and fsync the folder. Makes a folder whole."""

import errno
import glob
import os
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from portanet.errors import FileAccessError

_WAITS_FOR_READERS = (0.01, 0.1, 0.4, 0.5, 1, 1, 2) if sys.platform == "win32" else ()  # seconds


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which then becomes `path`. Whatever goes wrong, `path` is the old file or the new one."""
    path = Path(os.path.realpath(path))  # write through a link, not over it
    if os.path.lexists(path) and not path.is_file():  # a device or a pipe would be replaced, not written to
        raise OSError(errno.EINVAL, "it is not a regular file; give a file's name")
    with _workspace(path) as folder:
        draft = folder / "draft"
        draft.touch()
        mode = stat.S_IMODE((path if path.exists() else draft).stat().st_mode)
        yield draft
        with draft.open("r+b") as file:
            draft.chmod(mode)  # the writer may have put a private file in the draft's place
            os.fsync(file.fileno())
        _rename(draft, path)
    with suppress(OSError), _opened(path.parent) as parent:  # not every system can open a folder
        os.fsync(parent)


@contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """Yield a draft to fill, which then becomes the folder `path`. That must be new or empty."""
    require_new_folder(path)
    place = Path(os.path.realpath(path))
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        with _workspace(place) as workspace:
            (draft := workspace / "draft").mkdir()
            yield draft
            if place.exists():  # it may be a mount point or a shell's working directory, so it stays
                for file in list(draft.iterdir()):
                    shutil.move(file, place / file.name)
            else:
                draft.rename(place)
    except OSError as error:
        raise FileAccessError(f"cannot write the folder {path}: {error.strerror or error}; name another") from None


def require_new_folder(path: Path) -> None:
    if os.path.exists(path) and not (path.is_dir() and not any(path.glob("*"))):  # noqa: PTH110
        raise FileAccessError(f"{path} is there already, and is not an empty folder; name a new one")


def _rename(draft: Path, path: Path) -> None:
    """Windows refuses while anything has either file open, as a virus scanner or a reader does for a moment."""
    for wait in _WAITS_FOR_READERS:
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(wait)
    draft.replace(path)


@contextmanager
def _workspace(path: Path) -> Iterator[Path]:
    """A folder beside `path`, which also catches the writer's own temporary files.

    It is locked while in use. An unlocked one was left by a killed process, and is deleted before it fills the disk.
    """
    prefix = f".{path.name[:50]}."
    for other in path.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.part"):
        with suppress(OSError):
            with _locked(other):
                shutil.rmtree(other, ignore_errors=True)
            other.rmdir()  # on Windows, the lock may have kept it
    while True:
        folder = path.with_name(f"{prefix}{secrets.token_hex(4)}.part")
        folder.mkdir()
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                stack.enter_context(_locked(folder))
            except (BlockingIOError, FileExistsError):  # another save found it before the lock, and is deleting it
                continue
            except OSError:  # where nothing can be locked, nothing is deleted either
                pass
            if folder.exists():
                yield folder
                return


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":  # it cannot open a folder, but deletes a temporary file however its process ends
        with _opened(folder / "lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY):
            yield
    else:
        import fcntl

        with _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield


@contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
