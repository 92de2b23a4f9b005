"""How work is spread over a device. This is what the CPU and the GPU schedule share."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from portanet.engines import codegen
from portanet.engines.axis_specs import ScanSpec, SortSpec
from portanet.engines.codegen import WORKSPACE, KernelWriter, Point, Rows, can_vectorize
from portanet.engines.codegen.schedule import as_reduction
from portanet.engines.opencl.common import pooling
from portanet.engines.opencl.common.matmul import Product, ProductSpec
from portanet.engines.opencl.common.source import KernelSource
from portanet.engines.opencl.common.triangular import cholesky, substitute
from portanet.engines.optional_specs import (
    AttentionDropoutSpec,
    AttentionGradientSpec,
    AttentionSpec,
    CholeskySpec,
    ContractionSpec,
    PaddedContractionSpec,
    QuantizedMatmulSpec,
    RowSpec,
    TriangularSolveSpec,
    WinogradSpec,
)
from portanet.engines.scalar import Accumulator, Operand, ScalarProgram, Store
from portanet.engines.specs import KernelSpec, MatmulSpec, ReduceSpec
from portanet.engines.tuning import Case, Tiles
from portanet.layout import contiguous


@dataclass(frozen=True)
class OpenCLSchedule(codegen.Schedule[KernelSource]):
    """Writes the kernels for a spec, within a device's limits."""

    compute_units: int
    vector_bytes: int
    local_memory: int
    max_group_size: int
    tiles: Mapping[Case, Tiles] = field(default_factory=dict)
    """The tuned tiles, where they are not the default."""

    @property
    def families(self) -> frozenset[type[KernelSpec]]:
        """The optional kernel families that it writes."""
        attention = AttentionSpec, AttentionGradientSpec, AttentionDropoutSpec
        products, triangles = (ContractionSpec, QuantizedMatmulSpec), (CholeskySpec, TriangularSolveSpec)
        return frozenset({RowSpec, SortSpec, ScanSpec, *products, *attention, *triangles, *pooling.FAMILIES})

    def kernels(self, spec: KernelSpec) -> tuple[list[KernelSource], int]:
        match spec:
            case ContractionSpec() | PaddedContractionSpec() | QuantizedMatmulSpec():
                return self.product(spec)
            case CholeskySpec():
                cost = prod(spec.shape[1:]) * 4
                return [self.for_each(spec, spec.shape[:1], cholesky(spec), vectorize=False, cost=cost)], 0
            case TriangularSolveSpec(shape=(batch, size, columns)):
                cost = size * size // 8 + 1
                return [self.for_each(spec, (batch, columns), substitute(spec), vectorize=True, cost=cost)], 0
        return super().kernels(spec)

    def spares(self, spec: KernelSpec) -> list[KernelSource]:
        """Kernels that `spec` would need at other sizes, where no one kernel suits them all. They are never launched.

        Here, those are the kernels for work that is split into parts, and for work that is not.
        """
        match spec:
            case MatmulSpec() if 1 in spec.epilogue.shape[-2:]:
                return self.spares(as_reduction(spec))
            case _ if isinstance(spec, ProductSpec) and spec.dtype.is_float:
                depth = Product(spec, self.writer(spec)).depth
                return [each for span in (depth, -(-depth // 2)) for each in self._product_passes(spec, span)[0]]
            case ReduceSpec() | RowSpec():
                rows = Rows(spec)
                # Contiguous rows, as in a norm, are split only if they are both few and very long.
                if rows.count == 1 or not rows.terms_adjoin or self.part_length(rows) < rows.length:
                    spans = rows.length, -(-rows.length // 2)
                    return [each for span in spans for each in self._row_passes(rows, span)[0]]
        return []

    def product(self, spec: ProductSpec) -> tuple[list[KernelSource], int]:
        whole = Product(spec, self.writer(spec))
        return self._product_passes(spec, self.depth_of_a_part(whole) if spec.dtype.is_float else whole.depth)

    def _product_passes(self, spec: ProductSpec, span: int) -> tuple[list[KernelSource], int]:
        def multiply(epilogue: ScalarProgram) -> KernelSource:
            return self.matmul(Product(replace(spec, epilogue=epilogue), self.writer(spec), span))

        return self.split_k(spec, Product(spec, self.writer(spec), span).parts, multiply)

    def split_k(
        self, spec: ProductSpec | WinogradSpec, parts: int, multiply: Callable[[ScalarProgram], KernelSource]
    ) -> tuple[list[KernelSource], int]:
        """Split-K: a product with few results is cut along its depth, and a second kernel adds up the parts.

            [ A0 | A1 | A2 ] @ [ B0 ]   ->   workspace: A0 B0, A1 B1, A2 B2   ->   their sum, and the epilogue
                               [ B1 ]
                               [ B2 ]

        Source: github.com/NVIDIA/cutlass, media/docs/efficient_gemm.md
        """
        shape = spec.epilogue.shape
        if parts == 1:
            return [multiply(spec.epilogue)], 0
        layout = contiguous((parts, *shape))
        partials = Operand(WORKSPACE, spec.dtype, (*layout.strides[1:], layout.strides[0]))
        first = multiply(ScalarProgram(shape, (Accumulator(spec.dtype), Store(partials, 0))))

        def add_up(writer: KernelWriter, point: Point) -> list[str]:
            dialect = writer.dialect(point.lanes)
            part = Point([*point.coordinates, "part"], point.lanes, len(shape) - 1)
            return [
                f"{dialect.type(spec.dtype)} total = {dialect.literal(0, spec.dtype)};",
                f"for (int part = 0; part < {writer.size('parts', parts)}; part++)",
                f"    total += {writer.load(partials, part)};",
                *writer.run(spec.epilogue, point, accumulator="total")[0],
            ]

        second = self.for_each(spec, shape, add_up, vectorize=can_vectorize(spec.epilogue), cost=parts)
        return [first, second], layout.size * spec.dtype.itemsize

    @property
    def tuning_cases(self) -> list[Case]:
        """The kinds of product that have tiles of their own."""
        return [Case()]

    @abstractmethod
    def tile_choices(self, case: Case) -> Sequence[Tiles]:
        """The default first."""

    @abstractmethod
    def depth_of_a_part(self, product: Product) -> int:
        """How much of the depth one work-group takes."""

    @abstractmethod
    def matmul(self, product: Product) -> KernelSource: ...
