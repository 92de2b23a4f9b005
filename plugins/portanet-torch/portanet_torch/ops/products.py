"""Matrix products, distances, and the linear algebra that portanet has."""

from typing import Any

import torch

import portanet as pn
from portanet import Tensor
from portanet_torch.ops.shared import pulled_back
from portanet_torch.table import decomposition, lowering


def _added(x: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """With β = 0, a NaN in `x` does not spread."""
    product = product if alpha == 1 else product * (alpha if product.dtype.is_float else int(alpha))
    if beta == 0:
        return product
    return product + (x if beta == 1 else x * (beta if x.dtype.is_float else int(beta)))


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype is not b.dtype:
        raise RuntimeError(f"the operands of a product must have the same dtype, but got {a.dtype} and {b.dtype}")
    return a @ b


lowering("mm.default", "bmm.default", "mv", "dot", "vdot")(_product)
lowering("addmm.default", "baddbmm.default", "addmv")(lambda x, a, b, *factors: _added(x, _product(a, b), *factors))
lowering("addbmm")(lambda x, a, b, *factors: _added(x, pn.einsum("bik,bkj->ij", a, b), *factors))


def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    return pn.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=p)


lowering("_cdist_forward")(lambda a, b, p, mode: _distances(a, b, p))


@lowering("_cdist_backward")
def _distances_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Any:
    batch = pn.broadcast_to(a, (*grad.shape[:-1], a.shape[-1]))
    return pulled_back(lambda a: _distances(a, b, p), grad, batch)[0] if grad.size else None


@decomposition("_pdist_forward")
def _pairwise(x: torch.Tensor, p: float = 2) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, 1)


@decomposition("_pdist_backward")
def _pairwise_backward(grad: torch.Tensor, x: torch.Tensor, p: float, distances: torch.Tensor) -> Any:
    pairs = tuple(torch.triu_indices(len(x), len(x), 1, device=x.device))
    upper = grad.new_zeros((len(x), len(x))).index_put(pairs, grad)
    return torch.ops.aten._cdist_backward(upper + upper.T, x, x, p, upper)


lowering("cholesky")(lambda x, upper: pn.cholesky(x, upper=upper))
lowering("_cholesky_solve_helper")(pn.linalg.cholesky_solve)
lowering("cholesky_inverse")(
    lambda x, upper: pn.linalg.cholesky_solve(pn.broadcast_to(pn.eye(x.shape[-1], dtype=x.dtype), x.shape), x, upper)
)


@lowering("linalg_solve_triangular")
def _solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool, unit_diagonal: bool) -> Tensor:
    return pn.triangular_solve(a, b, left_side=left, upper=upper, unit_diagonal=unit_diagonal)


@lowering("triangular_solve")
def _triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit_diagonal: bool) -> list[Tensor]:
    x = pn.triangular_solve(a, b, upper=upper, transpose_a=transpose, unit_diagonal=unit_diagonal)
    return [x, pn.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))]


# These raise portanet's error for a singular or indefinite matrix, so their `info` is always zero.
lowering("linalg_cholesky_ex")(lambda x, upper, check: [pn.cholesky(x, upper=upper), None])
lowering("linalg_inv_ex")(lambda x, check: [pn.linalg.inv(x), None])
