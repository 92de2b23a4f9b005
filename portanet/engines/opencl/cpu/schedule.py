"""The schedule for CPU devices: a few large work-items, each a thread, and explicit vectors."""

from dataclasses import dataclass, replace
from math import gcd, isqrt, prod

from portanet import settings
from portanet.engines.axis_specs import PoolSpec, ScanSpec, SortSpec
from portanet.engines.codegen import Body, KernelWriter, Pass, Point, Rows, can_vectorize, walk
from portanet.engines.opencl.common import depthwise, pooling
from portanet.engines.opencl.common.attention import AnyAttentionSpec, with_lengths
from portanet.engines.opencl.common.dialect import OpenCLDialect
from portanet.engines.opencl.common.matmul import Product
from portanet.engines.opencl.common.schedule import OpenCLSchedule
from portanet.engines.opencl.common.source import KernelSource, finish_kernel, template
from portanet.engines.opencl.cpu import decoding, lu, maps, matvec, scan, sort, winograd
from portanet.engines.opencl.cpu.attention import attention_kernels
from portanet.engines.opencl.cpu.matmul import Blocking, CpuTiles
from portanet.engines.opencl.cpu.rows import (
    ELEMENTS_IN_L1,
    LONGEST_KEPT_ROW,
    LONGEST_RUNNING_SUM,
    MOST_KEPT_VALUES,
    MOST_ROWS_IN_A_BLOCK,
    STREAMS,
    RowLoops,
    chunk_length,
    lanes_share_a_row,
    prefetches,
    terms_are_streams,
)
from portanet.engines.optional_specs import (
    AttentionSpec,
    DepthwiseSpec,
    GatherMapSpec,
    LuSpec,
    QuantizedMatmulSpec,
    RowSpec,
    WinogradSpec,
)
from portanet.engines.scalar import Apply, Load, ScalarProgram
from portanet.engines.specs import GatherSpec, KernelSpec, MapSpec, ScatterSpec
from portanet.engines.tuning import Case
from portanet.layout import Shape, round_up

_ELEMENTS_WORTH_A_THREAD = 16384
_SHORTEST_KEPT_ROW = 32
_SHORTEST_STRIP = 4  # of a depthwise convolution: wider vectors come with more registers, for a longer one
_NARROWEST_VECTOR, _WIDEST_VECTOR = 4, 16
_SHORTEST_ROW_OF_PAIRS = 512  # in a shorter one, the elements left over would cost more than pairs of vectors save
_SHORTEST_STREAMED_ROW = 512
_MOST_INDEXED_APART = 8  # operands: the strides of more, as of a window's taps, would not stay in registers
_LONG_CHAINS = ("exp", "erf")
_CACHE_PER_CORE = 32  # a core's private cache holds about `most_cached` / this
_CACHE_PER_OPERAND = 8  # streams of up to `most_cached` / this stay cached between sweeps, and are not prefetched
_CACHE_PER_TABLE = 4  # the same, for what is read at indices
_PREFETCH_DISTANCE, _COLUMN_PREFETCH_DISTANCE = 1024, 4096  # elements
_ELEMENTS_WORTH_A_PASS = 65536
_ELEMENTS_IN_L2 = 1 << 17
_LONGEST_CACHED_COLUMN = 8192


