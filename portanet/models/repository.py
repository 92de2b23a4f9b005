"""A published model's files, in a folder or on the Hugging Face hub."""

import importlib
import json
import os
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

from portanet.errors import DownloadError, FileAccessError, FileFormatError, MissingFileError, PortanetError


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

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(name_or_folder), revision
        self._trouble: Exception | None = None  # why the hub could not say whether it has a file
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
        path = Path(self.name, file) if self._is_local else self._download(file)
        return path if path is not None and path.is_file() else None

    def file(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise self.lacking(file, "check its name, and that it is a whole model as the Hugging Face hub holds them")
        return path

    def lacking(self, what: str, remedy: str) -> PortanetError:
        """The error for something that `find` did not find."""
        return (
            self._unavailable(self._trouble) if self._trouble else MissingFileError(f"{self} has no {what}; {remedy}")
        )

    def text(self, file: str) -> str:
        path = self.file(file)
        try:
            return path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise FileAccessError(f"cannot read {path}: {error.strerror}") from None

    def settings(self, file: str, *, required: bool = True) -> dict[str, Any]:
        """The object in a JSON file."""
        if not required and self.find(file) is None:
            return {}
        text = self.text(file)
        try:
            settings = json.loads(text)
        except (RecursionError, ValueError):
            settings = None
        if not isinstance(settings, dict):
            raise FileFormatError(f"the {file} of {self} does not hold a JSON object; use another copy")
        return settings

    def _download(self, file: str) -> Path | None:
        hub, errors = hub_package("huggingface_hub"), hub_package("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            # The hub is out of reach, so the model is what the cache has of it; or a mirror said only "404".
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            self._trouble = None if status == HTTPStatus.NOT_FOUND else error
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the client lets its HTTP library's own errors through
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> DownloadError:
        reason = str(error).strip().partition("\n")[0]
        return DownloadError(
            f"{self} is not a folder, and cannot be fetched from the Hugging Face hub ({reason}); check the name, the "
            "connection and, for a gated model, HF_TOKEN"
        )
