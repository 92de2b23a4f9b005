"""The maps that need more than a plain walk along the last axis. A loop is a shape, and a body for its points."""

from dataclasses import replace
from math import prod

from portanet.engines.codegen import Body, KernelWriter, Point, block
from portanet.engines.codegen.rows import COSTLY
from portanet.engines.opencl.common.dialect import OpenCLDialect
from portanet.engines.opencl.common.source import template
from portanet.engines.optional_specs import GatherMapSpec, Lookup
from portanet.engines.scalar import Apply, Load, Operand, ScalarProgram, Store
from portanet.engines.specs import GatherSpec, ScatterSpec
from portanet.layout import Shape, with_length

_MOST_SQUARES = 4  # more would not stay in the L1 cache with their lines
_VECTORS_AHEAD = 64  # of a gather or a scatter
_LONGEST_LIGHT_PROGRAM = 16
_COST_OF_A_HEAVY_TAIL = 8  # for each of its elements, in vectors: a long program is bound by latency there


def transposed_loads(program: ScalarProgram, shortest: int) -> tuple[int, list[Operand]]:
    """An axis other than the last along which some loads are contiguous, and those loads. There may be none."""
    outer = program.shape[:-1]
    loads = [step.operand for step in program.instructions if isinstance(step, Load)]
    strided = [each for each in dict.fromkeys(loads) if abs(each.strides[-1]) >= shortest]
    by_axis = [[each for each in strided if each.strides[axis] == 1] for axis in range(len(outer))]
    suited = [(axis, each) for axis, each in enumerate(by_axis) if outer[axis] >= shortest]
    axis, operands = max(suited, key=lambda pair: len(pair[1]), default=(0, []))
    return axis, operands[:_MOST_SQUARES]


def by_squares(program: ScalarProgram, axis: int, operands: list[Operand], lanes: int) -> tuple[Shape, Body]:
    """Each point is a band of `lanes` rows along `axis`, in which `operands` are read in squares and transposed."""
    length = program.shape[axis]

    def body(writer: KernelWriter, point: Point) -> list[str]:
        # A ragged last band is moved back to overlap the one before, and skips the rows that were that one's.
        first, last_top = f"{point.coordinates[axis]} * {lanes}", writer.size("last_top", length - lanes)
        lines = [f"const index_t top = min({first}, (index_t){last_top});"]
        if point.lanes > 1:
            down = Point([*point.moved(axis, "top").coordinates[:-1], f"({point.coordinates[-1]} + j)"], lanes, axis)
            lines += [f"enum {{ LANES = {lanes} }};", *template("cpu/transpose").splitlines()]
            for number, operand in enumerate(operands):
                square, vector = f"square{number}", writer.dialect(lanes).type(operand.dtype.arithmetic)
                load = f"UNROLL for (int j = 0; j < LANES; j++) {square}[j] = {writer.load(operand, down)};"
                lines += [f"{vector} {square}[LANES];", load]
                lines += block("", [f"typedef {vector} vector;", f"TRANSPOSE({square});"])
                writer.preloaded[operand] = f"{square}[row - top]"
        statements = writer.run(program, point.moved(axis, "row"))[0]
        writer.preloaded.clear()
        return lines + block(f"for (index_t row = {first}; row < top + {lanes}; row++)", statements)

    return with_length(program.shape, axis, -(-length // lanes)), body


def has_costly_tails(program: ScalarProgram, lanes: int) -> bool:
    """Whether the single elements that end each row would take about as long as its vectors, or longer."""
    vectors, singles = divmod(program.shape[-1], lanes)
    steps = program.instructions
    is_heavy = len(steps) > _LONGEST_LIGHT_PROGRAM or any(getattr(step, "primitive", None) in COSTLY for step in steps)
    return vectors <= singles * (_COST_OF_A_HEAVY_TAIL if is_heavy else 1)


def by_whole_rows(program: ScalarProgram, lanes: int) -> tuple[Shape, Body]:
    """Each point is a row, whose last vector overlaps the one before, in place of a tail of single elements.

    That vector is computed first and stored last, since the results may overwrite an operand.
    """
    *outer, width = program.shape
    steps = program.instructions
    stores = [step for step in steps if isinstance(step, Store)]
    # A cast to its own type takes a store's place, so that the registers keep their numbers.
    kept = [
        Apply("cast", steps[step.source].dtype.arithmetic, (step.source,)) if isinstance(step, Store) else step
        for step in steps
    ]

    def body(writer: KernelWriter, point: Point) -> list[str]:
        def run_at(column: str) -> list[str]:
            return writer.run(program, Point([*point.coordinates, column], lanes))[0]

        if lanes == 1:  # unrolled, so that the driver's compiler can vectorize across the rows
            return [line for column in range(width) for line in block("", run_at(str(column)))]
        end = writer.size("last_column", width - lanes)
        last = Point([*point.coordinates, end], lanes)
        lines, registers = writer.statements(replace(program, instructions=tuple(kept)), last, (), "last_")
        lines += block(f"for (index_t column = 0; column < {end}; column += {lanes})", run_at("column"))
        return lines + [line for store in stores for line in writer.store(store.operand, last, registers[store.source])]

    return tuple(outer), body


def with_lookups(spec: GatherMapSpec) -> tuple[Shape, Body]:
    """Neighbours that share an index are loaded as one vector, and others one by one."""

    def look_up(writer: KernelWriter, lookup: Lookup, point: Point) -> str:
        *outer, column = point.coordinates
        if point.lanes > 1 and lookup.indices.strides[-1]:
            each = [look_up(writer, lookup, Point([*outer, f"({column} + {lane})"])) for lane in range(point.lanes)]
            return OpenCLDialect(point.lanes).vector_of(each, lookup.source.dtype)
        index = writer.load(lookup.indices, Point(point.coordinates))
        source = replace(lookup.source, strides=(lookup.step, *lookup.source.strides))
        return writer.load(source, Point([index, *point.coordinates], point.lanes))

    def body(writer: KernelWriter, point: Point) -> list[str]:
        return writer.statements(spec.program, point, [look_up(writer, each, point) for each in spec.lookups], "")[0]

    return spec.program.shape, body


def prefetch_picked(spec: GatherSpec | ScatterSpec, writer: KernelWriter, point: Point, lanes: int) -> list[str]:
    """Prefetches what a later index picks, which no hardware can guess."""
    if isinstance(spec, GatherSpec):  # it finishes each slice before the next, where a scatter takes a vector of each
        table, vectors = spec.source.as_bits(), -(-prod(spec.shape[spec.axis + 1 :]) // lanes)
    else:
        table, vectors = spec.target if spec.accumulate else spec.target.as_bits(), 1
    ahead, last = writer.size("ahead", -(-_VECTORS_AHEAD // vectors)), writer.size("last", spec.shape[spec.axis] - 1)
    later = point.moved(spec.axis, f"min({point.coordinates[spec.axis]} + {ahead}, (index_t){last})")
    picked = point.moved(spec.axis, writer.load(spec.indices, Point(later.coordinates)))
    return [f"NEAR_PREFETCH({writer.address(table, picked, is_written=isinstance(spec, ScatterSpec))});"]
