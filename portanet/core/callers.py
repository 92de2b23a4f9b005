"""Finds the line of a user's code that the library is working for."""

import sys
from pathlib import Path

_LIBRARY = tuple([str(Path(__file__).parents[1] / layer) for layer in ("core", "ops", "graph", "nn", "optim")])


def users_line() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARY):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
