"""Chooses the tiles of `kernels/matmul.cl`, which explains them, and fills it in."""

import itertools
from collections.abc import Iterator
from math import prod
from typing import NamedTuple, Self

from portanet.engines.codegen import can_vectorize, fill
from portanet.engines.opencl.common.matmul import Product
from portanet.engines.opencl.common.source import KernelSource, constants, template
from portanet.engines.opencl.gpu.slabs import Matrix, QuantizedSlab, Slab
from portanet.engines.opencl.gpu.target import GpuTarget
from portanet.engines.opencl.gpu.units import Binding, Unit
from portanet.engines.optional_specs import PaddedContractionSpec, QuantizedMatmulSpec
from portanet.engines.tuning import Case
from portanet.layout import round_up

_FEWEST_WARPS = 4  # a tile that shrinks keeps so many, to share the loading
_MOST_LOADS = 16  # the loads of a work-item that wait in registers, of both operands together
_DEPTH_WORTH_A_GROUP = 1024
_MOST_GROUPS_PER_MULTIPROCESSOR = 8  # when the depth is split; more would only fill the workspace
# Costs, in units of a tile's one step along the depth on plain multiply-adds.
_STARTING_AND_ENDING, _A_SECOND_PASS = 48, 64
_MATRIX_UNIT_SPEEDUP = 6
_SINGLE_GROUP_SLOWDOWN = 1.25  # nothing runs while it waits


