"""Matrix products and convolutions."""

from functools import partial

import numpy as np

import portanet as pn
from portanet import Tensor
from portanet.engines import WinogradSpec
from portanet.nn import functional as F
from portanet.workout.comparing import compare, exercise, floats, offers, whole_numbers, with_gradients


@exercise
def products(rows: int = 35, depth: int = 19, columns: int = 18) -> None:
    widest = floats()[-1]

    def every_layout(a: Tensor, b: Tensor, a_transposed: Tensor, b_transposed: Tensor, bias: Tensor) -> list[Tensor]:
        return [
            pn.maximum(a @ b + bias, 0),
            a_transposed.T @ b_transposed.T,
            a_transposed.astype(pn.float16).T @ b.astype(pn.float16),
            a.astype(pn.bfloat16)[:5] @ b_transposed.astype(pn.bfloat16).T,
            a.astype(pn.int64)[::4, ::-1] @ b.astype(pn.int64),
            a[:6].reshape(2, 3, depth).astype(widest) @ pn.stack([b, -b]),
        ]

    shapes = (rows, depth), (depth, columns), (depth, rows), (columns, depth), (columns,)
    compare(every_layout, *whole_numbers(*shapes))


@exercise
def deep_products() -> None:
    compare(lambda a, b, c: [a @ b, c.T @ a.T, a[0] @ c, a @ b[:, 0]], *whole_numbers((3, 263), (263, 5), (263, 9)))


@exercise
def split_products() -> None:
    compare(
        lambda a, b: [a @ b + 1, b.T.astype(pn.float16) @ a.T.astype(pn.float16)], *whole_numbers((2, 601), (601, 3))
    )


@exercise
def convolutions() -> None:
    def every_way(x: Tensor, weight: Tensor, bias: Tensor, grouped: Tensor) -> list[Tensor]:
        return [
            *with_gradients(partial(F.conv2d, padding=1), x, weight, bias),
            *with_gradients(partial(F.conv2d, stride=2, dilation=(1, 2), groups=2), x, grouped),
            F.conv1d(x.reshape(2, 2, -1).astype(pn.float16), weight[:, :, 0].astype(pn.float16)),
            *with_gradients(lambda x: F.max_pool2d(x, 3, stride=2, padding=1), x),
        ]

    compare(every_way, *whole_numbers((2, 2, 5, 9), (3, 2, 3, 3), (3,), (6, 1, 2, 3)))


@exercise
def aligned_products() -> None:
    """A GPU reads these in wide runs, unless a slice has moved their start. There are several tiles and slabs."""

    def every_layout(a: Tensor, b: Tensor, table: Tensor) -> list[Tensor]:
        return [a @ b + table[0, :36], b.T @ a.T, table[:, 1:21] @ b]

    compare(every_layout, *whole_numbers((68, 20), (20, 36), (3, 40)))


@exercise
def half_products() -> None:
    """What a matrix unit takes: both dtypes, with runs along either axis or none, and an image's windows."""

    def every_layout(a: Tensor, b: Tensor, c: Tensor, image: Tensor, filters: Tensor) -> list[Tensor]:
        image, filters = image.permute(0, 3, 1, 2), filters.permute(3, 2, 0, 1)
        return [a @ b + 1, c.T @ c[::-1], a[:5, 1:9] @ b[:8, :19], F.conv2d(image, filters, padding=(1, 0))]

    a, b, c, image, filters = whole_numbers((40, 40), (40, 24), (19, 24), (1, 3, 4, 8), (2, 2, 8, 8))
    halves = [each.astype(np.float16) for each in (a, b, image, filters)]
    compare(every_layout, *halves[:2], c.astype(pn.bfloat16.numpy), *halves[2:])


@exercise
def channels_last_convolutions() -> None:
    """A GPU reads runs of channels, and pads as it reads."""

    def with_padding(x: Tensor, weight: Tensor) -> list[Tensor]:
        x, weight = x.permute(0, 3, 1, 2), weight.permute(3, 2, 0, 1)
        return with_gradients(partial(F.conv2d, padding=(1, 2), dilation=(1, 2)), x, weight)

    compare(with_padding, *whole_numbers((2, 3, 4, 4), (3, 2, 4, 8)))


@exercise
def depthwise_convolutions() -> None:
    """The last strip of windows is ragged, and a stride gives the image's gradient in phases."""

    def strided(x: Tensor, weight: Tensor) -> list[Tensor]:
        return with_gradients(partial(F.conv2d, stride=(1, 2), padding=1, groups=5), x, weight)

    compare(strided, *whole_numbers((2, 5, 3, 9), (5, 1, 2, 3)))


@exercise
def winograd_convolutions() -> None:
    """The last vectors of channels and of features are ragged, and so are the last patches."""

    def with_padding(x: Tensor, weight: Tensor) -> list[Tensor]:
        return with_gradients(partial(F.conv2d, padding=(1, 0)), x.permute(0, 3, 1, 2), weight.permute(3, 2, 0, 1))

    channels = WinogradSpec.FEWEST + 1 if offers(WinogradSpec) else 1
    compare(with_padding, *whole_numbers((1, 3, 5, channels), (3, 3, channels, channels + 1)))
