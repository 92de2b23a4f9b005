"""The schedule for GPUs: a work-item a point, coalesced reads, and cooperation through local memory."""

from functools import partial

from portanet.dtypes import DType
from portanet.engines.codegen.gpu import index_sort, maps, scatter
from portanet.engines.codegen.gpu import rows as row_kernels
from portanet.engines.codegen.gpu.index_sort import SortedIndices
from portanet.engines.codegen.gpu.target import Target
from portanet.engines.codegen.lines import Lines
from portanet.engines.codegen.rows import Pass, Rows
from portanet.engines.codegen.schedule import Body, Schedule, Source
from portanet.engines.specs import KernelSpec, ScatterSpec
from portanet.layout import Shape


class GpuSchedule(Target[Source], Schedule[Source]):
    """Has the loops of maps, reductions, rows, gathers and scatters. An engine adds its limits and a `product`."""

    def kernels(self, spec: KernelSpec) -> tuple[list[Source], int]:
        if isinstance(spec, ScatterSpec) and spec.shape[spec.axis] > scatter.LONGEST_UNSORTED:
            in_parallel = scatter.SortedScatter(spec, partial(self._sort_indices, spec))
            return in_parallel.kernels(partial(self.for_each, spec, vectorize=False)), in_parallel.workspace
        return super().kernels(spec)

    def for_each(self, spec: KernelSpec, shape: Shape, body: Body, *, vectorize: bool, cost: int = 1) -> Source:
        return self.source(maps.draft(self, spec, shape, body, vectorize=vectorize))

    def part_length(self, rows: Rows) -> int:
        return row_kernels.part_length(self, rows)

    def row_pass(self, rows: Rows, work: Pass, span: int) -> Source:
        return self.source(row_kernels.RowPass(self, rows, work, span).draft())

    def _sort_indices(self, spec: ScatterSpec, lines: Lines, word: DType) -> SortedIndices[Source]:
        return index_sort.sort_indices(partial(self.for_each, vectorize=False), spec, lines, word)
