"""The norm of many tensors taken together."""

import math
from collections.abc import Sequence

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import float32
from portanet.ops.arithmetic import maximum
from portanet.ops.powers import sqrt
from portanet.ops.primitives import cast, rounded, total
from portanet.ops.statistics import vector_norm


def total_norm(tensors: Sequence[Tensor], order: float) -> Tensor:
    """(Σ |x|^order)^(1/order) over every element, or for ∞ the largest |x|, on the first tensor's device.

    Its arithmetic and its result are at least `float32`, where the squares of `float16` values do not overflow.
    """
    so_far = literal(0, float32, tensors[0].device)
    for tensor in tensors:
        so_far = _with_terms_of(
            tensor, so_far if so_far.device is tensor.device else so_far.to_device(tensor.device), order=order
        )
    norm = so_far if order in (1, math.inf) else sqrt(so_far) if order == 2 else so_far ** (1 / order)
    return norm.to_device(tensors[0].device)


@Op
def _with_terms_of(x: Tensor, so_far: Tensor, *, order: float) -> Tensor:
    x = cast(rounded(x), x.dtype.arithmetic)  # rounding is where a half-precision value overflows
    if order == math.inf:
        return maximum(so_far, vector_norm(x, ord=order))
    terms = abs(x) if order == 1 else x * x if order == 2 else abs(x) ** order
    return so_far + total(terms, axes=tuple(range(x.ndim)))
