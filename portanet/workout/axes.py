"""Sorts, scans, pooling and long scatters."""

from functools import partial

import numpy as np

import portanet as pn
from portanet.engines import KernelSpec, ScanSpec, SortSpec
from portanet.nn import functional as F
from portanet.workout.comparing import compare, exercise, offers, whole_numbers, with_gradients


def _over_a_tile(family: type[KernelSpec]) -> int:
    """A length that takes a family's kernels several passes. Its decomposition, of maps and gathers, needs less."""
    return 2101 if offers(family) else 7


@exercise
def sorts() -> None:
    def every_way(long: pn.Tensor, short: pn.Tensor) -> list[pn.Tensor]:
        return [pn.argsort(long), *pn.topk(long, 5), pn.sort(short, axis=0, descending=True)]

    long, short = whole_numbers((_over_a_tile(SortSpec),), (3, 19))
    long[[1, 2, -1]] = np.nan, -0.0, np.nan
    compare(every_way, long, short.astype(np.int64) << 40)


@exercise
def scans() -> None:
    def every_way(long: pn.Tensor, x: pn.Tensor) -> list[pn.Tensor]:
        return [pn.cumulative_sum(long, axis=0, include_initial=True), pn.cumulative_prod(x | 1, axis=1)]

    long, x = whole_numbers((_over_a_tile(ScanSpec), 2), (3, 37))
    compare(every_way, long, x.astype(np.int8))


@exercise
def pooling() -> None:
    def every_way(x: pn.Tensor) -> list[pn.Tensor]:
        channels_last = pn.permute_dims(x, (0, 3, 1, 2))
        return [
            *with_gradients(
                partial(F.max_pool2d, kernel_size=2, stride=(1, 2), padding=1, dilation=(2, 1)), channels_last
            ),
            *with_gradients(
                partial(F.avg_pool1d, kernel_size=2, stride=1, padding=1, count_include_pad=False), x[0].mT
            ),
        ]

    compare(every_way, *whole_numbers((2, 4, 3, 16)))  # a CPU takes only whole vectors of channels


@exercise
def long_scatters() -> None:
    def every_way(x: pn.Tensor, rows: pn.Tensor, updates: pn.Tensor) -> list[pn.Tensor]:
        written = x.astype(pn.int8)
        written[rows[:40]] = updates[:40].astype(pn.int8)
        return [pn.scatter_add(x, rows[:, None], updates[:, :1]), written]

    x, updates = whole_numbers((5, 2), (1100, 2))
    rows = np.full(1100, 2)  # more of one than are added in order
    rows[:40] = np.arange(40) % 5
    compare(every_way, x, rows, updates)
