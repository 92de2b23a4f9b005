"""The table's entries, a family to a module. Importing one adds its entries."""

from portanet_torch.ops import (  # noqa: F401
    composites,
    convolution,
    ctc,
    elementwise,
    indexing,
    norms,
    optimizers,
    pooling,
    products,
    random,
    recurrent,
    reductions,
    resampling,
    shapes,
    special,
    storage,
)
