"""Unit vectors, and the angles between them. They are computed in the `stable` slot."""

from collections.abc import Sequence

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.dtypes import DType
from portanet.errors import ArgumentError
from portanet.layout import with_length
from portanet.ops.arithmetic import clip
from portanet.ops.casting import stable_dtype
from portanet.ops.operands import as_axes, as_axis, as_real, as_tensor, common_shape, require, unify
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.primitives import broadcast, cast, total
from portanet.ops.statistics import vector_norm

__all__ = ["cosine_similarity", "normalize"]


@operation(compute="nothing", pytorch_names=True)
def normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """input / max(‖input‖ₚ, eps), where the norm is taken along `dim`. The shape and the dtype stay."""
    x = as_tensor("normalize", input)
    require("normalize", x.dtype, FLOATS)
    axes, order, eps = as_axes("normalize", dim, x.ndim), as_real("normalize", p), _least_norm("normalize", eps)
    return _normalize(x, axes=axes, order=order, eps=eps, working=stable_dtype(x).arithmetic)


@operation(compute="nothing", pytorch_names=True)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Σ x1 · x2 / (max(‖x1‖, eps) · max(‖x2‖, eps)) along `dim`, which is dropped. The shapes broadcast."""
    name = "cosine_similarity"
    dtype, (a, b) = unify(name, x1, x2)
    require(name, dtype, FLOATS)
    axis, eps = as_axis(name, dim, len(common_shape(name, a.shape, b.shape))), _least_norm(name, eps)
    return _cosine_similarity(a, b, axis=axis, eps=eps, working=stable_dtype(a, b).arithmetic, dtype=dtype)


def _least_norm(name: str, eps: float) -> float:
    if not as_real(name, eps) >= 0:
        raise ArgumentError(f"{name}: eps is {eps}, and is the least norm to divide by; use a small positive number")
    return float(eps)


def _unit(x: Tensor, axes: tuple[int, ...], order: float, eps: float) -> Tensor:
    return x / clip(vector_norm(x, axis=axes, keepdims=True, ord=order), min=eps) if x.size else x


@Op
def _normalize(x: Tensor, *, axes: tuple[int, ...], order: float, eps: float, working: DType) -> Tensor:
    return cast(_unit(cast(x, working), axes, order, eps), x.dtype)


@Op
def _cosine_similarity(a: Tensor, b: Tensor, *, axis: int, eps: float, working: DType, dtype: DType) -> Tensor:
    shape = common_shape("cosine_similarity", a.shape, b.shape)

    def unit(x: Tensor) -> Tensor:
        """Broadcast along `axis` alone, so that comparing all pairs takes each norm once."""
        own = (1,) * (len(shape) - x.ndim) + x.shape
        return _unit(broadcast(cast(x, working), with_length(own, axis, shape[axis])), (axis,), 2, eps)

    return cast(total(unit(a) * unit(b), axes=(axis,)), dtype)
