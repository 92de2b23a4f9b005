"""Solves, inverses and determinants, by recursive blocked LU factorisation with partial pivoting."""

from functools import partial
from typing import NamedTuple

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Op, Primitive
from portanet.core.tensor import Tensor
from portanet.dtypes import int64
from portanet.engines.optional_specs import LuSpec
from portanet.layout import contiguous, dense
from portanet.ops.faults import raise_if_faulted
from portanet.ops.floats import sign
from portanet.ops.gathering import gather
from portanet.ops.grids import eye
from portanet.ops.joining import join
from portanet.ops.logic import where
from portanet.ops.operands import unify
from portanet.ops.operation import operation
from portanet.ops.powers import log
from portanet.ops.primitives import (
    broadcast,
    cast,
    copy,
    positions_along,
    reshape,
    step_number,
    with_examples_merged,
    zero,
)
from portanet.ops.reductions import argmax
from portanet.ops.scans import prod
from portanet.ops.triangular import (
    COLUMNS,
    ROWS,
    BlockMatrix,
    check_pivots,
    halves,
    minus,
    slice_at,
    square_matrices,
    stacked,
    substitute,
    system,
)
from portanet.ops.views import diagonal


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class _Factors(NamedTuple):
    """For a stack of matrices, `a[order]` is L @ U. `lu` holds U, and below the diagonal the unit triangle L."""

    lu: Tensor
    order: Tensor
    parity: Tensor


@Op
def _factor(a: Tensor) -> _Factors:
    return _factor_columns(stacked(a))


def _factor_columns(a: Tensor) -> _Factors:
    """Factor the left half, solve for what lies beside it, and factor the Schur complement, as LAPACK's getrf2 does."""
    if a.shape[COLUMNS] <= LuSpec.WIDEST:
        return _factor_panel(a)
    first, second = halves(range(a.shape[COLUMNS]))
    half = len(first)
    left = _factor_columns(a[..., :half])
    right, top, below = _rows_at(a[..., half:], left.order), left.lu[:, :half], left.lu[:, half:]
    beside = substitute(top, right[:, :half], upper=False, unit=True)
    rest = _factor_columns(minus(right[:, half:], below @ beside))
    lu = BlockMatrix(a)
    lu.write(first, first, top)
    lu.write(first, second, beside)
    lu.write(range(half, a.shape[ROWS]), first, _rows_at(below, rest.order))
    lu.write(range(half, a.shape[ROWS]), second, rest.lu)
    order = join([left.order[:, :half], _rows_at(left.order[:, half:], rest.order)], ROWS)
    return _Factors(lu.matrices, order, left.parity * rest.parity)


def _rows_at(x: Tensor, order: Tensor) -> Tensor:
    return gather(x, broadcast(order, x.shape), axis=ROWS)


@Primitive
def _panel_kernel(a: Node) -> list[Node]:
    results = (a.dtype, dense(a.shape, (0, 2, 1))), (int64, contiguous(a.shape[:2])), (a.dtype, contiguous(a.shape[:1]))
    return nodes.kernel(partial(LuSpec, a.shape), [a], results)


_panel_kernel.batching(partial(with_examples_merged, _panel_kernel))


def _factor_panel(a: Tensor) -> _Factors:
    if LuSpec in a.device.info.optional_families and a.size:
        lu, order, parity = _panel_kernel.several(a)
        return _Factors(lu, order[..., None], parity)
    a = copy(a)
    rows, columns = positions_along(a, ROWS), positions_along(a, COLUMNS)
    order = copy(broadcast(rows, (*a.shape[:2], 1)))
    parity = zero(a, (len(a), 1, 1)) + 1
    for number in range(a.shape[-1]):
        step = step_number(number, a.device)
        best = argmax(where(rows >= step, abs(slice_at(a, COLUMNS, step)), -1), axis=ROWS, keepdims=True)
        swapped = where(rows == step, best, where(rows == best, step, rows))
        a, order = _rows_at(a, swapped), _rows_at(order, swapped)
        parity = where(best == step, parity, -parity)
        column = slice_at(a, COLUMNS, step)
        pivot = slice_at(column, ROWS, step)
        multipliers = column / where(pivot == 0, 1, pivot)  # under a zero pivot there are only zeros
        eliminated = where(columns == step, multipliers, a - multipliers * slice_at(a, ROWS, step))
        a = where((rows > step) & (columns >= step), eliminated, a)
    return _Factors(a, order, reshape(parity, (len(a),)))


