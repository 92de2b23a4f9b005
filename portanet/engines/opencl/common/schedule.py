"""How work is spread over a device. This is what the CPU and the GPU schedule share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from portanet.engines import codegen
from portanet.engines.axis_specs import ScanSpec, SortSpec
from portanet.engines.codegen import Rows, as_reduction
from portanet.engines.codegen.products import ProductSpec, split_k
from portanet.engines.opencl.common import pooling
from portanet.engines.opencl.common.matmul import Product
from portanet.engines.opencl.common.source import KernelSource
from portanet.engines.opencl.common.triangular import cholesky, substitute
from portanet.engines.optional_specs import (
    AttentionDropoutSpec,
    AttentionGradientSpec,
    AttentionSpec,
    CholeskySpec,
    ContractionSpec,
    DepthwiseSpec,
    PaddedContractionSpec,
    QuantizedMatmulSpec,
    RowSpec,
    TriangularSolveSpec,
)
from portanet.engines.scalar import ScalarProgram
from portanet.engines.specs import KernelSpec, MatmulSpec, ReduceSpec
from portanet.engines.tuning import Case, Tiles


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
        products, triangles = (ContractionSpec, DepthwiseSpec, QuantizedMatmulSpec), (CholeskySpec, TriangularSolveSpec)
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

        return split_k(self, spec, Product(spec, self.writer(spec), span).parts, multiply)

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
