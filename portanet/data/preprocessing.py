"""Making a new picture look like the images that a model was trained on."""

import os
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from portanet.data.digit import is_normalised, read_digit
from portanet.data.ink import paper_level
from portanet.data.opening import as_path
from portanet.data.photo import CentreCrop, read_photo
from portanet.data.picture import WHITE, read_colour
from portanet.errors import ArgumentError

_STYLES = ("digit", "light on dark", "dark on light", "plain")
_IMAGES_JUDGED = 200
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow weighs red, green and blue


def read_picture(path: str | os.PathLike[str], shape: tuple[int, ...], style: str = "plain") -> NDArray[np.uint8]:
    """Read a picture as `load_images` reads those in a folder: upright, opaque, and stretched to fit.

    Args:
        path: A PNG, JPEG, BMP, GIF or WebP file of any size and colour mode.
        shape: `(height, width)` for grey, or `(height, width, 3)` for colour.
        style: `"light on dark"` and `"dark on light"` invert a grey picture that is the other way round. `"digit"`
            reads it with `read_digit`. `"crop 0.95 bicubic"` and its like read a colour one with `read_photo`, at
            that `crop_pct` and `interpolation`.

    Returns:
        uint8, of that shape.
    """
    crop = CentreCrop.of(style)
    if style not in _STYLES and not crop:
        raise ArgumentError(
            f"read_picture: there is no style {style!r}; choose from {', '.join(_STYLES)}, or a crop such as "
            "'crop 0.95 bicubic'"
        )
    match shape:
        case (int(height), int(width), 3) if height > 0 and width > 0 and crop:
            return read_photo(path, (height, width), *crop).transpose(1, 2, 0).copy()
        case (int(height), int(width)) if style == "digit":
            return read_digit(path, (height, width))
        case (int(height), int(width), 3) if height > 0 and width > 0 and style == "plain":
            return read_colour(as_path(path), (height, width))
        case (int(height), int(width)) if height > 0 and width > 0 and not crop:
            grey = np.rint(read_colour(as_path(path), (height, width)) @ _LUMA)
            is_opposite = style != "plain" and _polarity(grey) not in (style, "plain")
            return np.asarray(WHITE - grey if is_opposite else grey, np.uint8)
    raise ArgumentError(
        f"read_picture: shape={shape!r} is not allowed; give (height, width), or (height, width, 3) in the plain style"
        + (". A crop is always in colour" if crop else "")
    )


def style_of(images: NDArray[np.uint8]) -> str:
    """The style in which `read_picture` makes a picture most like these images."""
    if images.ndim == 4:
        return "plain"
    sample = images[np.random.default_rng(0).permutation(len(images))[:_IMAGES_JUDGED]].astype(np.float32)
    if sum(map(is_normalised, sample)) > len(sample) / 2:
        return "digit"
    polarity, count = Counter(map(_polarity, sample)).most_common(1)[0]
    return polarity if count == len(sample) else "plain"  # any exception may be what tells the classes apart


def _polarity(grey: NDArray[np.float32]) -> str:
    paper = paper_level(grey)
    return "light on dark" if paper < WHITE / 3 else "dark on light" if paper > 2 * WHITE / 3 else "plain"
