"""Reductions and row programs."""

import numpy as np
from numpy.testing import assert_array_equal

import portanet as pn
from portanet import Tensor
from portanet.nn import functional as F
from portanet.workout.comparing import compare, exercise, whole_numbers


@exercise
def reductions() -> None:
    def every_way(x: Tensor, long: Tensor, holed: Tensor, wide: Tensor) -> list[Tensor]:
        return [
            *(x.sum(0) + 1, (x * x).sum(2), x.max((0, 2)), x.min(1), pn.any(x > 2, axis=2), x.argmax(2)),
            *(long.sum(), long.sum(0), long.astype(pn.float16).sum(1), holed.max(1)),
            *(pn.prod(x.astype(pn.int32) | 1, axis=2), wide.sum(0)),
        ]

    x, long, holed, wide = whole_numbers((37, 3, 43), (2101, 2), (19, 35), (35, 259))
    holed[range(18), range(0, 35, 2)] = np.nan
    compare(every_way, x, long, holed, wide)


@exercise
def rows() -> None:
    def spread(x: Tensor, axis: int | None) -> list[Tensor]:
        """Sums of sums, with results for each row and for each point."""
        lifted = x - x.min(axis, keepdims=True)
        total = (lifted * lifted).sum(axis, keepdims=True)
        return [total + 1, pn.where(lifted > 1, total, x)]

    def every_way(x: Tensor, long: Tensor) -> list[Tensor]:
        siblings = [(x + 1).sum((0, 1)), (x * x).max((0, 1))]
        return [
            *spread(x, 2),
            *spread(x * 2, 0),
            *spread(x[:, 0, :5], 1),
            *spread(long, 0),
            *spread(long.T * 2, None),
            *siblings,
        ]

    compare(every_way, *whole_numbers((37, 2, 19), (701, 2)))
    compare(lambda x: [F.softmax(x)], *whole_numbers((3, 35)), ulps=16)


@exercise
def vectors() -> None:
    """Rows and maps that a GPU takes four elements at a time, at addresses that are aligned and that are not."""

    def every_way(x: Tensor, long: Tensor, flat: Tensor) -> list[Tensor]:
        shifted, ragged = flat[1:601].reshape(3, 200), flat[:4181].reshape(113, 37)
        return [
            *(x - x.max(1, keepdims=True), (shifted * x).sum(1), long.sum(), x.astype(pn.int64).sum(1)),
            *(x.astype(pn.int8).min(1), x.astype(pn.int64).max(1), pn.any(x > 2, axis=1)),
            *(flat[1:] + flat[:-1], pn.where(ragged > ragged[0], ragged, 0).astype(pn.float16)),
        ]

    def halves(x: Tensor, flat: Tensor) -> list[Tensor]:
        return [x @ x[0], flat[1:] * flat[:-1], flat[2:] > 0]

    x, long, flat = whole_numbers((3, 200), (33000,), (4203,))
    compare(every_way, x, long, flat)
    compare(halves, x.astype(np.float16), flat.astype(np.float16))


@exercise
def bundles() -> None:
    """Small kernels in one launch: side by side, in a chain, and beside one that takes several passes."""

    def decode(cache: Tensor, weights: Tensor, x: Tensor, place: Tensor) -> list[Tensor]:
        x = x - x.max()
        gated, key = (weights[:30] @ x) * (weights[30:60] @ x), weights[60:] @ x
        cache[place] = key[::-1] - key.min()
        return [gated, cache, cache.astype(pn.int64).sum(0)]

    compare(decode, *whole_numbers((3, 40), (100, 36), (36,)), np.array([-2]))
    compare(lambda x, long: [x.sum(1), long.sum()], *whole_numbers((3, 40), (8201,)))


@exercise
def long_sequences() -> None:
    """A CPU merges many small kernels into one launch, once they have run a few times."""

    def steps(x: Tensor) -> Tensor:
        for _ in range(40):
            x = pn.minimum(x - x.max(axis=0) + 1, 0)[::-1]
        return x

    compiled, (start,) = pn.jit(steps), whole_numbers((3, 2))
    results = [compiled(pn.asarray(start)).numpy() for _ in range(6)]
    with pn.use_engine("cpu"):
        assert_array_equal(results, [steps(pn.asarray(start)).numpy()] * len(results))
