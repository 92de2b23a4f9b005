"""A whole portanet engine, with only what is required. Copy it, and move one piece at a time onto your device.

The "device" here is a block of host memory, and NumPy does its arithmetic. portanet has already validated, promoted and
broadcast whatever reaches an engine, and never sends it an empty array.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import portanet as pn
from portanet.engines import (
    ComputeEngine,
    DeviceInfo,
    EngineFactory,
    Evaluator,
    GatherSpec,
    Kernel,
    KernelSpec,
    MapSpec,
    MatmulSpec,
    ReduceSpec,
    Region,
    ScatterSpec,
    host_view,
)

__all__ = ["Memory", "StarterEngine"]

Scalars: TypeAlias = Sequence[np.generic]
Mapped: TypeAlias = Sequence[tuple[bytearray, int]]  # regions, in the form that Evaluator and host_view take
Routine: TypeAlias = Callable[[Mapped, Scalars], object]


@pn.hookimpl
def portanet_engines() -> dict[str, EngineFactory]:
    """Each name, with what makes its engine. That is called only when the engine is wanted: load drivers there."""
    return {"starter": StarterEngine}


class Memory:
    """A buffer. portanet only hands it back, so yours can be any object that frees its memory when it is dropped."""

    def __init__(self, nbytes: int) -> None:
        if nbytes > sys.maxsize:
            raise MemoryError
        self.contents = bytearray(nbytes)


class StarterEngine(ComputeEngine):
    """One device."""

    interface_version = 1

    def describe(self) -> DeviceInfo:
        # An engine that compiles gives another kind than "host", and the conformance suite then asks for fewer kernels.
        return DeviceInfo(name="Starter device", platform="portanet-starter", kind="host")

    def allocate(self, nbytes: int) -> Memory:
        """portanet pools buffers, so this is seldom called. Raise `MemoryError` if there is no room."""
        return Memory(nbytes)

    def upload(self, buffer: Memory, data: NDArray[np.uint8]) -> None:
        memoryview(buffer.contents)[: data.size] = data.data

    def download(self, buffer: Memory, start: int, out: NDArray[np.uint8]) -> None:
        out[:] = np.frombuffer(buffer.contents, np.uint8, out.size, start)

    def synchronize(self) -> None:
        """Every launch here is over when it returns. If yours are queued, wait for them here and in `download`."""

    def compile(self, specs: Sequence[KernelSpec]) -> list[Kernel]:
        """portanet keeps the kernels, so do here whatever need not be done at each launch."""
        return [Kernel(spec.name, partial(launch, routine_for(spec))) for spec in specs]


def launch(routine: Routine, regions: Sequence[Region], scalars: Scalars) -> None:
    """A region is a buffer and an offset in elements. A spec's operands name theirs by its position, the slot."""
    with np.errstate(all="ignore"):  # overflow and NaN are results, not errors
        routine([(buffer.contents, offset) for buffer, offset in regions], scalars)


def routine_for(spec: KernelSpec) -> Routine:
    """Every op in portanet, with its derivatives, comes down to these five families."""
    match spec:
        case MapSpec():
            return map_routine(spec)
        case ReduceSpec():
            return reduce_routine(spec)
        case MatmulSpec():
            return matmul_routine(spec)
        case GatherSpec():
            return gather_routine(spec)
        case ScatterSpec():
            return scatter_routine(spec)
    raise NotImplementedError(f"{type(spec).__name__} is not among the optional_families that describe() gives")


def map_routine(spec: MapSpec) -> Routine:
    """Run a scalar program, which is some loads, some arithmetic and some stores, at every point of a shape."""
    return Evaluator(spec.program)


def reduce_routine(spec: ReduceSpec) -> Routine:
    """One program gives the terms, and another takes each total on from there and stores it."""
    terms, epilogue = Evaluator(spec.terms), Evaluator(spec.epilogue)
    combine: np.ufunc = getattr(np, spec.reduction)  # add, multiply, maximum or minimum

    def run(regions: Mapped, scalars: Scalars) -> None:
        values = np.broadcast_to(terms(regions, scalars), spec.terms.shape)
        # Along a contiguous axis NumPy sums in pairs. A plain running sum of many float32 terms would drift too far.
        rows = np.ascontiguousarray(values).reshape(*spec.epilogue.shape, -1)
        epilogue(regions, scalars, combine.reduce(rows, axis=-1, dtype=spec.dtype.numpy))

    return run


def matmul_routine(spec: MatmulSpec) -> Routine:
    """A batch of matrix products, then a program that may add a bias, apply an activation, and store."""
    *batch, rows, columns = spec.epilogue.shape
    epilogue = Evaluator(spec.epilogue)

    def run(regions: Mapped, scalars: Scalars) -> None:
        # Operands have any strides: a transposed one is not copied, and a broadcast one has strides of zero.
        a = host_view(spec.a, (*batch, rows, spec.depth), regions)
        b = host_view(spec.b, (*batch, spec.depth, columns), regions)
        # Half precision is only for storage, so spec.dtype is then float32.
        epilogue(regions, scalars, a.astype(spec.dtype.numpy, copy=False) @ b.astype(spec.dtype.numpy, copy=False))

    return run


def gather_routine(spec: GatherSpec) -> Routine:
    """Read at indices along one axis. They have been checked already."""

    def run(regions: Mapped, scalars: Scalars) -> None:
        source = host_view(spec.source, indexed_shape(spec), regions)
        host_view(spec.out, spec.shape, regions)[...] = source[indexed_points(spec, regions)]

    return run


def scatter_routine(spec: ScatterSpec) -> Routine:
    """Write or add at indices along one axis. Where an index repeats, its updates apply in order."""

    def run(regions: Mapped, scalars: Scalars) -> None:
        target = host_view(spec.target, indexed_shape(spec), regions)
        # Flat, because NumPy would walk arrays of several axes in the order of their memory.
        points = tuple(np.broadcast_to(each, spec.shape).ravel() for each in indexed_points(spec, regions))
        updates = host_view(spec.updates, spec.shape, regions).flatten()
        if spec.accumulate:
            np.add.at(target, points, updates)
        else:
            target[points] = updates

    return run


def indexed_shape(spec: GatherSpec | ScatterSpec) -> tuple[int, ...]:
    """The shape of the array that the indices point into."""
    return (*spec.shape[: spec.axis], spec.extent, *spec.shape[spec.axis + 1 :])


def indexed_points(spec: GatherSpec | ScatterSpec, regions: Mapped) -> tuple[NDArray[Any], ...]:
    """For each point of the spec's shape, its own coordinates, with the one along `axis` replaced by its index."""
    coordinates = list(np.indices(spec.shape, sparse=True))
    coordinates[spec.axis] = host_view(spec.indices, spec.shape, regions)
    return tuple(coordinates)
