"""MNIST: from the user's folder, a mirror, the cache, or the sample in the package."""

import os
from pathlib import Path

from portanet import settings
from portanet.data.download import fetch_missing, has_checksum
from portanet.data.idx_folder import read_idx_folder
from portanet.data.images import load_images
from portanet.data.labelled import LabelledImages
from portanet.errors import ArgumentError, FileFormatError

_MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",  # torchvision's
    "https://storage.googleapis.com/cvdf-datasets/mnist/",  # the Common Visual Data Foundation's
)
_UNPACKED_SHA256 = {
    "train-images-idx3-ubyte.gz": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte.gz": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte.gz": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte.gz": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
_SAMPLE = Path(__file__).with_name("mnist_sample")


def load_mnist(folder: str | os.PathLike[str] | None = None, *, download: bool = False) -> LabelledImages:
    """Load MNIST. Only `download=True` touches the network.

    With no arguments, this is the full set if it has been downloaded, and otherwise the sample in the package:
    4,000 training and 1,000 test digits.

    Args:
        folder: A copy of your own, in any form that `load_images` reads.
        download: Fetch the full set (60,000 and 10,000 digits) into the cache, unless it is already there.

    Returns:
        uint8 images `(n, height, width)` and int64 labels `(n,)`. Its `source` says which data was used.
    """
    if folder is not None:
        if download:
            raise ArgumentError(f"load_mnist: got both a folder ({folder}) and download; give one or the other")
        return load_images(folder)

    cache = settings.cache_dir() / "mnist"
    if download:
        _download(cache)
    elif _is_filled(cache):
        _verify(cache)
    else:
        return read_idx_folder(_SAMPLE, "the 5,000-digit MNIST sample shipped with portanet")
    return read_idx_folder(cache, f"the full MNIST, cached in {cache}")


def _download(cache: Path) -> None:
    chosen = settings.mnist_url()
    remedy = "check the connection, or set PORTANET_MNIST_URL to another mirror"
    fetch_missing(cache, _UNPACKED_SHA256, [chosen] if chosen else _MIRRORS, remedy=remedy)


def _is_filled(cache: Path) -> bool:
    # Unlike `Path.is_file`, this takes a cache that may not be entered for an empty one.
    return all(os.path.isfile(cache / name) for name in _UNPACKED_SHA256)  # noqa: PTH113


def _verify(cache: Path) -> None:
    for name, sha256 in _UNPACKED_SHA256.items():
        if not has_checksum(cache / name, sha256):
            raise FileFormatError(
                f"the cached {cache / name} is damaged; repair it with --download (download=True), or delete it"
            )
