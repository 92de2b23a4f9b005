"""The table's entries, a family to a module."""

from portanet_torch.ops import (
    composites,
    elementwise,
    indexing,
    networks,
    optimizers,
    products,
    random,
    reductions,
    shapes,
    special,
    storage,
)

__all__ = [
    "composites",
    "elementwise",
    "indexing",
    "networks",
    "optimizers",
    "products",
    "random",
    "reductions",
    "shapes",
    "special",
    "storage",
]
