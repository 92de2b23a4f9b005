"""Chooses the tiles and blocks of `kernels/matmul.cl`, which explains them, and fills it in."""

import itertools
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from portanet.engines.codegen import can_vectorize, fill, walk
from portanet.engines.opencl.common.matmul import Product, Results
from portanet.engines.opencl.common.source import constants, template
from portanet.layout import round_up

# The cost model. Each cost is the number of multiply-adds that take as long.
_WAKING_A_THREAD = 1 << 18
_A_SECOND_PASS = 1 << 20
_PACKING_A_NUMBER = 32
_READING_ALONG_A_ROW, _READING_DOWN_A_COLUMN = 6, 16
_ADDING_A_PART = 48

_WORTH_A_NARROW_KERNEL = 1 << 21  # multiply-adds
_STRAGGLING = 7  # cores never keep in step, so the last one ends about a seventh of a block late
_MOST_SCRATCH_BYTES = 256 << 10
_LONGEST_TABLE = 1024  # of a convolution's offsets
_MAX_SLAB_DOWN_COLUMNS = 128
_GROUP_ROWS = 48  # of A, packed at once down its columns: whole tiles, and whole cache lines
_SUMS_IN_FLIGHT = 8  # fewer independent sums do not hide the latency of a multiply-add
_PAGE, CACHE_LINE = 4096, 64
_SHORTEST_CHUNK = 4
_PREFETCHES_PER_TILE = 18  # cache lines of each operand

# The microkernel's rows and vectors, by the bytes in a vector: as many sums as fit in the registers beside the
# operands. A processor with vectors of 16 bytes may have 16 registers or 32.
_REGISTER_TILES = {
    16: [(4, 3), (8, 3), (6, 2), (6, 4)],
    32: [(6, 2), (4, 3), (5, 2)],
    64: [(6, 4), (8, 3), (12, 2), (8, 2)],
}


class CpuTiles(NamedTuple):
    """The microkernel's tile for a wide product, and how much is packed at a time."""

    rows: int
    vectors: int
    depth: int = 256
    panel_kilobytes: int = 128
    """How much packed B stays in an L2 cache while the operands and the epilogue stream through it."""
    packs_aliased_rows: bool = True
    """Rows of A that lie whole pages apart compete for one set of the L1 cache, which hurts unless it has many ways."""

    @classmethod
    def choices(cls, vector_bytes: int) -> list["CpuTiles"]:
        """The default, and then the others."""
        tiles = _REGISTER_TILES[vector_bytes]
        default = cls(*tiles[0], packs_aliased_rows=vector_bytes < 64)
        options = itertools.product(tiles, (256, 128, 384), (128, 192), (True, False))
        return list(
            dict.fromkeys([default, *(cls(*tile, depth, panel, packs) for tile, depth, panel, packs in options)])
        )


class _Block(NamedTuple):
    """One work-item's part of a matrix product, and the depth that it packs at a time."""

    rows: int
    columns: int
    depth: int


