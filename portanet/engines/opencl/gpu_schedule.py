"""The schedule for GPUs: a work-item a point, coalesced reads, and cooperation through local memory."""

from dataclasses import dataclass
from math import isqrt, prod

from portanet.dtypes import DType
from portanet.engines.codegen import Body, KernelWriter, Point, fill, run_reduce_epilogue, terms_adjoin, unravel
from portanet.engines.opencl.attention import Crew, arrays_of
from portanet.engines.opencl.dialect import OpenCLDialect
from portanet.engines.opencl.matmul import Product, nests_of
from portanet.engines.opencl.schedule import Schedule
from portanet.engines.opencl.source import KernelSource, constants, finish_kernel, template
from portanet.engines.optional_specs import (
    AttentionGradientSpec,
    AttentionSpec,
    CholeskySpec,
    ContractionSpec,
    TriangularSolveSpec,
)
from portanet.engines.scalar import ScalarProgram
from portanet.engines.specs import GatherSpec, KernelSpec, MapSpec, MatmulSpec, ReduceSpec, ScatterSpec
from portanet.layout import Shape, Strides, reach

_GROUP_SIZE = 256
_ATTENTION_GROUP_SIZE = 64  # each work-item holds whole rows in registers
_ITEMS_PER_UNIT = 2048  # enough work-items in flight to hide a compute unit's memory latency
_FEWEST_TERMS_PER_ITEM, _MOST_TERMS_PER_ITEM = 16, 1024
_SLAB = 16
_SAFE_IN_32_BITS = 1 << 30  # leaves room for rounding up to whole groups


