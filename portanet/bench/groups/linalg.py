"""Cholesky factors and triangular solves, beside LAPACK through whichever library calls it fastest."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import portanet as pn
from portanet.bench.frameworks import Framework
from portanet.bench.kernels import Kernel, Problem, normal
from portanet.bench.rows import Array, Row, Shapes, Target


def rows(shapes: Shapes) -> Iterator[Row]:
    size = shapes.sizes[0] if shapes.sizes else 1024
    factorings: dict[str, Kernel] = {"portanet": _cholesky, "numpy": _cholesky, "torch": _cholesky, "scipy": _potrf}
    solvers: dict[str, Kernel] = {"portanet": _portanet_solve, "torch": _torch_solve, "scipy": _trtrs}
    for suffix, shape, described in ("", (size, size), f"{size}²"), ("-batched", (1000, 32, 32), "1,000 of 32²"):
        factoring = Problem(partial(_positive_definite, shape), np.linalg.cholesky)
        yield _row(f"cholesky{suffix}", f"a Cholesky factor, {described}", factoring, factorings)
        solving = Problem(partial(_triangular_system, shape), np.linalg.solve)
        yield _row(f"solve{suffix}", f"a triangular solve with a square right side, {described}", solving, solvers)


def _row(name: str, title: str, problem: Problem, kernels: dict[str, Kernel]) -> Row:
    cases = [problem.case(framework, kernel) for framework, kernel in kernels.items()]
    return Row(name, title, cases, [Target("portanet", "speed", 0.5, list(kernels)[1:])])


def _positive_definite(shape: tuple[int, ...]) -> list[Array]:
    (x,) = normal(shape)
    return [x @ x.mT / shape[-1] + np.eye(shape[-1], dtype=np.float32)]


def _triangular_system(shape: tuple[int, ...]) -> list[Array]:
    return [np.linalg.cholesky(*_positive_definite(shape)), *normal(shape)]


def _by_columns(x: Array) -> Array:
    """As LAPACK wants it, so that no rival spends its time transposing."""
    return np.ascontiguousarray(x.mT).mT


def _cholesky(framework: Framework, x: Any) -> Callable[[], Any]:
    return partial(framework.module.linalg.cholesky, x if isinstance(x, pn.Tensor) else x.mT)  # x is symmetric


def _potrf(framework: Framework, x: Array) -> Callable[[], Any]:
    return partial(framework.module.linalg.cholesky, x.mT, lower=True, check_finite=False)


def _portanet_solve(framework: Framework, a: pn.Tensor, b: pn.Tensor) -> Callable[[], Any]:
    return partial(pn.triangular_solve, a, b, upper=False)


def _torch_solve(framework: Framework, a: Any, b: Any) -> Callable[[], Any]:
    return partial(framework.module.linalg.solve_triangular, a.mT.contiguous().mT, b.mT.contiguous().mT, upper=False)


def _trtrs(framework: Framework, a: Array, b: Array) -> Callable[[], Any]:
    solve = framework.module.linalg.solve_triangular
    return partial(solve, _by_columns(a), _by_columns(b), lower=True, check_finite=False)
