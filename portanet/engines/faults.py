"""The fault word: how a kernel reports a bad index without making the host wait."""

import zlib

import numpy as np

from portanet.engines.interface import ComputeEngine
from portanet.engines.pool import Storage
from portanet.errors import IndexingError

_messages: dict[int, str] = {}


def fault_code(message: str) -> int:
    """The code that stands for `message`, in which `{}` marks the bad value.

    It is a hash, not a counter, so that a kernel's source is the same in every run and stays cached.
    """
    code = zlib.crc32(message.encode()) >> 1 or 1
    while _messages.setdefault(code, message) != message:
        code = code % 0x7FFFFFFF + 1
    return code


class FaultWord:
    """Two `int64` on the device: the first fault's code, or zero, and its bad value."""

    NBYTES = 16

    def __init__(self, engine: ComputeEngine, storage: Storage) -> None:
        self._engine = engine
        self.storage = storage
        self.unread = False  # whether a kernel that could fault was launched since the last look
        self._clear()

    def raise_if_set(self) -> None:
        if not self.unread:
            return
        self.unread = False
        words = np.empty(2, np.int64)
        self._engine.download(self.storage.buffer, 0, words.view(np.uint8))
        code, value = words.tolist()
        if code:
            self._clear()
            raise IndexingError(
                f"{_messages[code].format(value)}. This was found on the device, after the call returned; "
                "parameter updates since then were skipped"
            )

    def _clear(self) -> None:
        self._engine.upload(self.storage.buffer, np.zeros(self.NBYTES, np.uint8))
