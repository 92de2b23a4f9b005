"""The schedule for GPUs: a work-item a point, coalesced reads, and cooperation through local memory."""

from dataclasses import replace

from portanet.dtypes import float16, float32
from portanet.engines.axis_specs import PoolSpec, ScanSpec, SortSpec
from portanet.engines.codegen import Body, Pass, Rows
from portanet.engines.opencl.common import pooling
from portanet.engines.opencl.common.attention import AnyAttentionSpec
from portanet.engines.opencl.common.lines import with_length
from portanet.engines.opencl.common.matmul import Product
from portanet.engines.opencl.common.source import KernelSource
from portanet.engines.opencl.gpu import (
    attention,
    bundles,
    decoding,
    maps,
    matvec,
    products,
    scan,
    scatter,
    sort,
)
from portanet.engines.opencl.gpu import rows as row_kernels
from portanet.engines.opencl.gpu.products import ProductTiles
from portanet.engines.opencl.gpu.target import GpuTarget
from portanet.engines.opencl.gpu.tuned import default_tiles
from portanet.engines.optional_specs import AttentionSpec, BundleSpec, PaddedContractionSpec, QuantizedMatmulSpec
from portanet.engines.specs import KernelSpec, ScatterSpec
from portanet.engines.tuning import Case
from portanet.layout import Shape

_ENDLESS = 1 << 16


class GpuSchedule(GpuTarget):
    @property
    def families(self) -> frozenset[type[KernelSpec]]:
        return super().families | {BundleSpec, PaddedContractionSpec}

    def kernels(self, spec: KernelSpec) -> tuple[list[KernelSource], int]:
        match spec:
            case BundleSpec():
                return bundles.kernels(self, spec)
            case AttentionSpec() if decoding.suits(self, spec.attention):
                return decoding.kernels(self, spec)
            case _ if isinstance(spec, AnyAttentionSpec):
                return attention.kernels(self, spec), 0
            case QuantizedMatmulSpec() if matvec.suits(self, spec):
                return [matvec.draft(self, spec).alone(self)], 0
            case SortSpec():
                return sort.kernels(self, spec)
            case ScanSpec():
                return scan.kernels(self, spec)
            case PoolSpec():
                return [pooling.kernel(self, spec, vectorize=False)], 0
            case ScatterSpec(shape, axis) if shape[axis] > scatter.LONGEST_UNSORTED:
                return scatter.kernels(self, spec)
        return super().kernels(spec)

    def spares(self, spec: KernelSpec) -> list[KernelSource]:
        if isinstance(spec, ScatterSpec):  # serial, and sorted with every kind of pass
            shapes = [with_length(spec.shape, spec.axis, length) for length in (scatter.LONGEST_UNSORTED, _ENDLESS)]
            return [each for shape in shapes for each in self.kernels(replace(spec, shape=shape))[0]]
        # Tiles and teams depend on whether the work fills the device.
        filled, idle = replace(self, compute_units=1), replace(self, compute_units=_ENDLESS)
        if isinstance(spec, AnyAttentionSpec):
            return attention.kernels(filled, spec) + attention.kernels(idle, spec)
        return super(GpuSchedule, filled).spares(spec) + super(GpuSchedule, idle).spares(spec)

    def for_each(self, spec: KernelSpec, shape: Shape, body: Body, *, vectorize: bool, cost: int = 1) -> KernelSource:
        return maps.draft(self, spec, shape, body, vectorize=vectorize).alone(self)

    def part_length(self, rows: Rows) -> int:
        return row_kernels.part_length(self, rows)

    def row_pass(self, rows: Rows, work: Pass, span: int) -> KernelSource:
        return row_kernels.draft(self, rows, work, span).alone(self)

    def depth_of_a_part(self, product: Product) -> int:
        return products.Tiling(self, product).best_span()

    def matmul(self, product: Product) -> KernelSource:
        return products.Tiling(self, product).kernel()

    @property
    def tuning_cases(self) -> list[Case]:
        dtypes = ["float32", "float16"] if self.capabilities.matrix_unit else ["float32"]
        return [Case(dtype, shape) for shape in ("large", "small") for dtype in dtypes]

    def tile_choices(self, case: Case) -> list[ProductTiles]:
        binding = self.binding(float16 if case.dtype == "float16" else float32, float32)
        default = ProductTiles(**default_tiles(self.capabilities, case))  # which shrinks to fit
        return list(dict.fromkeys([default, *products.tile_choices(self, binding)]))
