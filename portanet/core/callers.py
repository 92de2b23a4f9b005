"""Finds the line of a user's code that the library is working for."""

import sys
from pathlib import Path

_LAYERS = "engines", "core", "ops", "graph", "linalg", "nn", "optim"
_LIBRARY = tuple([str(Path(__file__).parents[1] / layer) for layer in _LAYERS])


def users_line() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARY):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
