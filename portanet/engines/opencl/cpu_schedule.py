"""The schedule for CPU devices: a few large work-items, each a thread, and explicit vectors."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from portanet.dtypes import DType
from portanet.engines.codegen import (
    Body,
    KernelWriter,
    Point,
    can_vectorize,
    fill,
    run_reduce_epilogue,
    terms_adjoin,
    walk,
)
from portanet.engines.opencl.attention import Crew
from portanet.engines.opencl.dialect import OpenCLDialect
from portanet.engines.opencl.matmul import Product
from portanet.engines.opencl.schedule import Schedule
from portanet.engines.opencl.source import KernelSource, constants, finish_kernel, template
from portanet.engines.optional_specs import ContractionSpec
from portanet.engines.specs import KernelSpec, MatmulSpec, ReduceSpec
from portanet.layout import Shape

_ELEMENTS_WORTH_A_THREAD = 16384
_PRODUCTS_WORTH_A_THREAD = 1 << 18
_PACKING_COST = 12  # packing one number takes about as long as this many multiply-adds
_MOST_SCRATCH_BYTES = 256 << 10
_PANEL_BYTES = 128 << 10  # what stays in an L2 cache while the operands and the epilogue stream through it
_LONGEST_TABLE = 1024
_SHARES_PER_CORE = 4  # so that one slow core does not hold up the rest
_TERMS_PER_LANE = 1024  # a longer running sum loses too many digits

# Rows and vectors of the register tile, by vector size: as many sums as the registers hold beside the operands.
_REGISTER_TILES = {16: (4, 3), 32: (6, 2), 64: (8, 2)}


class _Block(NamedTuple):
    """One work-item's part of a matrix product, and the depth that it packs at a time."""

    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class CpuSchedule(Schedule):
    @property
    def _lanes(self) -> int:
        return self.vector_bytes // 4

    def writer(self, spec: KernelSpec) -> KernelWriter:
        return KernelWriter(OpenCLDialect(), specialize=spec.specialize, hoist=True)

    def for_each(self, spec: KernelSpec, shape: Shape, body: Body, *, vectorize: bool, cost: int = 1) -> KernelSource:
        writer = self.writer(spec)
        lanes = self._lanes if vectorize else 1
        lines, shares = self._share_out(writer, shape, cost, lanes, body)
        return self.finish(spec, writer, lines, (shares, 1))

    def reduction_span(self, spec: ReduceSpec) -> int:
        span = _TERMS_PER_LANE * (self._lanes if terms_adjoin(spec) else 1)
        return max(span, _round_up(int(prod(spec.reduced_shape) ** 0.5), span))

    def reduce(self, spec: ReduceSpec, writer: KernelWriter, span: int) -> KernelSource:
        """Vectors run along the terms of one result if those adjoin, and else across neighbouring results."""
        lanes = self._lanes if can_vectorize(spec.terms) else 1
        result_lanes = lanes if can_vectorize(spec.epilogue) and not terms_adjoin(spec) else 1
        term_lanes = lanes if terms_adjoin(spec) else 1
        axis = -1 if terms_adjoin(spec) else len(spec.epilogue.shape) - 1
        terms = prod(spec.reduced_shape)

        def declare(total: str, width: int) -> str:
            dialect = writer.dialect(width)
            return f"{dialect.type(spec.dtype)} {total} = {dialect.literal(spec.identity, spec.dtype)};"

        def combine(total: str, term: str, width: int) -> str:
            return f"{total} = {writer.apply(spec.reduction, spec.dtype, total, term, lanes=width)};"

        def one_result(writer: KernelWriter, result: Point) -> list[str]:
            def one_term(coordinates: list[str], width: int) -> list[str]:
                point = Point([*result.coordinates, *coordinates], max(width, result.lanes), axis)
                lines, term = writer.run(spec.terms, point, prefix="term_")
                return [*lines, combine("totals" if width > 1 else "total", term, point.lanes)]

            lines = walk(writer, spec.reduced_shape, ("first_term", "last_term"), "r", term_lanes, one_term)
            if term_lanes > 1:
                lane_total = writer.dialect(term_lanes).lane
                folds = [combine("total", lane_total("totals", lane, spec.dtype), 1) for lane in range(term_lanes)]
                lines = [declare("totals", term_lanes), *lines, *folds]
            return [declare("total", result.lanes), *lines, *run_reduce_epilogue(spec, writer, result, "total")]

        length = writer.size("span", span)
        bounds = [
            "const index_t part = get_global_id(1);",
            f"const index_t first_term = part * {length};",
            f"const index_t last_term = min(first_term + {length}, (index_t){writer.size('terms', terms)});",
        ]
        lines, shares = self._share_out(writer, spec.epilogue.shape, span, result_lanes, one_result)
        return self.finish(spec, writer, bounds + lines, (shares, -(-terms // span)))

    def matmul(self, spec: MatmulSpec | ContractionSpec, writer: KernelWriter) -> KernelSource:
        product = Product(spec, writer)
        lanes = self.vector_bytes // product.sum_dtype.itemsize
        tile_rows, tile_vectors = _REGISTER_TILES[self.vector_bytes]
        room = min(self.local_memory, _MOST_SCRATCH_BYTES) // product.sum_dtype.itemsize
        most_depth = 256 if room >= 1 << 15 else 64
        scratch = room - most_depth * _round_up(tile_rows, lanes)
        block = self._block(product, _Block(tile_rows, tile_vectors * lanes, lanes), most_depth, scratch)

        def finish_columns(coordinates: list[str], width: int) -> list[str]:
            place = f"finished + ({coordinates[0]} - left)"
            return product.epilogue(f"vload{width}(0, {place})" if width > 1 else f"*({place})", coordinates[0], width)

        epilogue_lanes = lanes if can_vectorize(spec.epilogue) else 1
        tables = _LONGEST_TABLE + 2 * lanes  # a packed vector may reach past the last row
        text = fill(
            template("matmul_cpu"),
            tabulate_block=product.tabulate("row", "top", "height + PADDED_ROWS", tables)
            + product.tabulate("column", "left", "width", tables),
            tabulate_slab=product.tabulate("k", "front", "slab", most_depth),
            **product.template_parts(),
            n=lanes,
            vector=writer.dialect(lanes).type(product.sum_dtype),
            constants=constants(
                LANES=lanes,
                TILE_ROWS=tile_rows,
                TILE_VECTORS=tile_vectors,
                MOST_DEPTH=most_depth,
                SCRATCH=scratch,
                A_IN_PLACE=product.a_is_plain,
                A_RUNS_DEEP=product.a_runs_deep,
                B_RUNS_DEEP=product.b_runs_deep,
            ),
            load_a_run=product.load_a(lanes),
            load_b_run=product.load_b(lanes),
            block_rows=writer.size("block_rows", block.rows),
            block_columns=writer.size("block_columns", block.columns),
            block_depth=writer.size("block_depth", block.depth),
            multiply_add=product.multiply_add("a", "b[j]", "tile[i][j]"),
            epilogue=walk(
                writer, (product.columns,), ("left", "left + width"), "column", epilogue_lanes, finish_columns
            ),
            prefetch=[f"PREFETCH({address});" for address in product.streams("(left + c)")],
        )
        return self.finish(spec, writer, text.splitlines(), (_count(product, block), 1))

    def attention_crew(self, dtype: DType, rows: int) -> Crew:
        """Two registers of rows at a time, so that each number that is loaded and broadcast serves two products."""
        widest = min(2 * self.vector_bytes // dtype.itemsize, 16)
        lanes = next(lanes for lanes in (widest, 4, 1) if lanes <= rows)
        return Crew(members=1, lanes=lanes, run=self.vector_bytes // dtype.itemsize, local_memory=self.local_memory)

    def finish(
        self, spec: KernelSpec, writer: KernelWriter, body: list[str], groups: tuple[int, int], size: int = 1
    ) -> KernelSource:
        return finish_kernel(spec.name, writer, body, groups=groups, group_size=size, index_type="long")

    def _share_out(
        self, writer: KernelWriter, shape: Shape, cost: int, lanes: int, body: Body
    ) -> tuple[list[str], int]:
        """Give each work-item a run of the shape's points. Returns the loop, and the number of work-items."""
        size = prod(shape)
        share = max(_ELEMENTS_WORTH_A_THREAD // cost, -(-size // (self.compute_units * _SHARES_PER_CORE)))
        share = _round_up(share, lanes)
        length = writer.size("share", share)
        bounds = [
            f"const index_t begin = get_global_id(0) * {length};",
            f"const index_t end = min(begin + {length}, (index_t){writer.size('points', size)});",
        ]
        loop = walk(writer, shape, ("begin", "end"), "i", lanes, lambda at, width: body(writer, Point(at, width)))
        return bounds + loop, -(-size // share)

    def _block(self, product: Product, tile: _Block, most_depth: int, scratch: int) -> _Block:
        """The block that finishes soonest, counting idle cores, padding, and operands packed more than once."""
        work = prod(product.batch) * product.rows * product.columns * product.depth
        cores = min(self.compute_units, max(1, work // _PRODUCTS_WORTH_A_THREAD))

        def even_parts(total: int, longest: int, unit: int) -> list[int]:
            fewest = -(-total // (longest // unit * unit))
            return [_round_up(-(-total // count), unit) for count in range(fewest, fewest + cores + 1)]

        def time(block: _Block) -> int:
            packing = _PACKING_COST * (block.rows + block.columns)
            return -(-_count(product, block) // cores) * (block.rows * block.columns + packing)

        depth = even_parts(product.depth, most_depth, tile.depth)[0]
        is_one_slab = depth >= product.depth

        def widest(rows: int) -> int:
            """Scratch holds B's panels and the sums: the whole block's between slabs, or with one slab, a tile's."""
            fits = scratch // (depth + (tile.rows if is_one_slab else rows))
            fits = min(fits, _LONGEST_TABLE) if product.is_nested("column") else fits
            return min(fits, _PANEL_BYTES // product.sum_dtype.itemsize // depth)

        tallest = _LONGEST_TABLE if product.is_nested("row") else product.rows + tile.rows

        candidates = [
            _Block(rows, columns, depth)
            for rows in even_parts(product.rows, tallest if is_one_slab else most_depth, tile.rows)
            for columns in even_parts(product.columns, widest(rows), tile.columns)
        ]
        return min(candidates, key=time)


def _count(product: Product, block: _Block) -> int:
    return prod(product.batch) * -(-product.rows // block.rows) * -(-product.columns // block.columns)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
