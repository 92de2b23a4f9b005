"""Maps: a work-item a point, or a vector of points if there are plenty."""

from math import prod
from typing import Any

from portanet.engines.codegen.gpu.target import ITEMS_PER_MULTIPROCESSOR, Draft, Target
from portanet.engines.codegen.loops import unravel
from portanet.engines.codegen.schedule import Body
from portanet.engines.codegen.writer import Point
from portanet.engines.specs import KernelSpec
from portanet.layout import Shape

_SHORTEST_RAGGED_ROW = 32  # in shorter ones, too many vectors would straddle two rows


def draft(gpu: Target[Any], spec: KernelSpec, shape: Shape, body: Body, *, vectorize: bool) -> Draft:
    """Vectors start at even steps in row-major order, so they are aligned even if rows have an odd length."""
    writer, size, is_ragged = gpu.writer(spec), prod(shape), spec.sizes_vary or shape[-1] % gpu.vector_lanes != 0
    has_long_rows = not is_ragged or shape[-1] >= _SHORTEST_RAGGED_ROW
    has_plenty = has_long_rows and size > gpu.multiprocessors * ITEMS_PER_MULTIPROCESSOR
    lanes = gpu.vector_lanes if vectorize and (has_plenty or (spec.sizes_vary and size > 1)) else 1
    dialect, points = writer.dialect(), writer.size("points", size)
    locate, coordinates = unravel(writer, "at", shape, "i")
    work = body(writer, Point(coordinates, lanes))
    if lanes > 1 and is_ragged:
        locate_one, one = unravel(writer, "each", shape, "j")
        is_left = dialect.both(f"each < at + {lanes}", f"each < {points}")
        singly = dialect.loop("each", "at", is_left, "1", locate_one + body(writer, Point(one)))
        work = dialect.branch(f"{coordinates[-1]} + {lanes} <= {writer.size('width', shape[-1])}", work, singly)
    lines = [
        dialect.declare_index("at", f"(group * {gpu.group_size} + local_id) * {lanes}"),
        *dialect.branch(f"at < {points}", locate + work),
    ]
    return Draft(spec, writer, lines, (-(-size // (lanes * gpu.group_size)), 1))