@dataclass(frozen=True)
class GpuSchedule(Schedule):
    @property
    def _group_size(self) -> int:
        return _power_of_two_below(min(_GROUP_SIZE, self.max_group_size))

    def writer(self, spec: KernelSpec) -> KernelWriter:
        return KernelWriter(OpenCLDialect(), specialize=spec.specialize, hoist=False)

    def for_each(self, spec: KernelSpec, shape: Shape, body: Body, *, vectorize: bool, cost: int = 1) -> KernelSource:
        writer = self.writer(spec)
        locate, coordinates = unravel(writer, "at", shape, "i")
        lines = [
            "const index_t at = get_global_id(0);",
            f"if (at >= {writer.size('points', prod(shape))}) return;",
            *locate,
            *body(writer, Point(coordinates)),
        ]
        return self.finish(spec, writer, lines, (-(-prod(shape) // self._group_size), 1), self._group_size)

    def reduction_span(self, spec: ReduceSpec) -> int:
        team = self._team(spec)
        parts_to_fill_device = -(-self.compute_units * _ITEMS_PER_UNIT // (prod(spec.epilogue.shape) * team))
        terms_per_item = -(-prod(spec.reduced_shape) // (team * parts_to_fill_device))
        return team * min(max(terms_per_item, _FEWEST_TERMS_PER_ITEM), _MOST_TERMS_PER_ITEM)

    def reduce(self, spec: ReduceSpec, writer: KernelWriter, span: int) -> KernelSource:
        results, terms = prod(spec.epilogue.shape), prod(spec.reduced_shape)
        team = self._team(spec)
        teams = self._group_size // team
        locate_result, result = unravel(writer, "result", spec.epilogue.shape, "i")
        locate_term, reduced = unravel(writer, "term", spec.reduced_shape, "r")
        fast_axis = -1 if terms_adjoin(spec) else len(result) - 1
        compute_term, term = writer.run(spec.terms, Point(result + reduced, axis=fast_axis), prefix="term_")
        text = fill(
            template("reduce_gpu"),
            number=writer.dialect().type(spec.dtype),
            constants=constants(TEAM=team, TEAMS=teams, TERMS_ADJOIN=terms_adjoin(spec)),
            results=writer.size("results", results),
            terms=writer.size("terms", terms),
            span=writer.size("span", span),
            unravel_result=locate_result,
            identity=writer.dialect().literal(spec.identity, spec.dtype),
            accumulate=[
                *locate_term,
                *compute_term,
                f"total = {writer.apply(spec.reduction, spec.dtype, 'total', term)};",
            ],
            combine=writer.apply(spec.reduction, spec.dtype, "own", "other"),
            epilogue=run_reduce_epilogue(spec, writer, Point(result), "totals[me]"),
        )
        return self.finish(spec, writer, text.splitlines(), (-(-results // teams), -(-terms // span)), self._group_size)

    def matmul(self, spec: MatmulSpec | ContractionSpec, writer: KernelWriter) -> KernelSource:
        product = Product(spec, writer)
        side = _power_of_two_below(isqrt(self._group_size))

        def tiles(own: int) -> int:
            return prod(product.batch) * -(-product.rows // (side * own)) * -(-product.columns // (side * own))

        def suits(own: int) -> bool:
            """More sums a work-item mean fewer loads for each product, but fewer groups to keep the device busy."""
            fits = 2 * _SLAB * (side * own + 1) * product.sum_dtype.itemsize <= self.local_memory
            is_filled = min(product.rows, product.columns) > side * own // 2
            return fits and is_filled and tiles(own) >= self.compute_units * own // 2

        own = next(filter(suits, (8, 4) if product.sum_dtype.itemsize == 4 else (4,)), 2)
        text = fill(
            template("matmul_gpu"),
            **product.template_parts(),
            constants=constants(
                SIDE=side,
                OWN_ROWS=own,
                OWN_COLUMNS=own,
                SLAB=_SLAB,
                A_RUNS_DEEP=product.a_runs_deep,
                B_RUNS_DEEP=product.b_runs_deep,
            ),
            multiply_add=product.multiply_add("a", "b[j]", "sums[i][j]"),
            epilogue=product.epilogue("sums[i][j]"),
        )
        return self.finish(spec, writer, text.splitlines(), (tiles(own), 1), side * side)

    def attention_crew(self, dtype: DType, rows: int) -> Crew:
        return Crew(
            members=min(_ATTENTION_GROUP_SIZE, self._group_size), lanes=1, run=1, local_memory=self.local_memory
        )

    def finish(
        self, spec: KernelSpec, writer: KernelWriter, body: list[str], groups: tuple[int, int], size: int = 1
    ) -> KernelSource:
        index_type = "int" if _largest_index(spec) < _SAFE_IN_32_BITS else "long"  # GPUs are slow at 64-bit division
        return finish_kernel(spec.name, writer, body, groups=groups, group_size=size, index_type=index_type)

    def _team(self, spec: ReduceSpec) -> int:
        """Work-items for each result. There are only a few choices, since each is another kernel to compile."""
        terms = prod(spec.reduced_shape)
        if terms < 32:
            return 1
        wanted = 8 if not terms_adjoin(spec) else 32 if terms < 1024 else _GROUP_SIZE
        return min(wanted, self._group_size)


def _largest_index(spec: KernelSpec) -> int:
    """A bound on the positions and addresses that a spec's kernels compute."""
    programs: list[ScalarProgram] = []
    arrays: list[tuple[Shape, Strides]] = []
    match spec:
        case MapSpec(program):
            programs = [program]
        case ReduceSpec(terms=terms, epilogue=epilogue):
            programs = [terms, epilogue]
        case MatmulSpec() | ContractionSpec():
            programs, batch, (rows, depth, columns) = [spec.epilogue], spec.epilogue.shape[:-2], nests_of(spec)
            arrays = [(batch + rows + depth, spec.a.strides), (batch + depth + columns, spec.b.strides)]
        case AttentionSpec() | AttentionGradientSpec():
            arrays = arrays_of(spec)
        case GatherSpec(shape, axis, extent, indexed, indices, other) | ScatterSpec(
            shape, axis, extent, indexed, indices, other
        ):
            whole = (*shape[:axis], extent, *shape[axis + 1 :])
            arrays = [(whole, indexed.strides), (shape, indices.strides), (shape, other.strides)]
        case CholeskySpec(shape, a, _):
            arrays = [(shape, a.strides)]
        case TriangularSolveSpec(shape, a, b, _):
            arrays = [((shape[0], shape[1], shape[1]), a.strides), (shape, b.strides)]
    arrays += [(program.shape, strides[: len(program.shape)]) for program in programs for strides in program.strides()]
    sizes = [prod(program.shape) for program in programs] + [prod(shape) for shape, _ in arrays]
    return max(sizes + [reach(shape, strides) for shape, strides in arrays])


def _power_of_two_below(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)
