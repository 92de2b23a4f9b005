"""The fault word: how a kernel reports a bad index or pivot without making the host wait."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from portanet.engines.interface import ComputeEngine, Download
from portanet.engines.pool import Storage
from portanet.errors import PortanetError


class Fault(NamedTuple):
    """An error that a kernel may find. In `message`, `{}` marks the bad value."""

    error: type[PortanetError]
    message: str

    @property
    def code(self) -> int:
        """A hash, not a counter, so that a kernel's source is the same in every run and stays cached."""
        code = zlib.crc32(self.message.encode()) >> 1 or 1
        while _faults.setdefault(code, self) != self:
            code = code % 0x7FFFFFFF + 1
        return code


_faults: dict[int, Fault] = {}


class FaultWord:
    """Two `int64` on the device: the first fault's code, or zero, and its bad value."""

    NBYTES = 16

    def __init__(self, engine: ComputeEngine, storage: Storage) -> None:
        self._engine = engine
        self.storage = storage
        self.unread = False  # whether a kernel that could fault was launched since the last look
        self._clear()

    def raise_if_set(self, *, is_prompt: bool = False, after: Sequence[Download] = ()) -> None:
        """`after` are downloads to make first, within the same wait."""
        if not self.unread:
            if after:
                self._engine.download_all(after)
            return
        self.unread = False
        words = np.empty(2, np.int64)
        try:
            self._engine.download_all([*after, (self.storage.buffer, 0, words.view(np.uint8))])
        except BaseException:
            self.unread = True
            raise
        code, value = words.tolist()
        if code:
            self._clear()
            error, message = _faults[code]
            late = (
                ". The device found this after the call; updates since were skipped, and gradients are not to be used"
            )
            raise error(message.format(value) + ("" if is_prompt else late))

    def _clear(self) -> None:
        self._engine.upload(self.storage.buffer, np.zeros(self.NBYTES, np.uint8))
