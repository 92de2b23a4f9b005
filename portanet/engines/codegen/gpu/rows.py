"""Reductions and row programs. A team of work-items shares one part of a row, and a group holds several teams.

Neighbouring work-items take neighbouring elements in memory, so that their reads coalesce. By local id:

    if terms adjoin    row 0   0 1 2 3 0 1 2 3        otherwise    row 0   0 2 4 6 0 2 4 6
                       row 1   4 5 6 7 4 5 6 7                     row 1   1 3 5 7 1 3 5 7

Each sweep is a loop along the row, after which the team reduces its members' totals.
"""

from collections.abc import Mapping
from math import isqrt, prod
from typing import Any

from portanet.dtypes import bool_
from portanet.engines.codegen.gpu.target import ITEMS_PER_MULTIPROCESSOR, Draft, Target, Team
from portanet.engines.codegen.loops import unravel
from portanet.engines.codegen.rows import Pass, Rows, Sweep
from portanet.engines.codegen.writer import Point
from portanet.engines.scalar import Operand

_SHORTEST_SHARED_ROW = 32
_MOST_PRELOADED = 48  # registers
# A step is one load by each member of a team.
_FEWEST_STEPS_IN_A_PART, _MOST_STEPS_IN_A_PART = 8, 1024
_STEPS_WORTH_A_PASS = 32  # fewer take less time than a second launch


