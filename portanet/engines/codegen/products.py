"""What every schedule's matrix products share."""

from collections.abc import Callable
from typing import TypeAlias

from portanet.engines.codegen.rows import can_vectorize
from portanet.engines.codegen.schedule import Schedule, Source
from portanet.engines.codegen.writer import WORKSPACE, KernelWriter, Point
from portanet.engines.optional_specs import ContractionSpec, PaddedContractionSpec, QuantizedMatmulSpec, WinogradSpec
from portanet.engines.scalar import Accumulator, Operand, ScalarProgram, Store
from portanet.engines.specs import MatmulSpec
from portanet.layout import Shape, contiguous

ProductSpec: TypeAlias = MatmulSpec | ContractionSpec | PaddedContractionSpec | QuantizedMatmulSpec


def nests_of(spec: ProductSpec) -> tuple[Shape, Shape, Shape]:
    """The axes of the rows, of the depth and of the columns."""
    if isinstance(spec, MatmulSpec | QuantizedMatmulSpec):
        return spec.epilogue.shape[-2:-1], (spec.depth,), spec.epilogue.shape[-1:]
    return spec.rows, spec.depth, spec.columns


def split_k(
    schedule: Schedule[Source],
    spec: ProductSpec | WinogradSpec,
    parts: int,
    multiply: Callable[[ScalarProgram], Source],
) -> tuple[list[Source], int]:
    """Split-K: a product with few results is cut along its depth, and a second kernel adds up the parts.

        [ A0 | A1 | A2 ] @ [ B0 ]   ->   workspace: A0 B0, A1 B1, A2 B2   ->   their sum, and the epilogue
                           [ B1 ]
                           [ B2 ]

    `multiply` writes the product with a given epilogue. With several `parts`, that has the part as one more axis.

    Source: github.com/NVIDIA/cutlass, media/docs/efficient_gemm.md
    """
    shape, dtype = spec.epilogue.shape, spec.dtype
    if parts == 1:
        return [multiply(spec.epilogue)], 0
    layout = contiguous((parts, *shape))
    partials = Operand(WORKSPACE, dtype, (*layout.strides[1:], layout.strides[0]))
    first = multiply(ScalarProgram(shape, (Accumulator(dtype), Store(partials, 0))))

    def add_up(writer: KernelWriter, point: Point) -> list[str]:
        dialect = writer.dialect(point.lanes)
        part = Point([*point.coordinates, "part"], point.lanes, len(shape) - 1)
        add = [
            dialect.declare("term", dtype, writer.load(partials, part)),
            dialect.assign("total", writer.apply("add", dtype, "total", "term", lanes=point.lanes)),
        ]
        return [
            dialect.declare("total", dtype, dialect.literal(0, dtype), varies=True),
            *dialect.loop("part", "0", f"part < {writer.size('parts', parts)}", "1", add),
            *writer.run(spec.epilogue, point, accumulator="total")[0],
        ]

    second = schedule.for_each(spec, shape, add_up, vectorize=can_vectorize(spec.epilogue), cost=parts)
    return [first, second], layout.size * dtype.itemsize
