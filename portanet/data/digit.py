"""A picture of a digit, made to look like the ones in MNIST."""

import os

import numpy as np
from numpy.typing import NDArray

from portanet.data import ink
from portanet.data.opening import as_path
from portanet.data.picture import WHITE, Grey, read_grey, resize
from portanet.errors import ArgumentError

_FILL = 20 / 28  # MNIST's digits were fitted into 20×20 pixels of a 28×28 frame
_THINNEST_STROKE = 0.1  # of the digit's longer side; a finer pen would fade away in the frame
_WORKING_SIDE = 1024  # pixels; more detail than this would only cost time


def read_digit(path: str | os.PathLike[str], size: tuple[int, int] = (28, 28)) -> NDArray[np.uint8]:
    """Read a picture of one digit as MNIST would have it: light on black, in 20/28 of the frame, centred by mass.

    A picture that is laid out like that already keeps its pixels, and a blank one gives a black frame.

    Args:
        path: A PNG, JPEG, BMP, GIF or WebP file of any size and colour mode, dark on light or light on dark.
        size: The frame's `(height, width)`.

    Returns:
        uint8, `(height, width)`.
    """
    size = _checked(size)
    grey = read_grey(as_path(path), _WORKING_SIDE)
    light_on_dark: Grey = np.rint(WHITE - grey if ink.paper_level(grey) > WHITE / 2 else grey)
    if grey.shape == size and is_normalised(light_on_dark):
        return light_on_dark.astype(np.uint8)

    drawing = ink.separate(grey)
    if not drawing.any():
        return np.zeros(size, np.uint8)
    drawing = ink.crop(drawing)
    drawing = ink.thicken(drawing, _THINNEST_STROKE * max(drawing.shape))
    frame = _centred(_fitted(drawing, size), size)
    return np.asarray(np.rint(frame * (WHITE / frame.max())), np.uint8)


def _checked(size: object) -> tuple[int, int]:
    match size:
        case (int() | np.integer() as height, int() | np.integer() as width) if height > 0 and width > 0:
            return int(height), int(width)
    raise ArgumentError(f"read_digit: size={size!r} is not allowed; give (height, width), both positive integers")


def is_normalised(frame: Grey) -> bool:
    """Whether the frame is as every one of MNIST's is: white on black, of the right size and centred to a pixel."""
    if ink.paper_level(frame) > 0 or frame.max() < WHITE - 1:
        return False
    slack = min(_box(side) - (np.ptp(lines) + 1) for side, lines in zip(frame.shape, frame.nonzero(), strict=True))
    off_centre = np.abs(_centre_of_mass(frame) - _middle(frame.shape)).max()
    return bool(0 <= slack <= 1 and off_centre < 1)


def _fitted(drawing: Grey, size: tuple[int, int]) -> Grey:
    """Scale the drawing to fill its box in the frame, keeping its proportions."""
    scale = min(_box(side) / drawn for side, drawn in zip(size, drawing.shape, strict=True))
    height, width = (max(1, round(drawn * scale)) for drawn in drawing.shape)
    return resize(drawing, height, width)


def _centred(drawing: Grey, size: tuple[int, int]) -> Grey:
    """Move the centre of mass to the frame's middle by whole pixels, stopping where ink would fall outside."""
    room = np.subtract(size, drawing.shape)
    top, left = np.clip((_middle(size) - _centre_of_mass(drawing)).round().astype(int), 0, room)
    return np.pad(drawing, ((top, room[0] - top), (left, room[1] - left)))


def _box(side: int) -> int:
    return round(side * _FILL)


def _middle(size: tuple[int, ...]) -> NDArray[np.float64]:
    """MNIST's centres of mass lie around pixel (14, 14), half a pixel past the true middle."""
    return np.array([side / 2 for side in size])


def _centre_of_mass(grey: Grey) -> NDArray[np.float64]:
    return np.array([np.average(positions, weights=grey) for positions in np.indices(grey.shape)])
