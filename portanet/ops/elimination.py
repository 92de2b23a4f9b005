"""Solves, inverses and determinants, by LU factorisation with partial pivoting."""

from typing import NamedTuple

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.ops.faults import raise_if_faulted
from portanet.ops.floats import sign
from portanet.ops.gathering import gather
from portanet.ops.grids import eye
from portanet.ops.logic import where
from portanet.ops.operands import unify
from portanet.ops.operation import operation
from portanet.ops.powers import log
from portanet.ops.primitives import broadcast, cast, copy, positions_along, reshape, step_number, zero
from portanet.ops.reductions import argmax
from portanet.ops.scans import prod
from portanet.ops.triangular import COLUMNS, ROWS, check_pivots, slice_at, square_matrices, stacked, substitute, system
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
    a = copy(stacked(a))
    rows, columns = positions_along(a, ROWS), positions_along(a, COLUMNS)
    order = copy(broadcast(rows, (*a.shape[:2], 1)))
    parity = zero(a, (len(a), 1, 1)) + 1
    for number in range(a.shape[-1]):
        step = step_number(number, a.device)
        best = argmax(where(rows >= step, abs(slice_at(a, COLUMNS, step)), -1), axis=ROWS, keepdims=True)
        swapped = where(rows == step, best, where(rows == best, step, rows))
        a, order = gather(a, broadcast(swapped, a.shape), axis=ROWS), gather(order, swapped, axis=ROWS)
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
    sides = stacked(b)
    halfway = substitute(lu, gather(sides, broadcast(order, sides.shape), axis=ROWS), upper=False, unit=True)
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
