"""Recursive blocked Cholesky factorisation and triangular solves (forward and back substitution).

Both halve a problem until it is small, so that nearly all the work is matrix products. An engine may have kernels for
the small blocks; for one that does not, they are done a column at a time with ordinary ops.
"""

from collections.abc import Callable
from functools import partial
from math import prod

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Op, Primitive
from portanet.core.tensor import Tensor
from portanet.dtypes import DType, int64
from portanet.engines.optional_specs import BlockSpec, CholeskySpec, TriangularSolveSpec
from portanet.errors import LinAlgError, ShapeError
from portanet.layout import contiguous, with_length
from portanet.ops.faults import check, raise_if_faulted
from portanet.ops.gathering import gather
from portanet.ops.grids import tril, triu
from portanet.ops.logic import where
from portanet.ops.operands import common_shape, unify
from portanet.ops.operation import operation
from portanet.ops.powers import sqrt
from portanet.ops.primitives import (
    broadcast,
    cast,
    insert,
    positions_along,
    reshape,
    select,
    step_number,
    with_examples_merged,
    zero,
)
from portanet.ops.views import diagonal, flip

ROWS, COLUMNS = 1, 2  # of the stacks of matrices that the algorithms work on


@Primitive
def _block_kernel(*operands: Node, family: type[BlockSpec]) -> list[Node]:
    """The result is like the last operand."""
    dtype, shape = operands[-1].dtype, operands[-1].shape
    if 0 in shape:
        return [nodes.constant(0, dtype, shape)]
    return nodes.kernel(partial(family, shape), operands, [(dtype, contiguous(shape))])


_block_kernel.batching(partial(with_examples_merged, _block_kernel))


def square_matrices(name: str, a: Tensor) -> Tensor:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{name}: the shape {a.shape} is not that of square matrices, (..., n, n)")
    return a


