"""Weights of −1, 0 and +1."""

from typing import Any

import numpy as np

from portanet.reference import Array
from portanet.reference.linalg import matmul


def bit_linear(x: Array, weight: Array, bias: Array | None = None) -> Any:
    sizes = np.abs(weight.astype(np.float64))
    scale = sizes.sum(1) / max(weight.shape[1], 1)
    signs = np.where(sizes > scale[:, None] / 2, np.sign(weight.astype(np.float64)), 0)
    return scale * matmul(x, signs.T) + (0 if bias is None else bias)
