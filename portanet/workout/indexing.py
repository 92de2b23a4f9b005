"""Gathers and scatters."""

import numpy as np

import portanet as pn
from portanet.workout.comparing import compare, exercise, whole_numbers, with_gradients


@exercise
def indexing() -> None:
    def every_way(x: pn.Tensor, rows: pn.Tensor) -> list[pn.Tensor]:
        written = x.astype(pn.bfloat16)
        written[:, rows] = written[:, :4]
        return [*with_gradients(lambda x: x[rows], x), x[:, rows], written, pn.concat([x.T, x.T[::-1]])]

    (x,), rows = whole_numbers((7, 19)), np.array([4, 0, 4, 6])
    compare(every_way, x, rows)
    compare(pn.jit(lambda x, rows: [x[rows] - x[6 - rows], 2 * x.T[:, rows].T, 2 * x[:, rows]]), x, rows)
    with np.testing.assert_raises_regex(IndexError, "7"):
        pn.jit(every_way)(pn.asarray(x), pn.asarray(rows + 1))[0].numpy()
