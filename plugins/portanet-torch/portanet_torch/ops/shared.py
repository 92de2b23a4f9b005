"""What the rules of several families use."""

from collections.abc import Callable, Sequence
from typing import Any

import portanet as pn
from portanet import Tensor


def pulled_back(function: Callable[..., Tensor], grad: Tensor, *operands: Tensor) -> Any:
    """The compiler drops whatever part of the forward pass the gradients do not need."""
    out, pullback = pn.vjp(function, *operands)
    return pullback(pn.astype(grad, out.dtype).reshape(out.shape))


def per_axis(setting: Sequence[int]) -> Any:
    return setting[0] if len(setting) == 1 else tuple(setting)