@Op
def _solve(a: Tensor, b: Tensor, *, name: str | None) -> Tensor:
    """With a `name`, a singular matrix is an error."""
    lu, order, _ = _factor.several(a)
    if name is not None:
        check_pivots(diagonal(lu) != 0, f"{name}: the matrix is singular, as its column {{}} depends on earlier ones")
    halfway = substitute(lu, _rows_at(stacked(b), order), upper=False, unit=True)
    return reshape(substitute(lu, halfway, upper=True, unit=False), b.shape)


_solve.derivatives(
    a=lambda grad, a, out: -_solve(a.mT, grad, name=None) @ out.mT, b=lambda grad, a: _solve(a.mT, grad, name=None)
)


def _inverse(a: Tensor, name: str | None = None) -> Tensor:
    return _solve(a, broadcast(eye(a.shape[-1], dtype=a.dtype, device=a.device), a.shape), name=name)


@Op
def _det(a: Tensor) -> Tensor:
    lu, _, parity = _factor.several(a)
    return reshape(parity * prod(diagonal(lu), axis=-1), a.shape[:-2])


@Op
def _sign_and_log(a: Tensor) -> list[Tensor]:
    lu, _, parity = _factor.several(a)
    pivots = diagonal(lu)
    signs = parity * prod(sign(pivots), axis=-1) + 0  # which turns −0 into 0
    return [reshape(each, a.shape[:-2]) for each in (signs, log(abs(pivots)).sum(-1))]


_as_log_det = Op(lambda a, known: known).derivatives(
    a=lambda grad, a: grad[..., None, None] * _inverse(a).mT, known=None
)
_det.derivatives(a=lambda grad, a, out: (grad * out)[..., None, None] * _inverse(a).mT)


@operation()
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """x with x1 @ x = x2, for (..., n, n) and either (..., n, k) or a vector (n,).

    A singular x1 raises `LinAlgError`.
    """
    dtype, (a, b) = unify("solve", x1, x2, floats=True)
    x = cast(_solve(*system("solve", a, b[:, None] if b.ndim == 1 else b, dtype), name="solve"), dtype)
    return raise_if_faulted(x[..., 0] if b.ndim == 1 else x)


@operation()
def inv(x: Tensor, /) -> Tensor:
    """The inverses of (..., n, n). A singular matrix raises `LinAlgError`."""
    dtype, (a,) = unify("inv", x, floats=True)
    return raise_if_faulted(cast(_inverse(cast(square_matrices("inv", a), dtype.arithmetic), "inv"), dtype))


@operation()
def det(x: Tensor, /) -> Tensor:
    """The determinants of (..., n, n). The derivative is det(x)·x⁻ᵀ, which is NaN for a singular matrix."""
    dtype, (a,) = unify("det", x, floats=True)
    return cast(_det(cast(square_matrices("det", a), dtype.arithmetic)), dtype)


@operation()
def slogdet(x: Tensor, /) -> Slogdet:
    """The `sign` of each determinant of (..., n, n), and `logabsdet`, log |det|: 0 and −∞ if it is singular."""
    dtype, (a,) = unify("slogdet", x, floats=True)
    a = cast(square_matrices("slogdet", a), dtype.arithmetic)
    signs, logarithms = _sign_and_log.several(a)
    return Slogdet(cast(signs, dtype), cast(_as_log_det(a, logarithms), dtype))
