"""Maps: a work-item a point, or a vector of points if there are plenty."""

from math import prod

from portanet.engines.codegen import Body, Point, block, unravel
from portanet.engines.opencl.gpu.drafts import Draft
from portanet.engines.opencl.gpu.target import GpuTarget
from portanet.engines.specs import KernelSpec
from portanet.layout import Shape

LANES = 4  # with one element a work-item, too few bytes are in flight to keep memory busy
ITEMS_PER_MULTIPROCESSOR = 2048  # enough work-items in flight to hide a compute unit's memory latency
_SHORTEST_RAGGED_ROW = 32  # in shorter ones, too many vectors would straddle two rows


def draft(gpu: GpuTarget, spec: KernelSpec, shape: Shape, body: Body, *, vectorize: bool) -> Draft:
    """Vectors start at every fourth point in row-major order, so they are aligned even if rows have an odd length."""
    writer, size, is_ragged = gpu.writer(spec), prod(shape), spec.sizes_vary or shape[-1] % LANES != 0
    has_long_rows = not is_ragged or shape[-1] >= _SHORTEST_RAGGED_ROW
    has_plenty = has_long_rows and size > gpu.multiprocessors * ITEMS_PER_MULTIPROCESSOR
    lanes = LANES if vectorize and (has_plenty or (spec.sizes_vary and size > 1)) else 1
    points = writer.size("points", size)
    locate, coordinates = unravel(writer, "at", shape, "i")
    work = body(writer, Point(coordinates, lanes))
    if lanes > 1 and is_ragged:
        locate_one, one = unravel(writer, "each", shape, "j")
        singly = f"for (index_t each = at; each < at + {lanes} && each < {points}; each++)"
        work = [
            *block(f"if ({coordinates[-1]} + {lanes} <= {writer.size('width', shape[-1])})", work),
            *block(f"else {singly}", locate_one + body(writer, Point(one))),
        ]
    lines = [
        f"const index_t at = ((index_t)group * {gpu.group_size} + (int)get_local_id(0)) * {lanes};",
        *block(f"if (at < {points})", locate + work),
    ]
    return Draft(spec, writer, lines, (-(-size // (lanes * gpu.group_size)), 1))
