"""Fills `kernels/rows.cl`, which explains the loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product

from portanet.engines.codegen import KernelWriter, Pass, Point, Rows, Sweep, Total, block, fill, unravel, walk
from portanet.engines.opencl.common.dialect import OpenCLDialect, storage_type
from portanet.engines.opencl.common.source import template
from portanet.engines.scalar import Operand

ELEMENTS_IN_L1 = 2048
MOST_ROWS_IN_A_BLOCK = 1024
LONGEST_RUNNING_SUM = 1024  # a longer one loses too many digits
LONGEST_KEPT_ROW = 16384
MOST_KEPT_VALUES = 4  # each takes a row of the thread's stack, whose overflow is a crash
STREAMS = 8  # to read at once. More can outnumber the ways of the L1 cache, and evict one another.
_LONG_RUN = 256  # shorter runs of memory lie so close that they are one stream
_CHUNK = 16
_NEAR_DISTANCE = 64  # elements, for a prefetch into the L1 cache
# A long row's vectors alternate between copies, to hide the latency of each addition.
_LONG_ROW, _ACCUMULATORS = 512, 2


def lanes_share_a_row(rows: Rows, lanes: int) -> bool:
    """Rows that are shorter than a vector are better gathered, one into each lane."""
    fills_the_lanes = rows.kept[-1] >= (2 if rows.spec.sizes_vary else lanes)
    return rows.terms_adjoin and not (rows.reduced[-1] < lanes and fills_the_lanes)


def terms_are_streams(rows: Rows) -> bool:
    """With a lane for each row, whether a row's terms lie so far apart that each is a separate stream to prefetch."""
    return any(abs(each.strides[-1]) >= _LONG_RUN for each in rows.operands)


def chunk_length(rows: Rows, lanes: int) -> int:
    if lanes_share_a_row(rows, lanes):
        return LONGEST_RUNNING_SUM * (lanes if rows.reduced[-1] >= lanes else 1)
    if rows.length <= 2 * _CHUNK:
        return 2 * _CHUNK
    return STREAMS if terms_are_streams(rows) else _CHUNK


def prefetches(
    writer: KernelWriter, operands: Sequence[Operand], point: Point, distance: int, *, is_near: bool = False
) -> list[str]:
    """Software prefetches, `distance` further along the last axis, of the operands that are read in whole vectors.

    Hardware prefetching stops at each page's end, and does not follow loops that jump back and forth.
    """
    if not distance or point.lanes == 1:
        return []
    *outer, last = point.coordinates
    later = replace(point, coordinates=[*outer, f"({last} + {writer.size('distance', distance)})"])
    in_vectors = [each for each in operands if each.strides[point.axis] == 1]
    return [f"{'NEAR_' * is_near}PREFETCH({writer.address(each, later)});" for each in in_vectors]


