"""Products that decode their weights from blocks."""

from collections.abc import Callable, Sequence

import numpy as np

from portanet import Tensor, nn
from portanet.engines.block_formats import BLOCK_FORMATS
from portanet.nn import functional as F
from portanet.workout.comparing import Array, compare, exercise, whole_numbers, with_gradients


def exact_blocks(name: str, rows: int, width: int) -> Array:
    """Random bits, with scales and offsets that keep sums of products with whole numbers exact."""
    rng, format = np.random.default_rng(0), BLOCK_FORMATS[name]
    if not format.fields:
        return whole_numbers((rows, width))[0].astype(format.dtype.numpy)
    blocks = rng.integers(0, 256, (rows, -(-width // format.length), format.size), np.uint8)
    for start in {format.scale_at, format.offset_at}:
        if start is not None:
            halves = rng.choice(np.array([0.5, -1, 1], np.float16), (*blocks.shape[:2], 1))
            blocks[..., start : start + 2] = halves.view(np.uint8)
    return blocks.reshape(rows, -1)


def _compare_products(function: Callable[..., Sequence[Tensor]], widths: dict[str, int], rows: int, *x: Array) -> None:
    """`function` takes the tensors of `x`, and a weight of each of these formats and widths."""

    def products(*tensors: Tensor) -> Sequence[Tensor]:
        pairs = zip(tensors[len(x) :], widths.items(), strict=True)
        return function(*tensors[: len(x)], *[nn.QuantizedWeight(blocks, *layout) for blocks, layout in pairs])

    compare(products, *x, *[exact_blocks(name, rows, width) for name, width in widths.items()])


@exercise
def quantized_vectors() -> None:
    """Every format. A row has two blocks, but for the K-quants' long ones, and the float formats' are ragged."""

    def each_format(x: Tensor, *weights: nn.QuantizedWeight) -> list[Tensor]:
        return [F.linear(x[: 1 + (each.format == "q4_0"), : each.shape[1]], each) for each in weights]

    widths = {name: max(each.length, 64) if each.fields else 37 for name, each in BLOCK_FORMATS.items()}
    _compare_products(each_format, widths, 3, *whole_numbers((2, 256)))


@exercise
def quantized_products() -> None:
    """Tiles, with blocks along the depth and along the columns, and with a last block that is partly unused."""

    def both_ways(x: Tensor, ragged: nn.QuantizedWeight, whole: nn.QuantizedWeight) -> list[Tensor]:
        return [*with_gradients(lambda x: F.linear(x, ragged), x), F.linear(x[:, :32], whole) + 1]

    _compare_products(both_ways, {"ternary": 35, "q5_0": 32}, 17, *whole_numbers((5, 35)))


@exercise
def half_quantized_products() -> None:
    """A matrix unit takes the decoded weights as halves."""
    (x,) = whole_numbers((5, 32))
    _compare_products(lambda x, weight: [F.linear(x, weight)], {"q4_0": 32}, 9, x.astype(np.float16))