class ProductTiles(NamedTuple):
    """The results of a group and of each of its warps, and the depth staged at a time. All are powers of two."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    slab: int
    buffers: int

    @property
    def warps(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns)

    def count(self, product: Product) -> int:
        return prod(product.batch) * -(-product.rows // self.rows) * -(-product.columns // self.columns)

    def shorter(self, unit: Unit, *, drops_warps: bool) -> Self:
        """With half the rows, if a fragment still fits."""
        can_drop = self.rows > self.warp_rows and (drops_warps or self.warp_rows == unit.rows)
        warp_rows = self.warp_rows if can_drop else max(self.warp_rows // 2, unit.rows)
        return self._replace(rows=max(self.rows // 2, warp_rows), warp_rows=warp_rows)

    def narrower(self, unit: Unit, *, drops_warps: bool) -> Self:
        """With half the columns, if a fragment still fits."""
        can_drop = self.columns > self.warp_columns and (drops_warps or self.warp_columns == unit.columns)
        warp_columns = self.warp_columns if can_drop else max(self.warp_columns // 2, unit.columns)
        return self._replace(columns=max(self.columns // 2, warp_columns), warp_columns=warp_columns)

    def smaller(self, unit: Unit, *, drops_warps: bool) -> Self:
        halved = self.narrower(unit, drops_warps=drops_warps), self.shorter(unit, drops_warps=drops_warps)
        others = [each for each in halved if each != self] or [self]
        return min(others, key=lambda each: (each.warps * drops_warps, each.rows + each.columns))


def tile_choices(gpu: GpuTarget, binding: Binding) -> Iterator[ProductTiles]:
    """What is worth trying, of the tiles that the device has room for."""
    unit, slabs = binding.unit, (32, 64, 16) if binding.unit.is_matrix_unit else (8, 16, 32)
    sides, warp_sides = (128, 64, 256, 32), (64, 32, 128, 16)
    for options in itertools.product(sides, sides, warp_sides, warp_sides, slabs, (2, 1)):
        tiles = ProductTiles(*options)
        group, sums = tiles.warps * unit.warp, tiles.warp_rows * tiles.warp_columns // unit.warp
        staged = tiles.buffers * tiles.slab * (tiles.rows + tiles.columns) * binding.element.itemsize
        if (
            tiles.warp_rows >= unit.rows
            and tiles.warp_columns >= unit.columns
            and max(tiles.warp_rows, tiles.warp_columns) <= 4 * min(tiles.warp_rows, tiles.warp_columns)
            and 128 <= group <= gpu.group_size
            and 16 <= sums <= 128
            and staged < gpu.local_memory
        ):
            yield tiles


class Tiling:
    """A product's tiles: those that were tuned for its class of shape, shrunk to fit the product and the device."""

    def __init__(self, gpu: GpuTarget, product: Product) -> None:
        self._gpu, self._product = gpu, product
        self._binding = gpu.binding(product.spec.a.dtype, product.sum_dtype)
        self._tiles = self._fitted("large")
        if self._tiles.count(product) * max(product.depth // _DEPTH_WORTH_A_GROUP, 1) < gpu.multiprocessors:
            self._tiles = self._fitted("small")

    def best_span(self) -> int:
        """The depth of a part. Split-K gives work to compute units that would be idle, or idle early."""
        depth, tiles, units = self._product.depth, self._tiles.count(self._product), self._gpu.multiprocessors
        speedup = _MATRIX_UNIT_SPEEDUP if self._binding.unit.is_matrix_unit else 1

        def time(span: int) -> float:
            parts = -(-depth // span)
            waves = max(-(-tiles * parts // units), _SINGLE_GROUP_SLOWDOWN)
            adding_up = _A_SECOND_PASS * (1 + tiles * parts / units) if parts > 1 else 0
            return waves * (span / speedup + _STARTING_AND_ENDING) + adding_up

        counts = range(2, min(_MOST_GROUPS_PER_MULTIPROCESSOR * units // tiles, depth // self._tiles.slab) + 1)
        return min([depth, *(round_up(-(-depth // count), self._tiles.slab) for count in counts)], key=time)

    def kernel(self) -> KernelSource:
        product, tiles, binding = self._product, self._tiles, self._binding
        writer, unit, group = product.writer, binding.unit, tiles.warps * binding.unit.warp
        lanes = 4 if product.columns % 4 == 0 and can_vectorize(product.spec.epilogue) else 1
        a, b = self._slabs(tiles)
        text = fill(
            template("gpu/matmul"),
            **product.template_parts(),
            unit=binding.preamble(group),
            constants=constants(
                TILE_ROWS=tiles.rows,
                TILE_COLUMNS=tiles.columns,
                DOWN=tiles.warp_rows // unit.rows,
                ACROSS=tiles.warp_columns // unit.columns,
                BUFFERS=tiles.buffers,
                LINES=self._lines(tiles)[0],
                LINE_STEP=self._lines(tiles)[1],
                LANES=lanes,
            ),
            memory=self._local_bytes(tiles) // 16,
            slabs=a.declare(writer, product.batch_coordinates, group, ("rows", "stop"), _MOST_LOADS)
            + b.declare(writer, product.batch_coordinates, group, ("columns", "stop"), _MOST_LOADS),
            vector=writer.dialect(lanes).type(product.sum_dtype),
            epilogue=product.epilogue("finished", lanes=lanes),
        )
        groups = tiles.count(product), product.parts
        return self._gpu.finish(product.spec, writer, text.splitlines(), groups, group, binding)

    def _fitted(self, shape: str) -> ProductTiles:
        gpu, product, binding, unit = self._gpu, self._product, self._binding, self._binding.unit
        tiles = gpu.tuned(ProductTiles, Case.of(unit.is_matrix_unit, shape))
        if unit.warp == 1:
            tiles = ProductTiles(4 * unit.rows, 4 * unit.columns, unit.rows, unit.columns, slab=4, buffers=1)
        elif binding.number.itemsize > 4:  # each sum takes two registers
            tiles = tiles.shorter(unit, drops_warps=False)
        while tiles.rows >= 2 * product.rows and tiles.rows > unit.rows:
            tiles = tiles.shorter(unit, drops_warps=tiles.warps > _FEWEST_WARPS)
        while tiles.columns >= 2 * product.columns and tiles.columns > unit.columns:
            tiles = tiles.narrower(unit, drops_warps=tiles.warps > _FEWEST_WARPS)
        while tiles.warps * unit.warp > gpu.group_size:
            tiles = tiles.smaller(unit, drops_warps=True)
        while sum(each.loads(tiles.warps * unit.warp) for each in self._slabs(tiles)) > _MOST_LOADS:
            if tiles.slab > max(unit.depth, 8):
                tiles = tiles._replace(slab=tiles.slab // 2)
            elif tiles.warp_rows > unit.rows and 2 * tiles.warps * unit.warp <= gpu.group_size:
                tiles = tiles._replace(warp_rows=tiles.warp_rows // 2)
            else:
                break
        while self._local_bytes(tiles) + binding.exchange_bytes(tiles.warps * unit.warp) > gpu.local_memory:
            if tiles.buffers > 1:
                tiles = tiles._replace(buffers=1)
            elif tiles.slab > max(unit.depth, 4):
                tiles = tiles._replace(slab=tiles.slab // 2)
            elif tiles == (tiles := tiles.smaller(unit, drops_warps=tiles.warps > 1)):
                break
        return tiles

    def _slabs(self, tiles: ProductTiles) -> tuple[Slab, Slab]:
        product, spec = self._product, self._product.spec
        a, b = Matrix(spec.a, *product.a_nests), Matrix(spec.b, product.b_nests[1], product.b_nests[0])
        if isinstance(spec, PaddedContractionSpec):
            bounds = [bound._replace(steps=bound.steps[len(product.batch) :]) for bound in spec.bounds]
            a = Matrix(spec.a, *product.a_nests, spec.shift, bounds)
        left, sizes = Slab("a", a.coalesced(), tiles.rows, tiles.slab, self._binding), (tiles.columns, tiles.slab)
        if isinstance(spec, QuantizedMatmulSpec):
            return left, QuantizedSlab(product, *sizes, self._binding)
        return left, Slab("b", b.coalesced(), *sizes, self._binding)

    def _lines(self, tiles: ProductTiles) -> tuple[int, int]:
        """How many rows of sums leave at a time, and a pitch that avoids bank conflicts."""
        unit = self._binding.unit
        return tiles.rows // tiles.warp_rows * unit.lanes_down, tiles.columns + (8 if unit.column_run == 2 else 4)

    def _local_bytes(self, tiles: ProductTiles) -> int:
        staged = tiles.buffers * sum(slab.nbytes for slab in self._slabs(tiles))
        return max(staged, prod(self._lines(tiles)) * self._binding.number.itemsize)