@dataclass(frozen=True)
class RowLoops:
    rows: Rows
    writer: KernelWriter
    lanes: int
    distance: int = 0
    """How far ahead to prefetch: in elements if lanes share a row, and in terms if each row has a lane."""
    interleaved: int = 1
    """How many rows to sweep at once (unroll-and-jam), if lanes share a row. It must not use per-row values."""
    unrolled: int = 1
    """How many terms to unroll, if each row has a lane. The hardware prefetches one stream per load instruction."""

    def body(self, work: Pass, *, span: int, share: int, block_rows: int) -> list[str]:
        writer, dtype = self.writer, self.rows.dtype
        terms = f"(index_t){writer.size('terms', self.rows.length)}"
        length = writer.size("span", span) if work.parts > 1 else ""

        def finish(row: list[str], lanes: int) -> list[str]:
            lines, totals = self._read(work.totals, row, lanes)
            return lines + work.finish(writer, Point(row, lanes), totals)

        finish_lanes = self.lanes if work.can_vectorize and not lanes_share_a_row(self.rows, self.lanes) else 1
        sweeps: list[str] = []
        earlier: list[Total] = []
        for number, sweep in enumerate(work.sweeps):
            sweeps += self._sweep(sweep, earlier, partial(self._prefetch, work, number))
            earlier += sweep.totals
        return fill(
            template("cpu/rows"),
            first_term=f"part * {length}" if length else "0",
            last_term=f"min(first_term + {length}, {terms})" if length else terms,
            rows=writer.size("row_count", self.rows.count),
            share=writer.size("share", share),
            block=writer.size("block", block_rows),
            declare_totals=[f"{storage_type(dtype)} {total.name}[{MOST_ROWS_IN_A_BLOCK}];" for total in work.totals],
            declare_kept=[
                f"{storage_type(self.rows.dtype_of(at))} kept_{at}[{LONGEST_KEPT_ROW}];"
                for each in work.sweeps
                for at in each.keeps
            ],
            clear_totals=[f"{total.name}[row] = {self._identity(total, 1)};" for total in work.totals],
            sweeps=sweeps,
            finish=block("", walk(writer, self.rows.kept, ("top", "bottom"), "i", finish_lanes, finish)),
        ).splitlines()

    def _prefetch(self, work: Pass, number: int, point: Point) -> list[str]:
        """Each sweep prefetches its share of what the first will read next, so that memory is never idle."""
        if not lanes_share_a_row(self.rows, self.lanes):
            return prefetches(self.writer, work.sweeps[number].reads, point, self.distance, is_near=True)
        if self.interleaved > 1:
            streamed = [each for each in work.sweeps[0].reads if any(each.strides[: len(self.rows.kept)])]
            return prefetches(self.writer, streamed, point, _NEAR_DISTANCE, is_near=True)
        if work.parts > 1:  # only one sweep reads the rows
            return prefetches(self.writer, work.sweeps[number].reads, point, self.distance)
        *outer, term = point.coordinates
        length = self.writer.size("last_length", self.rows.reduced[-1])
        term = f"(index_t)((ulong)({number} * {length} + {term}) / {len(work.sweeps)})"
        return prefetches(self.writer, work.sweeps[0].reads, replace(point, coordinates=[*outer, term]), self.distance)

    def _sweep(self, sweep: Sweep, earlier: list[Total], prefetch: Callable[[Point], list[str]]) -> list[str]:
        writer, dtype = self.writer, self.rows.dtype
        is_shared = lanes_share_a_row(self.rows, self.lanes)
        is_gathered = any(abs(each.strides[-1 if is_shared else len(self.rows.kept) - 1]) > 1 for each in sweep.reads)
        lanes = 1 if is_gathered and not sweep.can_vectorize else self.lanes  # then a vector's checks cost more
        term_lanes = lanes if is_shared and not sweep.combines_parts else 1
        is_long = sweep.shape[0] == self.rows.length >= _LONG_ROW and not self.rows.spec.sizes_vary
        alternates = term_lanes > 1 and sweep.totals and is_long

        def some_rows(rows: list[list[str]], width: int) -> list[str]:
            """Sweep a chunk of `rows`, or if `width` > 1, of the `width` rows from `rows[0]` on, one in each lane."""
            first, copies = rows[0], _ACCUMULATORS if len(rows) == 1 and alternates else 1
            at_once = self.unrolled if width > 1 and sweep.shape == (self.rows.length,) else copies
            rows = rows * copies  # each copy of a row gets its accumulators
            lines, known = self._read([total for total in earlier if total.number in sweep.before.needs], first, width)
            before, values = sweep.before.run(writer, Point(first, width), known)

            def one_term(number: int, term: list[str], term_width: int) -> list[str]:
                point = Point(rows[number] + term, max(width, term_width), -1 if is_shared else len(first) - 1)
                plain = OpenCLDialect(point.lanes)
                recalled = {at: plain.load(f"kept_{at}", term[-1], "1", self.rows.dtype_of(at)) for at in sweep.recalls}
                statements, results = sweep.visit(writer, point, {**values, **recalled})
                running = f"{'lanes' if term_width > 1 else 'running'}{number}"
                for total, each in zip(sweep.totals, results, strict=False):
                    statements.append(self._accumulate(total, f"{running}_{total.name}", each, point.lanes))
                for at, each in zip(sweep.keeps, results[len(sweep.totals) :], strict=True):
                    statements += plain.store(f"kept_{at}", term[-1], "1", self.rows.dtype_of(at), each)
                return block("", prefetch(point) + statements)

            def each_row(term: list[str], term_width: int) -> list[str]:
                return [line for number in range(len(rows) // copies) for line in one_term(number, term, term_width)]

            lines += before
            for number, total in product(range(len(rows)), sweep.totals):
                lines.append(self._declare(total, f"running{number}", width))
                lines += [self._declare(total, f"lanes{number}", term_lanes)] if term_lanes > 1 else []
            begin = "chunk_begin"
            if at_once > 1:
                terms = [one_term(at % copies, [f"(next + {at * term_lanes})"], term_lanes) for at in range(at_once)]
                begin, step = "next", at_once * term_lanes
                lines.append("index_t next = chunk_begin;")
                lines += block(f"for (; next + {step} <= chunk_end; next += {step})", [*chain(*terms)])
            index = "p" if sweep.combines_parts else "r"
            lines += walk(writer, sweep.shape, (begin, "chunk_end"), index, term_lanes, each_row)
            for (number, row), total in product(enumerate(rows), sweep.totals):
                running, (ending, names) = f"running{number}_{total.name}", self._read([total], row, width)
                if term_lanes > 1:
                    ending += self._reduce_lanes(total, f"lanes{number}_{total.name}", running, term_lanes)
                ending.append(self._accumulate(total, running, names[total.number], width))
                ending += OpenCLDialect(width).store(total.name, self._place(row), "1", dtype, running)
                lines += block("", ending)
            return lines

        first = "0" if sweep.combines_parts else "first_term"
        last = writer.size("parts", sweep.shape[0]) if sweep.combines_parts else "last_term"
        chunk = chunk_length(self.rows, lanes if is_shared else self.lanes)
        length = writer.size(f"chunk{len(earlier)}", chunk)
        return block(
            f"for (index_t chunk_begin = {first}; chunk_begin < {last}; chunk_begin += {length})",
            [
                f"const index_t chunk_end = min(chunk_begin + {length}, (index_t){last});",
                *self._each_row(some_rows, 1 if is_shared else lanes),
            ],
        )

    def _each_row(self, body: Callable[[list[list[str]], int], list[str]], lanes: int) -> list[str]:
        """Interleaved rows lie far apart in their block, so that each is part of a long stream."""
        lines, begin = [], "top"
        if self.interleaved > 1:
            places = [
                unravel(self.writer, f"(lowest + {each} * gap)", self.rows.kept, f"row{each}_")
                for each in range(self.interleaved)
            ]
            together = [line for setup, _ in places for line in setup] + body([row for _, row in places], 1)
            lines.append(f"const index_t gap = (bottom - top) / {self.interleaved};")
            lines += block("for (index_t lowest = top; lowest < top + gap; lowest++)", together)
            begin = f"top + {self.interleaved} * gap"
        return lines + walk(self.writer, self.rows.kept, (begin, "bottom"), "i", lanes, lambda row, n: body([row], n))

    def _reduce_lanes(self, total: Total, wide: str, running: str, lanes: int) -> list[str]:
        """A horizontal reduction: halve the vector until two lanes are left, and add those to the running total."""
        lines = []
        while lanes > 2:
            lanes //= 2
            halves = self.writer.apply(total.reduction, self.rows.dtype, f"{wide}.lo", f"{wide}.hi", lanes=lanes)
            wide = f"halved{lanes}_{total.name}"
            lines.append(f"const {self.writer.dialect(lanes).type(self.rows.dtype)} {wide} = {halves};")
        last = [self.writer.dialect(2).lane(wide, lane, self.rows.dtype) for lane in range(2)]
        return lines + [self._accumulate(total, running, each, 1) for each in last]

    def _read(self, totals: Sequence[Total], row: list[str], lanes: int) -> tuple[list[str], dict[int, str]]:
        dialect, dtype = OpenCLDialect(lanes), self.rows.dtype
        names = {total.number: f"stored_{total.name}" for total in totals}
        loads = [dialect.load(total.name, self._place(row), "1", dtype) for total in totals]
        pairs = zip(names.values(), loads, strict=True)
        return [f"const {dialect.type(dtype)} {name} = {load};" for name, load in pairs], names

    def _place(self, row: list[str]) -> str:
        """Where a row stands in its block."""
        flat = row[0]
        for axis, coordinate in enumerate(row[1:], 1):
            flat = f"({flat} * {self.writer.size(f'i{axis}_count', self.rows.kept[axis])} + {coordinate})"
        return f"({flat} - top)"

    def _declare(self, total: Total, role: str, lanes: int) -> str:
        type_name = self.writer.dialect(lanes).type(self.rows.dtype)
        return f"{type_name} {role}_{total.name} = {self._identity(total, lanes)};"

    def _identity(self, total: Total, lanes: int) -> str:
        return self.writer.dialect(lanes).literal(total.identity, self.rows.dtype)

    def _accumulate(self, total: Total, running: str, term: str, lanes: int) -> str:
        return f"{running} = {self.writer.apply(total.reduction, self.rows.dtype, running, term, lanes=lanes)};"
