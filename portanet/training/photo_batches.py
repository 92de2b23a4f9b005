"""Decodes batches of photos on other threads, one batch ahead of the loop that takes them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from portanet.data import read_picture
from portanet.data.photo import CentreCrop, read_random_crop
from portanet.data.photo_folder import PhotoFolder
from portanet.data.prefetching import prefetched
from portanet.data.sources import Rows
from portanet.distributed.cores import allowed_cores
from portanet.errors import FileAccessError, FileFormatError, MissingFileError
from portanet.training.trainer import spans

_MOST_THREADS = 8  # each may hold a whole photo
_MOST_TRIES = 20  # when so many photos in a row fail, the fault is the disk's
_UNREADABLE = (FileAccessError, FileFormatError, MissingFileError)

Batch = tuple[NDArray[np.uint8], NDArray[np.int64]]


class _Example(NamedTuple):
    """What was read, if anything, and why any photo that was tried could not be."""

    pixels: NDArray[np.uint8] | None
    label: int
    problems: list[str]


class PhotoBatches:
    """Pixels, `(n, height, width, 3)`, and labels.

    A photo that proves unreadable is passed over, and `warn` is told once. Stopping would cost the run, since mending
    the photo changes the data, and `--resume` then refuses it.
    """

    def __init__(
        self, data: PhotoFolder, size: tuple[int, int], crop: CentreCrop, *, seed: int, warn: Callable[[str], None]
    ) -> None:
        self._data, self._size, self._crop, self._seed, self._warn = data, size, crop, seed, warn
        self._threads = min(len(allowed_cores()), _MOST_THREADS)
        self._reported: set[str] = set()

    def training(self, epoch: int, batches: Iterable[Rows]) -> Iterator[Batch]:
        """Random crops of these training photos. Each depends only on the seed, the epoch and its row."""
        return self._read(partial(self._training_example, epoch), batches)

    def test(self, batch_size: int) -> Iterator[Batch]:
        """The centre of each test photo, as `portanet predict` reads it."""
        rows, is_empty = np.arange(len(self._data.test.labels)), True
        for pixels, labels in self._read(self._test_example, [rows[each] for each in spans(len(rows), batch_size)]):
            if len(labels):
                is_empty = False
                yield pixels, labels
        if is_empty:
            raise FileAccessError("none of the test photos can be read; check them, and the disk that holds them")

    def _training_example(self, epoch: int, row: int) -> _Example:
        paths, labels = self._data.train
        random = np.random.RandomState([self._seed % 2**32, epoch, row])  # whose numbers NumPy will never change
        problems: list[str] = []
        while len(problems) < _MOST_TRIES:
            try:
                pixels = read_random_crop(Path(paths[row]), self._size, self._crop.interpolation, random)
            except _UNREADABLE as error:
                problems.append(str(error))
                row = random.randint(len(paths))  # another stands in, so that the batch keeps its size
            else:
                return _Example(pixels, labels[row], problems)
        raise FileAccessError(f"{_MOST_TRIES} photos in a row cannot be read: {problems[0]}")

    def _test_example(self, row: int) -> _Example:
        paths, labels = self._data.test
        try:
            return _Example(read_picture(paths[row], (*self._size, 3), self._crop.style), labels[row], [])
        except _UNREADABLE as error:
            return _Example(None, labels[row], [str(error)])

    def _read(self, example: Callable[[int], _Example], batches: Iterable[Rows]) -> Iterator[Batch]:
        def decode(rows: Rows, is_cancelled: Callable[[], bool]) -> list[_Example]:
            with ThreadPoolExecutor(self._threads, "portanet-photos") as threads:  # Pillow releases the GIL
                done = threads.map(lambda row: None if is_cancelled() else example(row), rows.tolist())
                return list(filter(None, done))

        with closing(prefetched(decode, batches)) as decoded:
            for examples in decoded:
                for problem in (problem for each in examples for problem in each.problems):
                    if problem not in self._reported:
                        self._reported.add(problem)
                        self._warn(f"going on without a photo: {problem}")
                read = [each for each in examples if each.pixels is not None]
                pixels = np.array([each.pixels for each in read], np.uint8).reshape(-1, *self._size, 3)
                yield pixels, np.array([each.label for each in read], np.int64)
