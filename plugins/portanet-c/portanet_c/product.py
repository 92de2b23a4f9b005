"""Matrix products: how they are cut into blocks and tiles, and the kernel that runs `multiply.c` on each block."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import portanet as pn
from portanet.engines import MatmulSpec, Operand
from portanet.engines.codegen import WORKSPACE, KernelWriter, Point, can_vectorize, fill, round_up, unravel, walk
from portanet_c.dialect import CDialect, storage_type
from portanet_c.lanes import LANES, each_lane, moved
from portanet_c.source import Source, function, template

_SLAB = 256
_LONGEST_SIDE = 256  # a block's sums and panels should stay in the L2 cache
_PRODUCTS_WORTH_A_THREAD = 1 << 19


class Tiling(NamedTuple):
    """The tile of sums that the processor's vector registers hold, beside a row of B and a number of A."""

    vector_bytes: int
    rows: int
    vectors: int

    @classmethod
    def for_processor(cls, macros: Mapping[str, str]) -> "Tiling":
        if "__AVX512F__" in macros:
            return cls(64, 8, 2)
        if "__AVX__" in macros:
            return cls(32, 6, 2)
        return cls(16, 4, 4) if "__aarch64__" in macros else cls(16, 4, 2)

    def columns(self, dtype: pn.DType) -> int:
        return self.vectors * self.vector_bytes // _summed_as(dtype).itemsize


def multiplier_text(dtype: pn.DType, tiling: Tiling) -> str:
    """`multiply.c` for operands of `dtype`."""
    return fill(
        template("multiply.c"),
        element=storage_type(dtype),
        number=_summed_as(dtype),
        read=CDialect().load("source", "at", "1", dtype),
        vector_bytes=tiling.vector_bytes,
        tile_rows=tiling.rows,
        tile_vectors=tiling.vectors,
        slab=_SLAB,
    )


def blocked_product(spec: MatmulSpec, writer: KernelWriter, tiling: Tiling, threads: int) -> tuple[list[Source], int]:
    """The kernel, and the bytes of its workspace, in which each thread has its own scratch."""
    *batch, rows, columns = spec.epilogue.shape
    number, tile_columns = _summed_as(spec.dtype), tiling.columns(spec.dtype)
    height, width = _block(spec, tiling.rows, tile_columns, threads)
    scratch = round_up((height + min(spec.depth, _SLAB)) * width * number.itemsize, 64)
    unravel_batch, matrix = unravel(writer, "batch", tuple(batch), "batch")

    def describe(name: str, operand: Operand, outer: int, corner: str) -> str:
        """The members of a `struct matrix`. Its strides are only passed on, so they are never written in."""
        writer.sizes[f"{name}_outer"], writer.sizes[f"{name}_deep"] = (
            operand.strides[outer],
            operand.strides[-3 - outer],
        )
        batches = replace(operand, strides=(*operand.strides[:-2], 0))
        return f"{writer.address(batches, Point([*matrix, '0']))} + {corner} * {name}_outer, {name}_outer, {name}_deep"

    def finish(at: list[str], lanes: int) -> list[str]:
        point = moved([*matrix, "row", *at], lanes)
        total = writer.dialect().convert(f"finished[{point.coordinates[-1]} - left]", number, spec.dtype)
        return each_lane(lanes, writer.run(spec.epilogue, point, accumulator=total)[0])

    lanes = LANES if can_vectorize(spec.epilogue) else 1
    text = fill(
        template("product.c"),
        number=number,
        rows=writer.size("rows", rows),
        columns=writer.size("columns", columns),
        depth=writer.size("depth", spec.depth),
        block_rows=writer.size("block_rows", height),
        block_columns=writer.size("block_columns", width),
        tile_columns=tile_columns,
        workspace=writer.address(Operand(WORKSPACE, pn.uint8, (0,)), Point(["0"])),
        scratch=writer.size("scratch", scratch),
        unravel_batch=unravel_batch,
        a=describe("a", spec.a, -2, "top"),
        b=describe("b", spec.b, -1, "left"),
        epilogue=walk(writer, (columns,), ("left", "left + width"), "column", lanes, finish),
    )
    blocks = prod(batch) * -(-rows // height) * -(-columns // width)
    share = max(1, _PRODUCTS_WORTH_A_THREAD // (height * width * spec.depth))
    source = function(spec.name, writer, text.splitlines(), items=blocks, share=share, multiplies=spec.a.dtype)
    return [source], scratch * (threads if blocks > share else 1)


def _summed_as(dtype: pn.DType) -> pn.DType:
    """Integers are summed unsigned, where overflow is defined to wrap."""
    return dtype.arithmetic if dtype.is_float else pn.uint64 if dtype.itemsize == 8 else pn.uint32


def _block(spec: MatmulSpec, tile_rows: int, tile_columns: int, threads: int) -> tuple[int, int]:
    """A block's rows and columns: as square as may be, since each block packs its own operands, and enough for all."""
    *batch, rows, columns = spec.epilogue.shape
    wanted = min(threads, max(1, prod(spec.epilogue.shape) * spec.depth // _PRODUCTS_WORTH_A_THREAD))
    down, across = -(-rows // _LONGEST_SIDE), -(-columns // _LONGEST_SIDE)
    # A count of blocks that is small and does not divide evenly would leave threads idle at the end.
    while (count := prod(batch) * down * across) % wanted and count < 4 * wanted:
        if rows / down > columns / across:
            down += 1
        else:
            across += 1
    # Whole vectors of the epilogue must fit across a block too.
    return round_up(-(-rows // down), tile_rows), round_up(-(-columns // across), max(tile_columns, LANES))
