"""Datasets and pictures, read into NumPy arrays."""

from portanet.data.digit import read_digit
from portanet.data.labelled import LabelledImages
from portanet.data.mnist import load_mnist

__all__ = ["LabelledImages", "load_mnist", "read_digit"]
