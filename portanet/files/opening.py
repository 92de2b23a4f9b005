"""Opens a safetensors file to read NumPy's arrays from."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from sys import modules
from typing import Any

import safetensors


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """NumPy knows `bfloat16` by name only once ml_dtypes is imported, which is too slow to do for every file."""
    with safetensors.safe_open(path, "numpy") as file:
        if "ml_dtypes" not in modules and any(file.get_slice(key).get_dtype() == "BF16" for key in file.offset_keys()):
            import_module("ml_dtypes")
        yield file
