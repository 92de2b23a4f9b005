"""Lets a matrix product that cannot fuse, such as a vendor's BLAS, serve as an engine's."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from portanet.engines.interface import ComputeEngine, Kernel, Region
from portanet.engines.scalar import Accumulator, Load, Operand
from portanet.engines.specs import MapSpec, MatmulSpec
from portanet.errors import EngineError
from portanet.layout import contiguous


def with_epilogue(
    engine: ComputeEngine, spec: MatmulSpec, multiply: Callable[[Region, Region, Region], None]
) -> Kernel:
    """The spec's kernel, in two launches: `multiply(a, b, out)`, then the epilogue as one of the engine's maps.

    `a` and `b` have the spec's strides. `out` is contiguous, of `spec.dtype` and the epilogue's shape, at offset zero.
    """
    layout = contiguous(spec.epilogue.shape)
    product = Load(Operand(-1, spec.dtype, layout.strides))  # in the workspace, which is the last region
    steps = tuple(product if isinstance(step, Accumulator) else step for step in spec.epilogue.instructions)
    program = replace(spec.epilogue, instructions=steps)
    (finish,) = engine.compile([MapSpec(program, specialize=spec.specialize, sizes_vary=spec.sizes_vary)])
    if finish.workspace:
        raise EngineError("with_epilogue needs the workspace for the product, so the engine's maps must ask for none")

    def launch(regions: Sequence[Region], scalars: Sequence[np.generic]) -> None:
        multiply(regions[spec.a.slot], regions[spec.b.slot], regions[-1])
        finish.launch(regions, scalars)

    return Kernel(spec.name, launch, workspace=layout.size * spec.dtype.itemsize)