@dataclass
class Blocking:
    product: Product
    tiles: CpuTiles
    vector_bytes: int
    compute_units: int
    local_memory: int

    def __post_init__(self) -> None:
        itemsize = self.product.sum_dtype.itemsize
        work = prod(self.product.spec.epilogue.shape) * self.product.depth
        self._lanes = self.vector_bytes // itemsize
        self._may_be_narrow = work >= _WORTH_A_NARROW_KERNEL and not self.product.spec.sizes_vary
        if self._may_be_narrow:  # or B is packed a number at a time
            self._lanes = min(self._lanes, max(1 << (self.product.columns - 1).bit_length(), 4))
        self._converts_a = self.product.spec.a.dtype is not self.product.sum_dtype
        self._tile_rows, self._tile_vectors = self._register_tile()
        room = min(self.local_memory, _MOST_SCRATCH_BYTES) // itemsize
        self._max_slab = self.tiles.depth if room >= 1 << 15 else 32
        if not self.product.a_is_k_major:  # micropanels then share cache lines, which must last until the next
            self._max_slab = min(self._max_slab, _MAX_SLAB_DOWN_COLUMNS)
        self._group_rows = self._tile_rows * (
            1 if self.product.a_is_k_major else max(_GROUP_ROWS // self._tile_rows, 1)
        )
        self._scratch = room - self._max_slab * round_up(self._group_rows, self._lanes)
        self._cores = min(self.compute_units, max(1, work // _WAKING_A_THREAD))

    def best_span(self) -> int:
        """The depth of a split-K part. Unlike smaller blocks, split-K fills the cores with no operand packed twice."""
        depth, results = self.product.depth, prod(self.product.spec.epilogue.shape)

        def time(span: int) -> int:
            parts = -(-depth // span)
            joining = _A_SECOND_PASS + _ADDING_A_PART * results * parts // self._cores if parts > 1 else 0
            return self._time(self._best_block(span), span) + joining

        counts = [1 << power for power in range(1, self._cores.bit_length())] + [self._cores]
        return min(
            [depth, *[round_up(-(-depth // count), self._lanes) for count in counts if depth > count * self._lanes]],
            key=time,
        )

    def kernel(self) -> tuple[list[str], int]:
        """The body, and the number of blocks."""
        product, writer, lanes = self.product, self.product.writer, self._lanes
        block = self._best_block(product.span)
        epilogue = epilogue_of_a_row(product, lanes)
        prefetches = [f"PREFETCH({address});" for address in product.epilogue_addresses("column")]
        b_lines = self._b_lines_per_tile(block)
        chunks = self._chunks(block, is_busy=len(prefetches) > 2 or b_lines > 2 * _PREFETCHES_PER_TILE)
        a_is_flat, b_is_flat = (all(nest.is_flat for nest in each) for each in (product.a_nests, product.b_nests))
        padding = round_up(self._group_rows, lanes)  # a packed vector may reach past the last row
        text = fill(
            template("cpu/matmul"),
            tabulate_block=product.tabulate("row", "top", "height + PADDED_ROWS", _LONGEST_TABLE + padding)
            + product.tabulate("column", "left", "width", _LONGEST_TABLE),
            tabulate_slab=product.tabulate("k", "front", "slab", self._max_slab),
            number=writer.dialect().type(product.sum_dtype),
            load_a=product.load_a(),
            load_b=product.load_b(),
            **product.template_parts(),
            n=lanes,
            vector=writer.dialect(lanes).type(product.sum_dtype),
            constants=constants(
                LANES=lanes,
                TILE_ROWS=self._tile_rows,
                GROUP_ROWS=self._group_rows,
                TILE_VECTORS=self._tile_vectors,
                MAX_SLAB=self._max_slab,
                SCRATCH=self._scratch,
                A_IN_PLACE=self._reads_a_in_place(block),
                CHUNKS=chunks,
                K_UNROLL=1 if self._tile_rows * self._tile_vectors >= 16 else 4,  # or a large tile spills on PoCL
                CACHE_LINE=CACHE_LINE // product.sum_dtype.itemsize,
                A_PREFETCHES=-(-_PREFETCHES_PER_TILE // chunks) if a_is_flat and not self._converts_a else 0,
                B_PREFETCHES=-(-b_lines // chunks) if b_is_flat else 0,
                A_K_MAJOR=product.a_is_k_major,
                B_K_MAJOR=product.b_is_k_major,
            ),
            transpose=template("cpu/transpose").splitlines(),
            **dict(zip(("a_row", "a_offset"), product.address_in_a(), strict=True)),
            load_a_run=product.load_a(lanes),
            load_b_run=product.load_b(lanes),
            block_rows=writer.size("block_rows", block.rows),
            block_columns=writer.size("block_columns", block.columns),
            block_depth=writer.size("block_depth", block.depth),
            multiply_add=product.multiply_add("a", "b[j]", "tile[i][j]"),
            epilogue=epilogue,
            prefetch_epilogue=prefetches,
            b_address=product.address_in_b(),
        )
        return text.splitlines(), self._count(block)

    def _register_tile(self) -> tuple[int, int]:
        """The tile with the least padding. A kernel that serves many shapes has one of three, to save compilations."""
        product, (most_rows, widest, *_) = self.product, self.tiles
        columns = -(-product.columns // self._lanes)
        if not product.writer.specialize:
            is_narrow = columns == 1 or (self._may_be_narrow and 2 * columns <= widest)
            return (_SUMS_IN_FLIGHT, columns) if is_narrow else (most_rows, widest)
        vectors = tile_width(columns, widest)
        tallest = max(most_rows, min(most_rows * widest // vectors, _SUMS_IN_FLIGHT))
        heights = [-(-product.rows // -(-product.rows // most)) for most in (tallest, tallest - 1)]
        return min(heights, key=lambda height: round_up(product.rows, height) * (1 + 1 / height)), vectors

    def _b_lines_per_tile(self, block: _Block) -> int:
        """How many cache lines to prefetch, so that B's next slab is all there after this one's few rows of tiles."""
        if not self.product.writer.specialize:
            return _PREFETCHES_PER_TILE
        lines = block.depth * self._tile_vectors * self._lanes * self.product.sum_dtype.itemsize // CACHE_LINE
        return min(-(-lines * self._tile_rows // block.rows), block.depth)

    def _chunks(self, block: _Block, *, is_busy: bool) -> int:
        """How often the microkernel stops to prefetch: for each row of a tile, or with much to fetch, each vector."""
        if not self.product.writer.specialize:
            return self._tile_rows
        wanted = [self._tile_rows * self._tile_vectors] * is_busy + [self._tile_rows]
        return next((chunks for chunks in wanted if block.depth >= chunks * _SHORTEST_CHUNK), 1)

    def _reads_a_in_place(self, block: _Block) -> bool:
        product = self.product
        if self._converts_a:
            return False
        if product.a_is_k_major:
            # The pitch of rows with gaps between them, as in `x[:, 0]`, may be whole pages at just a few sizes.
            has_gaps = product.a_row_bytes != product.depth * product.spec.a.dtype.itemsize
            is_aliased = product.a_row_bytes % _PAGE == 0 and not (product.spec.sizes_vary and has_gaps)
            return not (self.tiles.packs_aliased_rows and is_aliased)
        # Each step down a column is another cache line, so packing pays as soon as a few panels share it.
        return product.writer.specialize and block.columns <= 2 * self._tile_vectors * self._lanes

    def _best_block(self, span: int) -> _Block:
        product, tile_rows, tile_columns = self.product, self._tile_rows, self._tile_vectors * self._lanes

        def even_parts(total: int, longest: int, unit: int) -> list[int]:
            fewest = -(-total // (longest // unit * unit))
            return [round_up(-(-total // count), unit) for count in range(fewest, fewest + 3 * self._cores + 1)]

        depth = even_parts(span, self._max_slab, self._lanes)[0]
        is_one_slab = depth >= span

        def widest(rows: int) -> int:
            """Scratch holds B's panels and the sums: the whole block's between slabs, or with one slab, a tile's."""
            fits = self._scratch // (depth + (tile_rows if is_one_slab else rows))
            fits = min(fits, _LONGEST_TABLE) if product.is_nested("column") else fits
            return min(
                fits, max((self.tiles.panel_kilobytes << 10) // product.sum_dtype.itemsize // depth, tile_columns)
            )

        tallest = _LONGEST_TABLE if product.is_nested("row") else product.rows + tile_rows
        if is_one_slab:
            heights = [tallest]
        else:  # narrow blocks have room for more rows
            widths = range(tile_columns, widest(tile_rows) + 1, tile_columns)
            heights = [min(self._scratch // width - depth, tallest) for width in widths]
        candidates = [
            _Block(rows, columns, depth)
            for rows in sorted({rows for height in heights for rows in even_parts(product.rows, height, tile_rows)})
            for columns in even_parts(product.columns, widest(rows), tile_columns)
        ]
        return min(candidates, key=lambda block: self._time(block, span))

    def _time(self, block: _Block, span: int) -> int:
        """The cost of the whole product, counting idle cores, padding, and operands packed more than once."""
        waves = -(-self._count(block) * -(-self.product.depth // span) // self._cores)
        reading_a = _READING_ALONG_A_ROW if self.product.a_is_k_major else _READING_DOWN_A_COLUMN
        each = span * (block.rows * block.columns + reading_a * block.rows + _PACKING_A_NUMBER * block.columns)
        return waves * each + (each // _STRAGGLING if self._cores > 1 else 0)

    def _count(self, block: _Block) -> int:
        product = self.product
        return prod(product.batch) * -(-product.rows // block.rows) * -(-product.columns // block.columns)


def tile_width(vectors: int, widest: int) -> int:
    """The one that pads this many vectors of columns least. Each row of a tile costs a load, so wider is better."""
    return min(range(1, widest + 1), key=lambda width: round_up(vectors, width) * (1 + 0.25 / width**2))


def epilogue_of_a_row(product: Results, lanes: int) -> list[str]:
    """The loop that finishes `width` results of `row` from column `left` on, whose sums are at `finished`."""

    def finish_columns(coordinates: list[str], width: int) -> list[str]:
        place = f"finished + ({coordinates[0]} - left)"
        return product.epilogue(f"vload{width}(0, {place})" if width > 1 else f"*({place})", coordinates[0], width)

    lanes = lanes if can_vectorize(product.program) else 1
    return walk(product.writer, (product.columns,), ("left", "left + width"), "column", lanes, finish_columns)
