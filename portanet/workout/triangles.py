"""The blocks of factorisations and solves."""

import numpy as np

import portanet as pn
from portanet.engines import LuSpec
from portanet.workout.comparing import EPSILON, compare, exercise, offers, whole_numbers


@exercise
def triangles() -> None:
    def factor_and_solve(a: pn.Tensor, factor: pn.Tensor, b: pn.Tensor) -> list[pn.Tensor]:
        return [pn.cholesky(a), pn.triangular_solve(factor, b, upper=False)]

    noise, b = whole_numbers((2, 11, 11), (2, 11, 19))
    factor = np.tril(noise, -1) / 8 + 2 * np.eye(11, dtype=np.float32)
    compare(factor_and_solve, factor @ factor.mT, factor, b, ulps=32, atol=32 * EPSILON)


@exercise
def pivots() -> None:
    size = 11 if offers(LuSpec) else 2  # its decomposition, of maps and gathers, needs less
    (noise,) = whole_numbers((2, size, size))
    compare(pn.linalg.slogdet, (noise / 8 + 4 * np.eye(size, dtype=np.float32))[:, ::-1], ulps=32)
