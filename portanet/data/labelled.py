"""What every reader of an image dataset returns, and the steps towards it that all formats share."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from portanet.errors import FileFormatError

_HELD_OUT_EVERY = 5


@dataclass(frozen=True, eq=False, repr=False)
class LabelledImages:
    """A training set and a test set of images, all of one size. Colour images have a last axis of red, green and blue.

    Attributes:
        train_images: uint8, `(n, height, width)` or `(n, height, width, 3)`.
        train_labels: int64, `(n,)`: positions in `classes`.
        test_images: uint8, `(m, height, width)` or `(m, height, width, 3)`.
        test_labels: int64, `(m,)`.
        source: A short phrase that tells the user which data this is.
        classes: The name of each class. By default, the numbers from 0 to the largest label.
    """

    train_images: NDArray[np.uint8]
    train_labels: NDArray[np.int64]
    test_images: NDArray[np.uint8]
    test_labels: NDArray[np.int64]
    source: str
    classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.classes:
            last = max(self.train_labels.max(initial=0), self.test_labels.max(initial=0))
            object.__setattr__(self, "classes", tuple(map(str, range(last + 1))))

    def __repr__(self) -> str:
        return f"LabelledImages(train={self.train_images.shape}, test={self.test_images.shape}, source={self.source!r})"


class Examples(NamedTuple):
    """One set as a file has it: its images, each one's class by name, and the place that a message should name."""

    images: NDArray[np.uint8]
    names: list[str]
    origin: str


def assemble(train: Examples, test: Examples | None, source: str) -> LabelledImages:
    """Number the classes, and hold out a test set if there is none."""
    if test and train.images.shape[1:] != test.images.shape[1:]:
        raise FileFormatError(
            f"{train.origin} holds images of {train.images.shape[1:]} pixels but {test.origin} of "
            f"{test.images.shape[1:]}; use training and test files from the same dataset"
        )
    if len(set(train.names)) < 2:
        raise FileFormatError(f"{train.origin} has only one class, {train.names[0]!r}; give examples of two or more")
    sets = [train, test] if test else [train]
    classes, labels = numbered([each.names for each in sets])
    images = [each.images for each in sets]
    if all(each.ndim == 4 and (each == each[..., :1]).all() for each in images):  # grey, though stored as colour
        images = [each[..., 0].copy() for each in images]
    if not test:
        held = held_out(labels[0], train.origin)
        images, labels = [images[0][~held], images[0][held]], [labels[0][~held], labels[0][held]]
        source += ", with a fifth held out"
    return LabelledImages(images[0], labels[0], images[1], labels[1], source, classes)


def numbered(sets: list[list[str]]) -> tuple[tuple[str, ...], list[NDArray[np.int64]]]:
    """The classes that the sets name, in order, and each set's names as positions in them."""
    classes = tuple(sorted({name for names in sets for name in names}, key=natural_order))
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, [np.array([numbers[name] for name in names], np.int64) for names in sets]


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """A sorting key that puts `2` before `10`. Runs of digits are at the odd positions."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part.lstrip("0")), part.lstrip("0")) if at % 2 else (0, part) for at, part in enumerate(parts)], name


def held_out(labels: NDArray[np.int64], origin: str) -> NDArray[np.bool]:
    """Every fifth example of each class, or the last of two to four. Not random, so the split is always the same."""
    counts, order = np.bincount(labels), np.argsort(labels, stable=True)
    ordinal = np.empty_like(labels)
    ordinal[order] = np.arange(1, len(labels) + 1) - np.repeat(counts.cumsum() - counts, counts)
    held: NDArray[np.bool] = ordinal % np.clip(counts, 2, _HELD_OUT_EVERY)[labels] == 0
    if not held.any():
        raise FileFormatError(
            f"{origin} has one example of each class, which leaves none to test on; "
            "give more, or check that the labels come first"
        )
    return held
