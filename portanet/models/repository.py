"""A published model's files, in a folder or on the Hugging Face hub."""

import importlib
import json
import os
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

from portanet.errors import DownloadError, FileAccessError, FileFormatError, MissingFileError, PortanetError

# By name, since the hub's client has changed its HTTP library more than once.
_NO_CONNECTION = ("OfflineModeIsEnabled", "ConnectError", "ConnectTimeout")


class MissingPackageError(PortanetError, ImportError):
    """An optional package is not installed."""


def hub_package(name: str) -> Any:
    """Import a module that the `hub` extra installs."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise MissingPackageError(
            f"this needs the package {name.partition('.')[0]}; install portanet's hub extra: pip install '.[hub]'"
        ) from None


class Repository:
    """A folder, if there is one of this name, and otherwise a model on the hub. Files are fetched as they are used."""

    def __init__(
        self, name_or_folder: str | os.PathLike[str], revision: str | None = None, subfolder: str = ""
    ) -> None:
        self.name, self._revision, self._subfolder = os.fspath(name_or_folder), revision, subfolder
        self._trouble: BaseException | None = None  # why the hub could not say whether it has a file
        self._is_local = os.path.isdir(self.name)  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        if self._is_local:
            return
        if os.path.exists(self.name):  # noqa: PTH110
            raise FileFormatError(f"{self.name} is a file; give the folder that holds the model's config.json")
        if isinstance(name_or_folder, os.PathLike) or self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
            raise MissingFileError(f"there is no folder {self.name}; check the path")

    def __str__(self) -> str:
        return self.name

    def find(self, file: str) -> Path | None:
        """The path of one of the model's files, or None if it has no such file."""
        if PurePosixPath(file).name != file or "\\" in file:
            raise FileFormatError(f"{self} refers to {file}, which is outside its folder; use another copy")
        file = str(PurePosixPath(self._subfolder, file))
        path = Path(self.name, file) if self._is_local else self._download(file)
        return path if path is not None and os.path.lexists(path) else None  # a broken link fails when it is read

    def file(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise self.lacking(file, "check its name, and that it is a whole model as the Hugging Face hub holds them")
        return path

    def lacking(self, what: str, remedy: str) -> PortanetError:
        """The error for something that `find` did not find."""
        if self._trouble:
            return self._unavailable(what, self._trouble)
        return MissingFileError(f"{self} has no {what}; {remedy}")

    def text(self, file: str) -> str:
        try:
            return self._bytes(file).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self._not_unicode(file, error) from None

    def settings(self, file: str, *, required: bool = True) -> dict[str, Any]:
        """The object in a JSON file."""
        if not required and self.find(file) is None:
            return {}
        content, where = self._bytes(file), ""
        try:
            if isinstance(settings := json.loads(content), dict):
                return settings
        except UnicodeDecodeError as error:
            raise self._not_unicode(file, error) from None
        except json.JSONDecodeError as error:
            where = f" (line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')})"
        except (RecursionError, ValueError):
            where = " (it is nested too deeply, or a number is too long)"
        raise FileFormatError(
            f"the {file} of {self} does not hold a JSON object{where}; correct it or use another copy"
        )

    def _bytes(self, file: str) -> bytes:
        path = self.file(file)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise FileAccessError(f"cannot read {path}: {error.strerror}") from None
        if content.startswith(b"version https://git-lfs"):
            raise FileFormatError(f"the {file} of {self} is only a Git LFS pointer; run `git lfs pull` there")
        return content

    def _not_unicode(self, file: str, error: UnicodeDecodeError) -> FileFormatError:
        line = error.object.count(b"\n", 0, error.start) + 1
        return FileFormatError(f"line {line} of the {file} of {self} is not UTF-8 text; save the file as UTF-8")

    def _download(self, file: str) -> Path | None:
        """After the hub's first failure only the cache is read, since the client retries each file at length."""
        hub, errors = hub_package("huggingface_hub"), hub_package("huggingface_hub.errors")
        if self._trouble is None:
            try:
                return Path(hub.hf_hub_download(self.name, file, revision=self._revision))
            except errors.LocalEntryNotFoundError as error:
                if getattr(getattr(error.__cause__, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND:
                    return None  # a mirror says no more than that
                self._trouble = error.__cause__ or error
            except errors.EntryNotFoundError:
                return None
            except Exception as error:  # the client lets its HTTP library's own errors through
                raise self._unavailable(file, error) from error
        cached = hub.try_to_load_from_cache(self.name, file, revision=self._revision)
        # Offline, the model is what the cache has of it. A hub that answers badly may have the file, unless the cache
        # has recorded that it does not.
        if cached is None and type(self._trouble).__name__ not in _NO_CONNECTION:
            raise self._unavailable(file, self._trouble) from self._trouble
        return Path(cached) if isinstance(cached, str) else None

    def _unavailable(self, what: str, error: BaseException) -> DownloadError:
        reason = str(error).strip().partition("\n")[0]
        return DownloadError(
            f"{self} is not a folder, and its {what} cannot be fetched from the Hugging Face hub ({reason}); check the "
            "name, the connection and, for a gated model, HF_TOKEN, or set HF_HUB_OFFLINE=1 if all of it is cached"
        )
