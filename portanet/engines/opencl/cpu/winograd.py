"""Chooses the blocks of `kernels/winograd.cl`, which explains them, and fills it in."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, NamedTuple

from portanet.dtypes import float32
from portanet.engines.codegen import WORKSPACE, Point, fill, split_k
from portanet.engines.opencl.common.matmul import Results
from portanet.engines.opencl.common.sizes import declare
from portanet.engines.opencl.common.source import KernelSource, constants, template
from portanet.engines.opencl.cpu.matmul import CpuTiles, epilogue_of_a_row, tile_width
from portanet.engines.optional_specs import WinogradSpec
from portanet.engines.scalar import ScalarProgram
from portanet.layout import round_up

if TYPE_CHECKING:
    from portanet.engines.opencl.cpu.schedule import CpuSchedule


_PLANES = 16
_MOST_ROWS, _COLUMNS, _MOST_DEPTH = 64, 64, 64  # of a block, whose planes take about 800 KB
_SMALL_WEIGHT = 1024  # channels × features
_SLABS_WORTH_AN_ITEM = 16  # each work-item starts by bringing its planes into the cache


class _Blocks(NamedTuple):
    rows: int
    depth: int
    span: int
    """The depth of a split-K part."""
    tile_rows: int
    tile_vectors: int
    columns: int


def kernels(cpu: CpuSchedule, spec: WinogradSpec) -> tuple[list[KernelSource], int]:
    images, _, _, channels = spec.images
    patches = images * prod(-(-length // 2) for length in spec.windows)
    rows, depth = (channels, patches) if spec.is_gradient else (patches, channels)
    blocks = _choose_blocks(cpu, spec, rows, depth)
    parts, (*batch, _, features) = -(-depth // blocks.span), spec.epilogue.shape
    count = prod(batch) * parts * -(-rows // blocks.rows) * -(-features // blocks.columns)
    turns = count * -(-blocks.span // blocks.depth) // (_SLABS_WORTH_AN_ITEM * cpu.compute_units)
    items = min(count, cpu.compute_units * max(turns, 1), cpu.work_items)

    lanes, most_rows = cpu.lanes, round_up(_MOST_ROWS, blocks.tile_rows)
    most_patches, most_channels = (_MOST_DEPTH, _MOST_ROWS) if spec.is_gradient else (_MOST_ROWS, _MOST_DEPTH)
    # An odd number of cache lines in each plane keeps the sixteen out of each other's sets.
    areas = most_patches * (most_channels + lanes), _MOST_DEPTH * blocks.columns, most_rows * blocks.columns
    a_plane, b_plane, sum_plane = (round_up(area, 32) + 16 for area in areas)
    scratch_start = round_up(prod(spec.epilogue.shape) * parts, 16) if parts > 1 else 0
    # A larger weight comes from main memory even where the images do not.
    is_small = (
        4 * patches * (channels + features) <= cpu.most_in_private_caches and channels * features <= _SMALL_WEIGHT
    )
    stays_cached = is_small and spec.specialize

    def multiply(epilogue: ScalarProgram) -> KernelSource:
        writer = cpu.writer(spec)
        results = Results(epilogue, float32, writer, parts)
        at = results.batch_coordinates
        in_b = ["image", "y", "x", "feature"] if spec.is_gradient else ["y", "x", "channel", "feature"]
        sizes = dict(zip(("image_height", "image_width"), spec.images[1:3], strict=True))
        sizes |= zip(
            ("result_height", "result_width", "top_padding", "left_padding"), spec.windows + spec.padding, strict=True
        )
        sizes |= {"channels": channels, "features": features, "rows": rows, "depth": depth, "span": blocks.span}
        sizes |= {"block_rows": blocks.rows, "block_depth": blocks.depth, "parts": parts, "blocks": count}
        finish_row = epilogue_of_a_row(results, lanes)  # before the addresses, so that its stores name their pointers
        result_addresses = results.epilogue_addresses("column")
        text = fill(
            template("cpu/winograd"),
            load_a=writer.load(spec.a, Point([*at, "image", "y", "x", "channel"], lanes)),
            load_b=writer.load(spec.b, Point([*at, *in_b], lanes)),
            a_address=writer.address(spec.a, Point([*at, "image", "y", "x", "channel"])),
            b_address=writer.address(spec.b, Point([*at, *in_b])),
            n=lanes,
            vector=writer.dialect(lanes).type(float32),
            constants=constants(
                IS_GRADIENT=spec.is_gradient,
                PREFETCHES=not stays_cached,
                LANES=lanes,
                TILE_ROWS=blocks.tile_rows,
                TILE_VECTORS=blocks.tile_vectors,
                COLUMNS=blocks.columns,
                A_PITCH=most_channels + lanes,
                A_PLANE=a_plane,
                B_PLANE=b_plane,
                SUM_PLANE=sum_plane,
                RUN_LENGTH=max(blocks.columns, min(channels, most_channels) if spec.specialize else most_channels),
                MOST_ROWS=_MOST_ROWS,
                MOST_DEPTH=_MOST_DEPTH,
                RESULT_ARRAYS=len(result_addresses),
            ),
            sizes=declare(writer, **sizes, items=items, scratch_start=scratch_start),
            workspace=writer.pointer(WORKSPACE, float32),
            unravel_batch=results.unravel_batch,
            epilogue=finish_row,
            prefetch_epilogue=[f"PREFETCH_LATER({address});" for address in result_addresses],
        )
        return cpu.finish(spec, writer, text.splitlines(), (items, 1))

    sources, _ = split_k(cpu, spec, parts, multiply)
    return sources, (scratch_start + items * _PLANES * (a_plane + b_plane + sum_plane)) * float32.itemsize


def _choose_blocks(cpu: CpuSchedule, spec: WinogradSpec, rows: int, depth: int) -> _Blocks:
    (*batch, _, features), lanes, cores = spec.epilogue.shape, cpu.lanes, cpu.compute_units
    tallest, widest, *_ = CpuTiles.choices(cpu.vector_bytes)[0]
    vectors = tile_width(-(-features // lanes), widest)
    tallest = min(tallest * widest // vectors, 8)
    columns = min(round_up(features, vectors * lanes), _COLUMNS - _COLUMNS % (vectors * lanes))
    others = prod(batch) * -(-features // columns)

    def even_part(total: int, count: int, unit: int) -> int:
        return round_up(-(-total // count), unit)

    # The blocks are a multiple of the cores if that leaves them a fair size. A gradient splits its depth to that end.
    row_blocks, parts = -(-rows // _MOST_ROWS), 1
    if spec.is_gradient:
        parts = min(-(-cpu.work_items // (others * row_blocks)), max(depth // (4 * _MOST_DEPTH), 1))
    else:
        while others * row_blocks % cores and others * row_blocks < cpu.work_items and rows > 16 * (row_blocks + 1):
            row_blocks += 1
    height, span = even_part(rows, row_blocks, lanes if spec.is_gradient else 1), even_part(depth, parts, 1)
    slab = even_part(span, -(-span // _MOST_DEPTH), 1 if spec.is_gradient else lanes)
    heights = range(tallest, tallest * 2 // 3 - 1, -1) if spec.specialize else [tallest]
    return _Blocks(height, slab, span, min(heights, key=lambda each: round_up(height, each)), vectors, columns)
