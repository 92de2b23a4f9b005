"""What every reader of an image dataset returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class LabelledImages:
    """A training set and a test set of grey images, all of one size.

    Attributes:
        train_images: uint8, `(n, height, width)`.
        train_labels: int64, `(n,)`.
        test_images: uint8, `(m, height, width)`.
        test_labels: int64, `(m,)`.
        source: A short phrase that tells the user which data this is.
    """

    train_images: NDArray[np.uint8]
    train_labels: NDArray[np.int64]
    test_images: NDArray[np.uint8]
    test_labels: NDArray[np.int64]
    source: str

    def __repr__(self) -> str:
        return f"LabelledImages(train={self.train_images.shape}, test={self.test_images.shape}, source={self.source!r})"