@dataclass(frozen=True)
class CpuSchedule(OpenCLSchedule):
    most_cached: int = 1 << 23
    """An array of more elements is not expected to be in a cache when it is read."""

    @property
    def work_items(self) -> int:
        """How many to cut a kernel into: several for each core, so that one slow core does not hold up the rest."""
        return 4 * self.compute_units

    @property
    def most_in_private_caches(self) -> int:
        return self.most_cached // _CACHE_PER_CORE * self.compute_units

    @property
    def lanes(self) -> int:
        return self.vector_bytes // 4

    @property
    def families(self) -> frozenset[type[KernelSpec]]:
        return super().families | {GatherMapSpec, LuSpec} | ({WinogradSpec} if settings.opencl_winograd() else set())

    def kernels(self, spec: KernelSpec) -> tuple[list[KernelSource], int]:
        match spec:
            case AttentionSpec() if decoding.suits(self, spec.attention):
                return decoding.kernels(self, spec)
            case _ if isinstance(spec, AnyAttentionSpec):
                return attention_kernels(self, spec)
            case QuantizedMatmulSpec() if spec.has_few_rows:
                writer = self.writer(spec)
                body, items = matvec.body(spec, writer, self.vector_bytes, self.work_items)
                return [self.finish(spec, writer, body, (items, 1))], 0
            case MapSpec(program):  # even one that checks its values goes in vectors
                return [self._map_in_another_order(spec, program) or self._map(spec, program, vectorize=True)], 0
            case GatherMapSpec(program):
                return [self.for_each(spec, *maps.with_lookups(spec), vectorize=can_vectorize(program))], 0
            case WinogradSpec():
                return winograd.kernels(self, spec)
            case DepthwiseSpec():
                return [self._depthwise(spec)], 0
            case SortSpec():
                return sort.kernels(self, spec)
            case ScanSpec():
                return [scan.kernel(self, spec)], 0
            case LuSpec(shape=(batch, *panel)):
                return [self.for_each(spec, (batch,), lu.factor_panel(spec), vectorize=False, cost=4 * prod(panel))], 0
            case PoolSpec():
                return [pooling.kernel(self, spec, vectorize=True)], 0
        return super().kernels(spec)

    def spares(self, spec: KernelSpec) -> list[KernelSource]:
        if isinstance(spec, AnyAttentionSpec):  # a block is one vector of rows, or two
            lengths = self.lanes, 2 * self.lanes
            return [each for length in lengths for each in self.kernels(with_lengths(spec, length))[0]]
        if isinstance(spec, WinogradSpec) and spec.is_gradient:  # whole, and split along its depth
            sizes = [replace(spec, images=(count, *spec.images[1:]), windows=(3, 3)) for count in (1, 1 << 16)]
            return [each for resized in sizes for each in self.kernels(resized)[0]]
        return super().spares(spec)

    def writer(self, spec: KernelSpec) -> KernelWriter:
        streams = isinstance(spec, MapSpec | RowSpec) and self._streams(spec, spec.program.shape)
        dialect = OpenCLDialect(inlines_exp=True, streams=streams, deinterleaves=True)
        steps = spec.program.instructions if isinstance(spec, MapSpec) and not spec.sizes_vary else ()
        has_many_loads = sum(isinstance(step, Load) for step in steps) > _MOST_INDEXED_APART
        return KernelWriter(dialect, specialize=spec.specialize, hoist=True, shares_strides=has_many_loads)

    def for_each(self, spec: KernelSpec, shape: Shape, body: Body, *, vectorize: bool, cost: int = 1) -> KernelSource:
        writer, lanes = self.writer(spec), self._lanes_for(spec, shape, cost) if vectorize else 1
        steps = spec.program.instructions if isinstance(spec, MapSpec) and self._is_huge(spec, shape) else ()
        reads = [step.operand for step in steps if isinstance(step, Load)]

        def visit(writer: KernelWriter, point: Point) -> list[str]:
            return prefetches(writer, reads, point, _PREFETCH_DISTANCE) + body(writer, point)

        return self._walk(spec, writer, shape, visit, lanes, cost)

    def _walk(
        self, spec: KernelSpec, writer: KernelWriter, shape: Shape, body: Body, lanes: int, cost: int
    ) -> KernelSource:
        def visit(coordinates: list[str], width: int) -> list[str]:
            return body(writer, Point(coordinates + ["0"] * is_column, width))

        size = prod(shape)
        is_column = len(shape) > 1 and shape[-1] == 1 and size >= _ELEMENTS_WORTH_A_PASS and not spec.sizes_vary
        if is_column:  # or each point would be a row to set up
            shape, lanes = shape[:-1], 1
        share = round_up(self.share_of(size, cost), lanes)
        length = writer.size("share", share)
        lines = [
            f"const index_t begin = get_global_id(0) * {length};",
            f"const index_t end = min(begin + {length}, (index_t){writer.size('points', size)});",
            *walk(writer, shape, ("begin", "end"), "i", lanes, visit),
        ]
        return self.finish(spec, writer, lines, (-(-size // share), 1))

    def _look_ahead(self, spec: GatherSpec | ScatterSpec, writer: KernelWriter, point: Point) -> list[str]:
        table = spec.source if isinstance(spec, GatherSpec) else spec.target
        stays_cached = spec.extent * abs(table.strides[spec.axis]) <= self.most_cached // _CACHE_PER_TABLE
        if stays_cached or spec.sizes_vary or spec.shape[spec.axis] == 1:
            return []
        return maps.prefetch_picked(spec, writer, point, self.lanes)

    def _map_in_another_order(self, spec: MapSpec, program: ScalarProgram) -> KernelSource | None:
        """By squares or by whole rows, where that is faster and the work is worth a kernel that serves fewer shapes."""
        (*outer, width), size = program.shape, prod(program.shape)
        if not outer or spec.sizes_vary or size < _ELEMENTS_WORTH_A_PASS or not can_vectorize(program):
            return None
        axis, operands = maps.transposed_loads(program, _NARROWEST_VECTOR)
        if operands and width >= self.lanes:
            lanes = self._lanes_across(spec, outer[axis], size)
            return self._walk(spec, self.writer(spec), *maps.by_squares(program, axis, operands, lanes), lanes, lanes)
        if width < _SHORTEST_STREAMED_ROW and maps.has_costly_tails(program, self.lanes):
            lanes = self._lanes_across(spec, width, size) if width >= _NARROWEST_VECTOR else 1
            return self._walk(spec, self.writer(spec), *maps.by_whole_rows(program, lanes), 1, width)
        return None

    def _depthwise(self, spec: DepthwiseSpec) -> KernelSource:
        size = prod(spec.images)
        prefetches = size > self.most_cached // _CACHE_PER_OPERAND and not spec.sizes_vary
        shape, body = depthwise.loop(spec, max(self.lanes // 2, _SHORTEST_STRIP), prefetches=prefetches)
        cost = max(size * spec.down.taps // prod(shape), 1)
        return self.for_each(spec, shape, body, vectorize=can_vectorize(spec.epilogue), cost=cost)

    def share_of(self, count: int, cost: int) -> int:
        """How many of `count` jobs, each on about `cost` elements, a work-item takes."""
        return max(_ELEMENTS_WORTH_A_THREAD // cost, -(-count // self.work_items))

    def _lanes_for(self, spec: KernelSpec, shape: Shape, cost: int) -> int:
        dividing = gcd(shape[-1], self.lanes)
        if isinstance(spec, DepthwiseSpec | PoolSpec) and dividing >= _NARROWEST_VECTOR:
            return dividing  # each of a tail of single channels would take as long as a vector
        if shape[-1] < self.lanes and not spec.sizes_vary:
            return self._lanes_across(spec, shape[-1], prod(shape) * cost)
        steps = spec.program.instructions if isinstance(spec, MapSpec) else ()
        # A long dependency chain, as in `exp`, is bound by latency, which two vectors at once help to hide.
        waits = any(isinstance(step, Apply) and step.primitive in _LONG_CHAINS for step in steps)
        is_long = len(shape) == 1 if spec.sizes_vary else shape[-1] >= _SHORTEST_ROW_OF_PAIRS
        return min(2 * self.lanes, _WIDEST_VECTOR) if waits and is_long else self.lanes

    def _lanes_across(self, spec: KernelSpec, length: int, work: int) -> int:
        """An axis that is shorter than a vector gets a narrower one, if the work is worth another kernel."""
        is_worthwhile = length >= _NARROWEST_VECTOR and work >= _ELEMENTS_WORTH_A_PASS and not spec.sizes_vary
        return min(self.lanes, 1 << (length.bit_length() - 1)) if is_worthwhile else self.lanes

    def part_length(self, rows: Rows) -> int:
        """A row is split into parts only if rows are too few for the cores, or so long that a sum would lose digits."""
        chunk = chunk_length(rows, self.lanes)
        if lanes_share_a_row(rows, self.lanes):
            fewest_rows = 2
        else:  # cores that share out the rows read short runs of memory, which is slow unless those stay in a cache
            fewest_rows = 4 * self.lanes if rows.length <= _LONGEST_CACHED_COLUMN else MOST_ROWS_IN_A_BLOCK
        wanted = self.work_items if rows.count < fewest_rows * self.compute_units else 1
        span = max(-(-rows.length // wanted), _ELEMENTS_WORTH_A_PASS // rows.count, chunk)
        parts = -(-rows.length // min(span, chunk * max(LONGEST_RUNNING_SUM, isqrt(rows.length // chunk))))
        return round_up(span if parts == 1 else -(-rows.length // parts), chunk)

    def row_pass(self, rows: Rows, work: Pass, span: int) -> KernelSource:
        cost = sum(min(prod(sweep.shape), span) for sweep in work.sweeps)
        shares = -(-self.work_items // work.parts)
        share = max(_ELEMENTS_WORTH_A_THREAD // cost, -(-rows.count // shares))
        writer, lanes, distance, interleaved, unrolled = self.writer(rows.spec), self.lanes, 0, 1, 1
        sizes_vary = rows.spec.sizes_vary  # then the loops are those for large sizes, which take most of the time
        size = rows.count * rows.length
        is_large = sizes_vary or size > self.most_cached // _CACHE_PER_CORE
        if lanes_share_a_row(rows, self.lanes):
            block_rows = ELEMENTS_IN_L1 // min(span, rows.length)
            is_worth_keeping = rows.reduced[-1] == rows.length and (sizes_vary or rows.length >= _SHORTEST_KEPT_ROW)
            if rows.length <= min(span, LONGEST_KEPT_ROW) and is_worth_keeping:
                work = rows.remembering(MOST_KEPT_VALUES)
                block_rows = 1 if any(sweep.keeps for sweep in work.sweeps) else block_rows
            streams = sum(any(each.strides[: len(rows.kept)]) for each in work.sweeps[0].reads)
            is_plain = len(work.sweeps) == 1 and not work.sweeps[0].before.gives
            if is_plain and is_large and rows.count >= (2 if sizes_vary else STREAMS):
                # Such as a product with a vector. Memory serves several streams faster than one.
                interleaved = -(-STREAMS // max(streams, 1))
                share, block_rows = round_up(share, interleaved), MOST_ROWS_IN_A_BLOCK
            elif self._is_huge(rows.spec, rows.kept + rows.reduced):
                # With several sweeps, the next block comes in during this one.
                distance = min(max(block_rows, 1) * rows.length, _ELEMENTS_IN_L2 // 4) if len(work.sweeps) > 1 else 0
                distance = max(distance, _PREFETCH_DISTANCE)
        else:  # the wider a block, the longer the runs of memory that it reads
            widest = -(-rows.count * work.parts // self.compute_units)
            share = round_up(max(share, min(widest, MOST_ROWS_IN_A_BLOCK)), self.lanes)
            rows_in_l2 = round_up(max(_ELEMENTS_IN_L2 // cost, 4 * self.lanes), self.lanes)
            block_rows = rows_in_l2 if rows.sweep_count > 1 and work.parts == 1 else share
            if not terms_are_streams(rows) and (run := rows.kept[-1]) < min(share, block_rows):
                # A block takes whole runs of rows, and few, since the next lies elsewhere in memory, as an image does.
                share = round_up(share, run)
                block_rows = run * max(min(block_rows, ELEMENTS_IN_L1 // rows.length) // run, 1)
            is_narrow = rows.count < 2 * _NARROWEST_VECTOR and not sizes_vary  # each line would be prefetched often
            stays_cached = size <= self.most_cached // _CACHE_PER_OPERAND and not sizes_vary
            if is_large and len(work.sweeps) == 1 and (sizes_vary or terms_are_streams(rows)):
                unrolled = STREAMS
            elif is_large and not (terms_are_streams(rows) and stays_cached) and not is_narrow:
                distance = max(_COLUMN_PREFETCH_DISTANCE // min(rows.count, block_rows), chunk_length(rows, lanes))
            narrower = self._lanes_across(rows.spec, rows.kept[-1], size)
            lanes = lanes if lanes_share_a_row(rows, narrower) else narrower
        block_rows = min(max(block_rows, 1), MOST_ROWS_IN_A_BLOCK)
        loops = RowLoops(rows, writer, lanes, distance, interleaved, unrolled)
        body = loops.body(work, span=span, share=share, block_rows=block_rows)
        return self.finish(rows.spec, writer, body, (-(-rows.count // share), work.parts))

    def tile_choices(self, case: Case) -> list[CpuTiles]:
        return CpuTiles.choices(self.vector_bytes)

    def depth_of_a_part(self, product: Product) -> int:
        return self._blocking(product).best_span()

    def matmul(self, product: Product) -> KernelSource:
        body, blocks = self._blocking(product).kernel()
        return self.finish(product.spec, product.writer, body, (blocks, product.parts))

    def _blocking(self, product: Product) -> Blocking:
        tiles = CpuTiles._make(self.tiles.get(Case()) or self.tile_choices(Case())[0])
        return Blocking(product, tiles, self.vector_bytes, self.compute_units, self.local_memory)

    def finish(
        self, spec: KernelSpec, writer: KernelWriter, body: list[str], groups: tuple[int, int], size: int = 1
    ) -> KernelSource:
        body = template("cpu/map_constants").splitlines() + body
        return finish_kernel(spec.name, writer, body, groups=groups, group_size=size, index_type="long")

    def _streams(self, spec: KernelSpec, shape: Shape) -> bool:
        """A cache line that gets both non-temporal stores and plain ones, as at a row's ragged end, is very slow."""
        return self._is_huge(spec, shape) and (shape[-1] % self.lanes == 0 or shape[-1] >= _SHORTEST_STREAMED_ROW)

    def _is_huge(self, spec: KernelSpec, shape: Shape) -> bool:
        return not spec.sizes_vary and prod(shape) > self.most_cached
