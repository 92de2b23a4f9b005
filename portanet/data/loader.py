"""Examples in batches, in a new order each epoch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError, ShapeError
from portanet.ops.creation import asarray
from portanet.ops.operands import as_integer
from portanet.ops.random import randperm


class Loader:
    """Iterating gives an epoch of batches, each a tuple with a tensor for every array. The arrays stay on the device.

    Args:
        arrays: Arrays or tensors with a row for each example, such as images and their labels.
        batch_size: Examples in a batch, over all ranks.
        shuffle: Take each epoch in a new random order.
        drop_last: Leave out an epoch's last batch if it is smaller than the others.
        seed: With the epoch's number, decides the order. By default the order is drawn by `pn.randperm`.
        rank, ranks: Give only `batch[rank::ranks]`, which may be empty. All ranks need the same seed.

    Attributes:
        examples: The number of rows.
        epoch: The number of epochs that have begun.
        whole_batch_size: The size of the latest batch, over all ranks.
    """

    def __init__(
        self,
        *arrays: Any,
        batch_size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self._tensors = [asarray(array) for array in arrays]
        lengths = {tensor.shape[:1] for tensor in self._tensors}
        if len(lengths) != 1 or () in lengths:
            shapes = [tensor.shape for tensor in self._tensors]
            raise ShapeError(f"Loader: got arrays of shapes {shapes}; pass one or more, with a row for each example")
        if as_integer("Loader", "batch_size", batch_size) < 1:
            raise ArgumentError(f"Loader: batch_size is {batch_size}, and must be at least 1")
        if not 0 <= as_integer("Loader", "rank", rank) < as_integer("Loader", "ranks", ranks):
            raise ArgumentError(f"Loader: rank is {rank} and ranks is {ranks}; a rank is from 0 to ranks − 1")
        self.examples = len(self._tensors[0])
        self._used = self.examples - self.examples % batch_size * bool(drop_last)
        if not self._used:
            raise ArgumentError(
                f"Loader: {self.examples} examples make no batch of {batch_size}; pass more, or a smaller batch_size"
            )
        self._batch_size, self._shuffle, self._rank, self._ranks = batch_size, shuffle, rank, ranks
        self._seed = None if seed is None else as_integer("Loader", "seed", seed)
        self.epoch = self.whole_batch_size = self._position = 0
        self._drawn: Tensor | None = None  # an order that cannot be made again from the seed
        self._is_resuming = False

    def __len__(self) -> int:
        return -(-self._used // self._batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return (tuple(tensor[rows] for tensor in self._tensors) for rows in self.indices())

    def indices(self) -> Iterator[Tensor]:
        """An epoch, as the row numbers of each batch. A compiled step can then fetch the rows itself."""
        if not self._is_resuming:
            self.epoch, self._position = self.epoch + 1, 0
            if self._shuffle and self._seed is None:
                self._drawn = randperm(self.examples, device=self._tensors[0].device)
        self._is_resuming = False
        order = self._order()
        for start in range(self._position, self._used, self._batch_size):
            stop = min(start + self._batch_size, self._used)
            self._position, self.whole_batch_size = stop, stop - start
            yield order[start + self._rank : stop : self._ranks]

    def state_dict(self) -> dict[str, Any]:
        """The place in the data, which is the same on every rank."""
        drawn = None if self._drawn is None else self._drawn.numpy()
        return {"examples": self.examples, "epoch": self.epoch, "position": self._position, "order": drawn}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration go on with the epoch that was saved, or begin the next if that was over."""
        if not state_dict.keys() >= {"examples", "epoch", "position", "order"}:
            raise ArgumentError("load_state_dict: this is not a Loader's state_dict; pass what state_dict() gave")
        if state_dict["examples"] != self.examples:
            raise ArgumentError(
                f"load_state_dict: the saved Loader has {state_dict['examples']} examples and this one "
                f"{self.examples}; build it over the same data"
            )
        order = state_dict["order"]
        self._drawn = None if order is None else asarray(order, device=self._tensors[0].device)
        self.epoch, self._position = state_dict["epoch"], state_dict["position"]
        self._is_resuming = 0 < self._position < self._used

    def _order(self) -> Tensor:
        if self._drawn is not None:
            return self._drawn
        order = np.arange(self.examples, dtype=np.int64)
        if self._shuffle and self._seed is not None:
            # NumPy promises that this generator's numbers will never change.
            np.random.RandomState([self._seed % 2**32, self.epoch]).shuffle(order)
        return asarray(order, device=self._tensors[0].device)
