"""Pillow warns of large photographs and odd metadata, and reads both."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock, _filters, _readers = threading.Lock(), ExitStack(), 0


@contextmanager
def quiet_pillow() -> Iterator[None]:
    """Ignore Pillow's warnings, on any number of threads at once.

    The filters are the whole process's. With a `catch_warnings` each, threads would put back one another's.
    """
    global _readers
    with _lock:
        if not _readers:
            _filters.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"PIL\.")
        _readers += 1
    try:
        yield
    finally:
        with _lock:
            _readers -= 1
            if not _readers:
                _filters.close()
