"""The ops, a file a family. `portanet` itself exports the public ones.

Nothing is imported here at run time, so that `Tensor` can name this package before the ops exist.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from portanet.ops import (
        arithmetic,
        bits,
        casting,
        creation,
        gradients,
        indexing,
        inspection,
        logic,
        operands,
        powers,
        products,
        reductions,
        rounding,
        statistics,
        views,
        writes,
    )

    __all__ = [
        "arithmetic", "bits", "casting", "creation", "gradients", "indexing", "inspection", "logic", "operands",
        "powers", "products", "reductions", "rounding", "statistics", "views", "writes",
    ]  # fmt: skip
