"""Decoding a picture file into the grey levels that a viewer would show."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from portanet.data.opening import open_file
from portanet.data.quiet import quiet_pillow
from portanet.errors import FileFormatError
from portanet.files.kinds import START_BYTES, kind_of

if TYPE_CHECKING:
    from PIL.Image import Image

Grey: TypeAlias = NDArray[np.float32]
"""Levels from 0 (black) to `WHITE`, of shape `(height, width)`."""

WHITE = 255
_PIXELS_ALWAYS_DECODED = 1 << 24
_MOST_PIXELS_A_BYTE = 10_000  # a blank one-bit PNG, the densest there is, has 8,256


def read_grey(path: Path, longest_side: int) -> Grey:
    """A picture upright, grey and opaque, and shrunk by a whole factor if it is larger than `longest_side`."""
    from PIL import Image

    picture = _open(path, longest_side)
    factor = -(-max(picture.size) // longest_side)
    grey, alpha = _grey_and_alpha(picture)
    if alpha.min() < WHITE:
        backdrop = _backdrop(grey, alpha)
        grey = np.asarray(backdrop + (grey - backdrop) * alpha / WHITE, np.float32)
    return np.asarray(Image.fromarray(grey).reduce(factor))


def read_colour(path: Path, size: tuple[int, int] | int) -> NDArray[np.uint8]:
    """A picture upright and opaque, `(height, width, 3)`: stretched to a size, or shrunk to a longest side."""
    from PIL import Image

    picture = open_colour(path, 2 * (size if isinstance(size, int) else max(size)))
    if isinstance(size, int):
        scale = min(1, size / max(picture.size))
        size = max(1, round(picture.height * scale)), max(1, round(picture.width * scale))
    return np.asarray(picture.resize(size[::-1], Image.Resampling.BILINEAR))


def open_colour(path: Path, detail: int) -> "Image":
    """A picture upright, opaque and in RGB. A large JPEG comes smaller, but with `detail` pixels a side or more."""
    from PIL import Image

    picture = _open(path, detail)
    if picture.mode.startswith("I") or picture.has_transparency_data:
        grey, alpha = _grey_and_alpha(picture)
        front = Image.fromarray(np.rint(grey).astype(np.uint8)) if picture.mode[0] == "I" else picture.convert("RGBA")
        picture = Image.new("RGB", picture.size, (round(_backdrop(grey, alpha)),) * 3)
        picture.paste(front.convert("RGB"), mask=Image.fromarray(alpha))
    return picture.convert("RGB")


def check_header(path: Path) -> None:
    """Raise as reading the picture would, as far as that can be told without decoding it."""
    with _identified(path):
        pass


def resize(grey: Grey, height: int, width: int) -> Grey:
    """Resample to `(height, width)`: by area when shrinking, which blurs least, and linearly when enlarging."""
    from PIL import Image

    method = Image.Resampling.BOX if max(grey.shape) >= 2 * max(height, width) else Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(grey).resize((width, height), method))


def _open(path: Path, detail: int) -> "Image":
    """The picture, upright. A large JPEG comes smaller, but with at least `detail` pixels on each side."""
    from portanet.data import exif

    with _identified(path) as picture:
        picture.draft(None, (detail, detail))
        picture.load()
        return exif.upright(picture)


@contextmanager
def _identified(path: Path) -> Iterator["Image"]:
    """The picture, with only its header read. An error in the block is taken for damage to the file."""
    from PIL import Image, UnidentifiedImageError

    with open_file(path) as file, quiet_pillow():
        try:
            start = file.peek(START_BYTES)
            yield _read_header(file)
        except UnidentifiedImageError as error:
            kind = kind_of(start)
            problem = f"{kind}, which portanet cannot decode" if kind else "not a picture in a known format"
            raise FileFormatError(f"{path} is {problem}; save it as PNG or JPEG") from error
        except Image.DecompressionBombError as error:
            raise FileFormatError(f"{path} has too many pixels to decode safely; scale it down") from error
        except Exception as error:  # Pillow's decoders report damage with a dozen built-in types
            raise FileFormatError(f"{path} is a damaged picture ({error}); save or copy it again") from error


def _read_header(file: BinaryIO) -> "Image":
    from PIL import Image

    from portanet.data import exif

    picture = Image.open(file, formats=("PNG", exif.JPEG, "BMP", "GIF", "WEBP"))
    stored = os.fstat(file.fileno()).st_size  # 0 for a pipe
    if stored and picture.width * picture.height > max(_PIXELS_ALWAYS_DECODED, _MOST_PIXELS_A_BYTE * stored):
        raise ValueError(f"it claims {picture.width}×{picture.height} pixels in only {stored:,} bytes")
    return picture


def _grey_and_alpha(picture: "Image") -> tuple[Grey, NDArray[np.uint8]]:
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scale
        levels = np.asarray(picture, np.float32)
        opaque = levels != picture.info.get("transparency", -1)
        return levels / np.float32(0xFFFF / WHITE), opaque * np.uint8(WHITE)
    rgba = picture.convert("RGBA")
    return np.asarray(rgba.convert("L"), np.float32), np.asarray(rgba.getchannel("A"))


def _backdrop(grey: Grey, alpha: NDArray[np.uint8]) -> float:
    """The level to lay a transparent picture on, which leaves its drawing visible and adds no edge of its own."""
    solid = alpha > alpha.max() // 2
    if not solid.any():
        return 0
    if solid.mean() > 0.5:  # a page with clear margins or corners: continue the page
        return float(np.median(grey[solid]))
    # Strokes on nothing. The colour under the clear pixels is the paper that was keyed out, or else a filler.
    strokes, hidden = float(grey[solid].mean()), float(np.median(grey[~solid]))
    if abs(strokes - hidden) > WHITE / 4:
        return hidden
    return 0 if strokes > WHITE / 2 else WHITE