def system(name: str, a: Tensor, b: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """(..., n, n) and (..., n, k), with one batch shape, in the dtype that they are solved in."""
    if b.ndim < 2 or b.shape[-2] != square_matrices(name, a).shape[-1]:
        raise ShapeError(
            f"{name}: matrices of shape {a.shape} need right-hand sides (..., {a.shape[-1]}, k), not {b.shape}"
        )
    batch = common_shape(name, a.shape[:-2], b.shape[:-2])
    a, b = (broadcast(cast(each, dtype.arithmetic), batch + each.shape[-2:]) for each in (a, b))
    return a, b


def stacked(x: Tensor) -> Tensor:
    return reshape(x, (prod(x.shape[:-2]), *x.shape[-2:]))


def slice_at(x: Tensor, axis: int, step: Tensor) -> Tensor:
    """Row or column number `step` of each matrix, which keeps that axis with length one."""
    return gather(x, broadcast(step, with_length(x.shape, axis, 1)), axis=axis)


def check_pivots(is_valid: Tensor, message: str) -> None:
    """Fault at a diagonal element that is not valid. In `message`, `{}` is its row."""
    rows = broadcast(positions_along(is_valid, -1), is_valid.shape)
    check(is_valid, cast(rows, int64), message=message, error=LinAlgError)


def _substitute_small(a: Tensor, b: Tensor) -> Tensor:
    if TriangularSolveSpec in a.device.info.optional_families:
        return _block_kernel(a, b, family=TriangularSolveSpec)
    rows = positions_along(b, ROWS)
    for number in range(a.shape[-1]):
        step = step_number(number, a.device)
        column = slice_at(a, COLUMNS, step)
        solved = slice_at(b, ROWS, step) / slice_at(column, ROWS, step)
        b = where(rows == step, solved, where(rows > step, b - column * solved, b))
    return b


class BlockMatrix:
    """Matrices that are filled in block by block. That is done in place, as long as no earlier state is read again."""

    def __init__(self, like: Tensor) -> None:
        self.matrices = zero(like)

    def read(self, rows: range, columns: range) -> Tensor:
        return _block(self.matrices, rows, columns)

    def write(self, rows: range, columns: range, block: Tensor) -> None:
        ranges = range(block.shape[0]), rows, columns
        if block.shape == self.matrices.shape:
            self.matrices = select(block, ranges=ranges)
        else:
            self.matrices = insert(self.matrices, block, ranges=ranges, order=(0, 1, 2))


def _block(x: Tensor, rows: range, columns: range) -> Tensor:
    return select(x, ranges=(range(x.shape[0]), rows, columns))


def halves(rows: range) -> tuple[range, range]:
    half = -(-len(rows) // (2 * BlockSpec.LARGEST)) * BlockSpec.LARGEST
    return rows[:half], rows[half:]


def minus(x: Tensor, product: Tensor) -> Tensor:
    """x − product, written with the product first so that it keeps the product's layout and fuses as its epilogue."""
    return -product + x


def _substitute(
    a: Callable[[range, range], Tensor], b: Tensor, x: BlockMatrix, rows: range, columns: range, *, upper: bool
) -> None:
    """Write into a block of `x` the solution for `b`, of the triangle `a(rows, rows)`."""
    if len(rows) > BlockSpec.LARGEST:
        first, second = halves(rows)[:: -1 if upper else 1]
        b_first, b_second = (b[:, each.start - rows.start : each.stop - rows.start] for each in (first, second))
        _substitute(a, b_first, x, first, columns, upper=upper)
        _substitute(a, minus(b_second, a(second, first) @ x.read(first, columns)), x, second, columns, upper=upper)
    elif upper:  # upside down and back to front, an upper triangle is a lower one
        x.write(rows[::-1], columns, _substitute_small(a(rows[::-1], rows[::-1]), flip(b, axis=ROWS)))
    else:
        x.write(rows, columns, _substitute_small(a(rows, rows), b))


@Op
def substitute(a: Tensor, b: Tensor, *, upper: bool, unit: bool) -> Tensor:
    """x with `triangle(a) @ x == b`, for a `system`."""
    if unit:
        a = where(positions_along(a, -1) == positions_along(a, -2), 1, a)
    sides = stacked(b)
    x = BlockMatrix(sides)
    _substitute(partial(_block, stacked(a)), sides, x, *map(range, sides.shape[1:]), upper=upper)
    return reshape(x.matrices, b.shape)


def _triangle_gradient(grad: Tensor, a: Tensor, out: Tensor, upper: bool, unit: bool) -> Tensor:
    full = -substitute(a.mT, grad, upper=not upper, unit=unit) @ out.mT
    return triu(full, k=int(unit)) if upper else tril(full, k=-int(unit))


substitute.derivatives(
    a=_triangle_gradient, b=lambda grad, a, upper, unit: substitute(a.mT, grad, upper=not upper, unit=unit)
)


@Op
def _solve_checked(a: Tensor, b: Tensor, *, name: str, upper: bool, unit: bool, dtype: DType) -> Tensor:
    a, b = system(name, a, b, dtype)
    if not unit:
        check_pivots(
            diagonal(a.detach()) != 0, f"{name}: the matrix is singular, with a zero on its diagonal in row {{}}"
        )
    return cast(substitute(a, b, upper=upper, unit=unit), dtype)


@operation()
def triangular_solve(
    a: Tensor,
    b: Tensor,
    /,
    *,
    left_side: bool = True,
    upper: bool = True,
    transpose_a: bool = False,
    unit_diagonal: bool = False,
) -> Tensor:
    """x with op(a) @ x = b, or if not `left_side`, x @ op(a) = b. op transposes if `transpose_a`.

    `a` is (..., n, n), and `b` is (..., n, k) on the left side or (..., k, n) on the right. The other triangle of `a`
    is never read, nor its diagonal if `unit_diagonal`. A zero on the diagonal raises `LinAlgError`.

    The default is the *upper* triangle, but `cholesky` gives the *lower* one: with its factor pass `upper=False`, or
    use `linalg.cholesky_solve`.
    """
    dtype, (a, b) = unify("triangular_solve", a, b, floats=True)
    square_matrices("triangular_solve", a)
    if b.ndim < 2:
        raise ShapeError(f"triangular_solve: b has shape {b.shape}, and must be a matrix; write a vector as b[:, None]")
    if bool(transpose_a) == bool(left_side):  # x @ a = b is aᵀ @ xᵀ = bᵀ
        a, upper = a.mT, not upper
    options = {"name": "triangular_solve", "upper": bool(upper), "unit": bool(unit_diagonal), "dtype": dtype}
    return raise_if_faulted(_solve_checked(a, b, **options) if left_side else _solve_checked(a, b.mT, **options).mT)


def _factor_small(a: Tensor) -> Tensor:
    if CholeskySpec in a.device.info.optional_families:
        return _block_kernel(a, family=CholeskySpec)
    rows, columns = positions_along(a, ROWS), positions_along(a, COLUMNS)
    for number in range(a.shape[-1]):
        step = step_number(number, a.device)
        column = slice_at(a, COLUMNS, step)
        column = where(rows >= step, column / sqrt(slice_at(column, ROWS, step)), 0)
        a = where(columns == step, column, where(columns > step, a - column * column.mT, a))
    return a


def _factor(a: Tensor, transposed: BlockMatrix, rows: range) -> None:
    """Write the transpose of the factor of `a` on the diagonal at `rows`. Substitution yields its rows directly."""
    if len(rows) <= BlockSpec.LARGEST:
        transposed.write(rows, rows, _factor_small(a).mT)
        return
    top, bottom = halves(rows)
    half = len(top)
    _factor(a[:, :half, :half], transposed, top)
    _substitute(lambda *at: transposed.read(*at[::-1]).mT, a[:, half:, :half].mT, transposed, top, bottom, upper=False)
    beside = transposed.read(top, bottom)
    _factor(minus(a[:, half:, half:], beside.mT @ beside), transposed, bottom)


@Op
def _cholesky(a: Tensor) -> Tensor:
    matrices = stacked(a)
    if a.shape[-1] <= BlockSpec.LARGEST:
        factor = _factor_small(matrices)
    else:
        transposed = BlockMatrix(matrices)
        _factor(matrices, transposed, range(a.shape[-1]))
        factor = transposed.matrices.mT
    check_pivots(
        diagonal(factor) > 0,
        "cholesky: the matrix is not positive definite, as row {} shows; if it is meant to be, add a little to its "
        "diagonal or use float64",
    )
    return reshape(factor, a.shape)


@Op
def _cholesky_gradient(grad: Tensor, factor: Tensor) -> Tensor:
    """L⁻ᵀ S L⁻¹, where S is half of the lower triangle of Lᵀ·grad, mirrored.

    This is Iain Murray's symbolic rule: `_chol_symbolic_rev` in github.com/imurray/chol-rev.
    """
    lower = tril(factor.mT @ tril(grad))
    mirrored = (lower + tril(lower, k=-1).mT) / 2
    half_solved = substitute(factor.mT, mirrored, upper=True, unit=False)
    return substitute(factor.mT, half_solved.mT, upper=True, unit=False)


_cholesky.derivatives(a=lambda grad, out: _cholesky_gradient(grad, out))


@operation()
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The lower triangular L with L @ Lᵀ = x, or with `upper` its transpose, for symmetric (..., n, n).

    Only that triangle of `x` is read, and the gradient is symmetric. A matrix that is not positive definite raises
    `LinAlgError`. To solve with the factor, use `linalg.cholesky_solve`: `triangular_solve` defaults to the *upper*
    triangle.
    """
    dtype, (a,) = unify("cholesky", x, floats=True)
    a = cast(square_matrices("cholesky", a), dtype.arithmetic)
    return raise_if_faulted(cast(_cholesky(a.mT).mT if upper else _cholesky(a), dtype))


@operation()
def cholesky_solve(b: Tensor, factor: Tensor, /, upper: bool = False) -> Tensor:
    """x with a @ x = b, given `factor = cholesky(a, upper=upper)`. `b` is (..., n, k), or a vector (n,)."""
    dtype, (b, factor) = unify("cholesky_solve", b, factor, floats=True)
    lower = square_matrices("cholesky_solve", factor).mT if upper else factor
    columns = b[:, None] if b.ndim == 1 else b
    halfway = _solve_checked(lower, columns, name="cholesky_solve", upper=False, unit=False, dtype=dtype.arithmetic)
    x = cast(substitute(*system("cholesky_solve", lower.mT, halfway, dtype), upper=True, unit=False), dtype)
    return raise_if_faulted(x[..., 0] if b.ndim == 1 else x)
