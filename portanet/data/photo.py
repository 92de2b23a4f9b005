"""Reading a photo as an ImageNet classifier expects it."""

import math
import os
import re
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from portanet.data.opening import as_path
from portanet.data.picture import open_colour, read_colour
from portanet.errors import ArgumentError

_INTERPOLATIONS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
_LONGEST_SIDE = 8192  # a larger picture is first shrunk to this
_MOST_ELONGATED = 32  # a longer strip first loses its ends, or enlarging it could fill the memory
_LEAST_AREA = 0.35  # ImageNet's 0.08 often misses the subject, which a short run on few photos cannot average out
_MOST_STRETCH = 4 / 3


class CentreCrop(NamedTuple):
    """The last two arguments of `read_photo`. A classifier keeps them as its `style`, such as "crop 0.95 bicubic"."""

    crop_pct: float
    interpolation: str

    @property
    def style(self) -> str:
        return f"crop {self.crop_pct} {self.interpolation}"

    @classmethod
    def of(cls, style: str) -> Self | None:
        """None for any other style, and for a crop that `read_photo` would refuse."""
        found = re.fullmatch(rf"crop ([0-9]*\.?[0-9]+) ({'|'.join(_INTERPOLATIONS)})", str(style))
        return cls(float(found[1]), found[2]) if found and 0 < float(found[1]) <= 1 else None


def read_photo(
    path: str | os.PathLike[str], size: tuple[int, int], crop_pct: float = 1.0, interpolation: str = "bilinear"
) -> NDArray[np.uint8]:
    """The middle of a photo, upright, as red, green and blue levels of shape `(3, height, width)`.

    The photo keeps its proportions and is scaled to just cover `size` / `crop_pct`, and `size` is cut from its centre.
    """
    from PIL import Image

    if not (min(size) > 0 and 0 < crop_pct <= 1 and interpolation in _INTERPOLATIONS):
        raise ArgumentError(
            f"read_photo: cannot use size={size}, crop_pct={crop_pct} and interpolation={interpolation!r}; give a "
            f"positive size, a share above 0 and at most 1, and one of {', '.join(_INTERPOLATIONS)}"
        )
    photo = read_colour(as_path(path), _LONGEST_SIDE)
    top, left = (max(0, side - _MOST_ELONGATED * min(photo.shape[:2])) // 2 for side in photo.shape[:2])
    photo = photo[top : -top or None, left : -left or None]
    sides, wanted = np.array(photo.shape[:2]), np.array(size)
    # Rounded as timm and torchvision round, so that the pixels are those that the weights were judged on.
    covered = np.floor(wanted / crop_pct).astype(int)
    tightest = np.argmax(covered / sides)
    scaled = sides * covered[tightest] // sides[tightest]
    top, left = np.round((scaled - wanted) / 2).astype(int)
    resized = np.asarray(Image.fromarray(photo).resize(scaled[::-1].tolist(), Image.Resampling[interpolation.upper()]))
    return resized[top : top + size[0], left : left + size[1]].transpose(2, 0, 1).copy()


def read_random_crop(
    path: Path, size: tuple[int, int], interpolation: str, random: np.random.RandomState
) -> NDArray[np.uint8]:
    """A random resized crop of a photo, mirrored half of the time, of shape `(height, width, 3)`."""
    from PIL import Image

    photo = open_colour(path, 2 * max(size))  # the smallest crop has about half the side
    aspect = size[1] / size[0] * _MOST_STRETCH ** random.uniform(-1, 1)
    # The area is a share of the largest such box, and not of the photo, so that every draw fits even a panorama.
    width = min(photo.width, photo.height * aspect) * math.sqrt(random.uniform(_LEAST_AREA, 1))
    height = width / aspect
    left, top = random.uniform(0, photo.width - width), random.uniform(0, photo.height - height)
    box = (left, top, left + width, top + height)
    crop = np.asarray(photo.resize(size[::-1], Image.Resampling[interpolation.upper()], box))
    return crop[:, ::-1] if random.uniform() < 0.5 else crop
