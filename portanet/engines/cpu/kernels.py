"""The five kernel families in NumPy."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from portanet.engines.evaluate import UFUNCS, Evaluator, host_view
from portanet.engines.interface import Kernel, Region
from portanet.engines.scalar import Operand
from portanet.engines.specs import GatherSpec, KernelSpec, MapSpec, MatmulSpec, ReduceSpec, ScatterSpec
from portanet.errors import EngineError
from portanet.layout import Shape

Regions: TypeAlias = Sequence[Region]
Scalars: TypeAlias = Sequence[np.generic]

_LONGEST_FLOAT32_SUM = 256


@singledispatch
def build(spec: KernelSpec) -> Kernel:
    raise EngineError(f"the cpu engine has no kernel for {type(spec).__name__}")


@build.register
def _map(spec: MapSpec) -> Kernel:
    program = Evaluator(spec.program)

    def launch(regions: Regions, scalars: Scalars) -> None:
        program(regions, scalars)

    return Kernel(spec.name, launch)


@build.register
def _reduce(spec: ReduceSpec) -> Kernel:
    terms, epilogue = Evaluator(spec.terms), Evaluator(spec.epilogue)
    axes = tuple(range(-len(spec.reduced_shape), 0))
    # NumPy sums pairwise only along a contiguous axis; along any other, a long float32 sum would drift.
    is_long_sum = spec.reduction == "add" and spec.dtype.is_float and np.prod(spec.reduced_shape) > _LONGEST_FLOAT32_SUM
    running = np.float64 if is_long_sum else spec.dtype.numpy

    def launch(regions: Regions, scalars: Scalars) -> None:
        values = np.broadcast_to(terms(regions, scalars), spec.terms.shape)
        with np.errstate(all="ignore"):
            result = UFUNCS[spec.reduction].reduce(values, axes, running).astype(spec.dtype.numpy, copy=False)
        epilogue(regions, scalars, result)

    return Kernel(spec.name, launch)


@build.register
def _matmul(spec: MatmulSpec) -> Kernel:
    epilogue = Evaluator(spec.epilogue)
    *batch, rows, columns = spec.epilogue.shape

    def launch(regions: Regions, scalars: Scalars) -> None:
        a = host_view(spec.a, (*batch, rows, spec.depth), regions).astype(spec.dtype.numpy, copy=False)
        b = host_view(spec.b, (*batch, spec.depth, columns), regions).astype(spec.dtype.numpy, copy=False)
        with np.errstate(all="ignore"):
            product = a @ b
        epilogue(regions, scalars, product)

    return Kernel(spec.name, launch)


@build.register
def _gather(spec: GatherSpec) -> Kernel:
    def launch(regions: Regions, scalars: Scalars) -> None:
        source, points = _indexed(spec, spec.source, regions)
        host_view(spec.out, spec.shape, regions)[...] = source[points]

    return Kernel(spec.name, launch)


@build.register
def _scatter(spec: ScatterSpec) -> Kernel:
    def launch(regions: Regions, scalars: Scalars) -> None:
        target, points = _indexed(spec, spec.target, regions)
        updates = host_view(spec.updates, spec.shape, regions)
        if spec.accumulate:
            with np.errstate(all="ignore"):
                np.add.at(target, points, updates)
        else:
            # NumPy walks its operands in memory order, which must be index order for the last duplicate to win.
            target[tuple(np.asarray(part, order="C") if isinstance(part, np.ndarray) else part for part in points)] = (
                np.ascontiguousarray(updates)
            )

    return Kernel(spec.name, launch)


def _indexed(
    spec: GatherSpec | ScatterSpec, operand: Operand, regions: Regions
) -> tuple[NDArray[Any], tuple[Any, ...]]:
    """The indexed operand, and the NumPy index that picks the spec's points from it."""
    shape: Shape = (*spec.shape[: spec.axis], spec.extent, *spec.shape[spec.axis + 1 :])
    indices = host_view(spec.indices, spec.shape, regions)
    others = [axis for axis in range(len(shape)) if axis != spec.axis]
    points: list[Any]
    if any(spec.indices.strides[axis] for axis in others):
        points = list(np.indices(spec.shape, sparse=True))
        points[spec.axis] = indices
    else:  # one list of indices serves every row, and NumPy copies whole slices far faster
        points = [slice(None)] * len(shape)
        points[spec.axis] = indices[tuple(0 if axis in others else slice(None) for axis in range(len(shape)))]
    return host_view(operand, shape, regions), tuple(points)
