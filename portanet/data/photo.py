"""Reading a photo as an ImageNet classifier expects it."""

import os

import numpy as np
from numpy.typing import NDArray

from portanet.data.opening import as_path
from portanet.data.picture import read_colour
from portanet.errors import ArgumentError

_INTERPOLATIONS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
_LONGEST_SIDE = 8192  # a larger picture is first shrunk to this
_MOST_ELONGATED = 32  # a longer strip first loses its ends, or enlarging it could fill the memory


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