def part_length(gpu: Target[Any], rows: Rows) -> int:
    team = _team(gpu, rows)
    if rows.length <= team.step * _STEPS_WORTH_A_PASS:
        return rows.length
    parts_to_fill_device = gpu.multiprocessors * ITEMS_PER_MULTIPROCESSOR // (rows.count * team.size)
    parts = parts_to_fill_device if parts_to_fill_device > 2 else 1  # unrolling does as well as two parts
    steps = -(-rows.length // (team.step * parts))
    steps = min(max(steps, _FEWEST_STEPS_IN_A_PART), _MOST_STEPS_IN_A_PART)
    return team.step * max(steps, isqrt(rows.length) // team.step)  # or combining the parts would be the longer job


def _team(gpu: Target[Any], rows: Rows) -> Team:
    """There are only a few choices, since each is another kernel to compile."""
    if rows.length < _SHORTEST_SHARED_ROW:
        return Team(1)
    if not rows.terms_adjoin:  # a larger team reads shorter runs of memory, but makes more groups
        is_short = rows.spec.sizes_vary or rows.length <= 32 * _STEPS_WORTH_A_PASS
        has_few_rows = rows.count < 32 * gpu.multiprocessors and is_short
        size = min(32 if has_few_rows or rows.count < 16 else 8, gpu.group_size)
        return Team(size, gpu.group_size // size)
    # Rows at odd addresses are better read singly: the loads coalesce, and unrolling keeps as many in flight.
    along = [each.strides for each in rows.operands if each.strides[-1] == 1]
    is_aligned = not any(step % gpu.vector_lanes for strides in along for step in (*strides[:-1], rows.reduced[-1]))
    lanes = gpu.vector_lanes if along and is_aligned else 1
    steps = rows.length // lanes
    wanted = 8 if steps < 32 else 32 if steps <= 256 else 128 if steps <= 1024 else 256
    return Team(min(wanted, gpu.group_size), lanes=lanes)


class RowPass:
    """Writes one launch over rows, in parts of `span` terms."""

    def __init__(self, gpu: Target[Any], rows: Rows, work: Pass, span: int) -> None:
        self._gpu, self._rows, self._work, self._span = gpu, rows, work, min(span, rows.length)
        self._writer, self._team = gpu.writer(rows.spec), _team(gpu, rows)
        self._locate_row, self._row = unravel(self._writer, "row", rows.kept, "i")
        self._totals = {total.number: total.name for total in work.totals}

    def draft(self) -> Draft:
        rows, work, writer, team = self._rows, self._work, self._writer, self._team
        dialect, teams = writer.dialect(), self._gpu.group_size // team.size
        member, which = f"local_id % {team.size}", f"local_id / {team.size}"
        if not rows.terms_adjoin:
            member, which = f"local_id / {teams}", f"local_id % {teams}"
        span = writer.size("span", self._span)
        lines = [
            dialect.declare_index("member", member),
            dialect.declare_index("row", f"group * {teams} + {which}"),
            dialect.declare("has_row", bool_, f"row < {writer.size('row_count', rows.count)}"),
            *self._locate_row,
            dialect.declare_index("part", "group_y" if work.parts > 1 or not writer.specialize else "0"),
            dialect.declare_index("first_term", f"part * {span}"),
            dialect.declare_index(
                "last_term", dialect.least(f"first_term + {span}", writer.size("terms", rows.length))
            ),
        ]
        for sweep in work.sweeps:
            lines += self._sweep(sweep)
            for each in sweep.totals if team.size > 1 else ():
                lines += self._gpu.team_reduction(writer, team, each.reduction, rows.dtype, each.name)
        finish = work.finish(writer, Point(self._row), self._totals)
        lines += dialect.branch(dialect.both("has_row", "member == 0"), finish)
        return Draft(
            rows.spec, writer, lines, (-(-rows.count // teams), work.parts), rows.dtype if team.size > 1 else None
        )

    def _sweep(self, sweep: Sweep) -> list[str]:
        """Leaves each member's share of each total in a variable of the total's name."""
        writer, dtype = self._writer, self._rows.dtype
        lanes = self._team.lanes if sweep.can_vectorize and not sweep.combines_parts else 1
        vectors, scalars = writer.dialect(lanes), writer.dialect()
        starts, endings = [], []
        for total in sweep.totals:
            running = f"running_{total.name}"
            starts.append(vectors.declare(running, dtype, vectors.literal(total.identity, dtype), varies=True))
            first, *others = [vectors.lane(running, at, dtype) for at in range(lanes)] if lanes > 1 else [running]
            endings.append(scalars.declare(total.name, dtype, first, varies=True))
            endings += [scalars.assign(total.name, writer.apply(total.reduction, dtype, total.name, x)) for x in others]
        before, values = sweep.before.run(writer, Point(self._row), self._totals)
        return [*starts, *scalars.branch("has_row", before + self._along_the_row(sweep, lanes, values)), *endings]

    def _along_the_row(self, sweep: Sweep, lanes: int, values: Mapping[int, str]) -> list[str]:
        """A member loads several vectors before it uses any, so that they are in flight together.

        A load past the end reads the first again, since a branch would keep the loads apart.
        """
        writer, rows = self._writer, self._rows
        dialect, step, unroll = writer.dialect(), self._team.size * lanes, self._unrolling(sweep, lanes)
        first, last = (
            ("0", writer.size("parts", sweep.shape[0])) if sweep.combines_parts else ("first_term", "last_term")
        )
        locate, term = unravel(writer, "term", sweep.shape, "p" if sweep.combines_parts else "r")
        point = Point(self._row + term, lanes, -1 if rows.terms_adjoin else len(self._row) - 1)
        names = {each: f"loaded{number}" for number, each in enumerate(dict.fromkeys(sweep.reads))}

        def at_each_term(statements: list[str]) -> list[str]:
            is_inside = dialect.declare("is_inside", bool_, f"term0 + u * {step} < {last}")
            place = dialect.declare_index("term", dialect.choose("is_inside", f"term0 + u * {step}", "term0"))
            return dialect.unrolled("u", unroll, [is_inside, place, *locate, *statements])

        def loading(faster: Mapping[Operand, str]) -> list[str]:
            loads = {name: faster.get(each) or writer.load(each, point) for each, name in names.items()}
            return at_each_term([dialect.assign(dialect.element(name, "u"), load) for name, load in loads.items()])

        load = loading({})
        # `_team` has seen to it that an operand's vectors are all aligned if its first is. There is one test for
        # them all, since NVIDIA's compiler waits for each load that has its own.
        vectors = [each for each in names if lanes > 1 and each.strides[-1] == 1]
        if vectors and (aligned := self._gpu.aligned_loads(writer, vectors, point)):
            load = dialect.branch(aligned[0], loading(aligned[1]), load)

        writer.preloaded = {each: dialect.element(name, "u") for each, name in names.items()}
        visit, terms = sweep.visit(writer, point, values)
        writer.preloaded = {}
        for total, each in zip(sweep.totals, terms, strict=True):
            running = f"running_{total.name}"
            combined = writer.apply(total.reduction, rows.dtype, running, each, lanes=lanes)
            visit += dialect.branch("is_inside", [dialect.assign(running, combined)])
        arrays = [
            writer.dialect(lanes).declare_array(name, each.dtype.arithmetic, unroll) for each, name in names.items()
        ]
        body = arrays + load + at_each_term(dialect.branch("is_inside", visit) if sweep.has_effects else visit)
        return dialect.loop("term0", f"{first} + member * {lanes}", f"term0 < {last}", str(unroll * step), body)

    def _unrolling(self, sweep: Sweep, lanes: int) -> int:
        registers = lanes * sum(-(-each.dtype.itemsize // 4) for each in set(sweep.reads))
        unroll = min(max(_MOST_PRELOADED // max(registers, 1), 1), self._gpu.most_unrolled)
        if not self._writer.specialize:
            return unroll
        steps = -(-(prod(sweep.shape) if sweep.combines_parts else self._span) // (self._team.size * lanes))
        return -(-steps // -(-steps // unroll))  # the least that needs no more iterations
