"""Factorings and solvers, on stacks of matrices."""

from typing import Any

import numpy as np

from portanet.reference import Array, Axes


def cholesky(x: Array, upper: bool = False) -> Array:
    """Of the symmetric part, so that the derivative is symmetric, as in PyTorch and JAX."""
    lower = np.linalg.cholesky((x + x.mT) / 2)
    return lower.mT if upper else lower


def cholesky_of_triangle(x: Array, upper: bool = False) -> Array:
    lower = np.tril(x.mT if upper else x)
    return cholesky(lower + np.tril(lower, -1).mT, upper)


def triangular_solve(
    a: Array,
    b: Array,
    left_side: bool = True,
    upper: bool = True,
    transpose_a: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    triangle = np.triu(a) if upper else np.tril(a)
    if unit_diagonal:
        triangle = np.where(np.eye(a.shape[-1], dtype=bool), 1, triangle)
    matrix = triangle.mT if transpose_a else triangle
    return np.linalg.solve(matrix, b) if left_side else np.linalg.solve(matrix.mT, b.mT).mT


def cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    lower = np.tril(factor.mT if upper else factor)
    return np.linalg.solve(lower @ lower.mT, b)


def vector_norm(x: Array, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Any:
    sizes = np.abs(x)
    if ord == np.inf:
        return np.max(sizes, axis, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return np.min(sizes, axis, keepdims=keepdims, initial=np.inf)
    if ord == 0:
        return np.sum(x != 0, axis, np.float64, keepdims=keepdims)
    return np.sum(sizes**ord, axis, keepdims=keepdims) ** (1 / ord)


def matmul(a: Array, b: Array) -> Any:
    """Without BLAS, which the `cpu` engine uses and which may skip a zero's product with NaN."""
    left, right = "...ik" if a.ndim > 1 else "k", "...kj" if b.ndim > 1 else "k"
    return np.einsum(f"{left},{right}->...{'i' * (a.ndim > 1)}{'j' * (b.ndim > 1)}", a, b)


def vecdot(a: Array, b: Array, axis: int = -1) -> Any:
    return np.einsum("...k,...k->...", np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1))


def einsum(subscripts: str, *operands: Array) -> Any:
    """A third operand multiplies the product of the first two, as documented: with infinities, the order shows."""
    path: Any = ["einsum_path", (0, 1), (0, 1)] if len(operands) == 3 else False
    return np.einsum(subscripts, *operands, optimize=path)
