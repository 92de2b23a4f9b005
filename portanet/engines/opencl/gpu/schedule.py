"""The schedule for GPUs: the kit's loops, and a kernel of our own for each of the other families."""

from dataclasses import replace

from portanet.dtypes import DType, float16, float32
from portanet.engines.axis_specs import PoolSpec, ScanSpec, SortSpec
from portanet.engines.codegen.gpu.index_sort import SortedIndices
from portanet.engines.codegen.gpu.scatter import LONGEST_UNSORTED
from portanet.engines.codegen.lines import Lines
from portanet.engines.opencl.common import depthwise, pooling
from portanet.engines.opencl.common.attention import AnyAttentionSpec
from portanet.engines.opencl.common.matmul import Product
from portanet.engines.opencl.common.source import KernelSource
from portanet.engines.opencl.gpu import attention, bundles, decoding, matvec, products, scan, sort
from portanet.engines.opencl.gpu.products import ProductTiles
from portanet.engines.opencl.gpu.target import GpuTarget
from portanet.engines.opencl.gpu.tuned import default_tiles
from portanet.engines.optional_specs import (
    AttentionSpec,
    BundleSpec,
    DepthwiseSpec,
    PaddedContractionSpec,
    QuantizedMatmulSpec,
)
from portanet.engines.specs import KernelSpec, ScatterSpec
from portanet.engines.tuning import Case
from portanet.layout import with_length

_DEPTHWISE_STRIP = 4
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
                return [self.source(matvec.draft(self, spec))], 0
            case DepthwiseSpec():
                return [self.for_each(spec, *depthwise.loop(spec, _DEPTHWISE_STRIP), vectorize=False)], 0
            case SortSpec():
                return sort.kernels(self, spec)
            case ScanSpec():
                return scan.kernels(self, spec)
            case PoolSpec():
                return [pooling.kernel(self, spec, vectorize=False)], 0
        return super().kernels(spec)

    def spares(self, spec: KernelSpec) -> list[KernelSource]:
        if isinstance(spec, ScatterSpec):  # serial, and sorted with every kind of pass
            shapes = [with_length(spec.shape, spec.axis, length) for length in (LONGEST_UNSORTED, _ENDLESS)]
            return [each for shape in shapes for each in self.kernels(replace(spec, shape=shape))[0]]
        # Tiles and teams depend on whether the work fills the device.
        filled, idle = replace(self, compute_units=1), replace(self, compute_units=_ENDLESS)
        if isinstance(spec, AnyAttentionSpec):
            return attention.kernels(filled, spec) + attention.kernels(idle, spec)
        return super(GpuSchedule, filled).spares(spec) + super(GpuSchedule, idle).spares(spec)

    def _sort_indices(self, spec: ScatterSpec, lines: Lines, word: DType) -> SortedIndices[KernelSource]:
        merge_sort = sort.MergeSort(self, spec, lines, word, count=lines.length, descending=False)
        return SortedIndices(merge_sort.kernels, merge_sort.entries, merge_sort.result)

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
