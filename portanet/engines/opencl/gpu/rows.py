"""Reductions and row programs: a team of work-items a row. See `kernels/rows.cl`."""

from math import isqrt, prod
from typing import NamedTuple

from portanet.dtypes import DType
from portanet.engines.codegen import KernelWriter, Pass, Point, Rows, Sweep, block, fill, unravel
from portanet.engines.opencl.common.dialect import OpenCLDialect
from portanet.engines.opencl.common.source import constants, template
from portanet.engines.opencl.gpu.drafts import Draft
from portanet.engines.opencl.gpu.maps import ITEMS_PER_MULTIPROCESSOR, LANES
from portanet.engines.opencl.gpu.target import GpuTarget
from portanet.engines.scalar import Reduction

_SHORTEST_SHARED_ROW = 32
_MOST_UNROLLED = 8
_MOST_PRELOADED = 48  # registers
# A step is one load by each member of a team.
_FEWEST_STEPS_IN_A_PART, _MOST_STEPS_IN_A_PART = 8, 1024
_STEPS_WORTH_A_PASS = 32  # fewer take less time than a second launch


class _Team(NamedTuple):
    """The work-items that share a row, and the terms that each takes at a time."""

    size: int
    lanes: int = 1

    @property
    def step(self) -> int:
        return self.size * self.lanes


def part_length(gpu: GpuTarget, rows: Rows) -> int:
    team = _team(gpu, rows)
    if rows.length <= team.step * _STEPS_WORTH_A_PASS:
        return rows.length
    parts_to_fill_device = gpu.multiprocessors * ITEMS_PER_MULTIPROCESSOR // (rows.count * team.size)
    parts = parts_to_fill_device if parts_to_fill_device > 2 else 1  # unrolling does as well as two parts
    steps = -(-rows.length // (team.step * parts))
    steps = min(max(steps, _FEWEST_STEPS_IN_A_PART), _MOST_STEPS_IN_A_PART)
    return team.step * max(steps, isqrt(rows.length) // team.step)  # or combining the parts would be the longer job


def draft(gpu: GpuTarget, rows: Rows, work: Pass, span: int) -> Draft:
    writer, team = gpu.writer(rows.spec), _team(gpu, rows)
    teams, number = gpu.group_size // team.size, writer.dialect().type(rows.dtype)
    locate_row, row = unravel(writer, "row", rows.kept, "i")
    totals = {total.number: total.name for total in work.totals}
    sweeps = []
    for sweep in work.sweeps:
        sweeps += _sweep(writer, rows, sweep, row, totals, team, span)
        for each in sweep.totals if team.size > 1 else ():
            sweeps += team_reduction(gpu, writer, each.reduction, rows.dtype, each.name)
    text = fill(
        template("gpu/rows"),
        number=number,
        constants=constants(TEAM=team.size, TEAMS=teams, TERMS_ADJOIN=rows.terms_adjoin),
        rows=writer.size("row_count", rows.count),
        terms=writer.size("terms", rows.length),
        span=writer.size("span", min(span, rows.length)),
        part="get_global_id(1)" if work.parts > 1 or not writer.specialize else "0",
        unravel_row=locate_row,
        sweeps=sweeps,
        finish=work.finish(writer, Point(row), totals),
    )
    shared = number if team.size > 1 else None
    return Draft(rows.spec, writer, text.splitlines(), (-(-rows.count // teams), work.parts), shared)


def _team(gpu: GpuTarget, rows: Rows) -> _Team:
    """There are only a few choices, since each is another kernel to compile."""
    if rows.length < _SHORTEST_SHARED_ROW:
        return _Team(1)
    if not rows.terms_adjoin:  # a larger team reads shorter runs of memory, but makes more groups
        is_short = rows.spec.sizes_vary or rows.length <= 32 * _STEPS_WORTH_A_PASS
        has_few_rows = rows.count < 32 * gpu.multiprocessors and is_short
        return _Team(min(32 if has_few_rows or rows.count < 16 else 8, gpu.group_size))
    # Rows at odd addresses are better read singly: the loads coalesce, and `_sweep` keeps as many in flight.
    along = [each.strides for each in rows.operands if each.strides[-1] == 1]
    is_aligned = not any(stride % LANES for strides in along for stride in (*strides[:-1], rows.reduced[-1]))
    lanes = LANES if along and is_aligned else 1
    steps = rows.length // lanes
    wanted = 8 if steps < 32 else 32 if steps <= 32 * _MOST_UNROLLED else 128 if steps <= 1024 else 256
    return _Team(min(wanted, gpu.group_size), lanes)


def _sweep(
    writer: KernelWriter, rows: Rows, sweep: Sweep, row: list[str], totals: dict[int, str], team: _Team, span: int
) -> list[str]:
    lanes = team.lanes if sweep.can_vectorize and not sweep.combines_parts else 1
    dialect, reads = writer.dialect(lanes), dict.fromkeys(sweep.reads)
    locate, term = unravel(writer, "term", sweep.shape, "p" if sweep.combines_parts else "r")
    point = Point(row + term, lanes, -1 if rows.terms_adjoin else len(row) - 1)

    registers = lanes * sum(-(-each.dtype.itemsize // 4) for each in reads)
    unroll = min(max(_MOST_PRELOADED // max(registers, 1), 1), _MOST_UNROLLED)
    if writer.specialize:  # the least unrolling that needs no more iterations
        steps = -(-(prod(sweep.shape) if sweep.combines_parts else min(span, rows.length)) // (team.size * lanes))
        unroll = -(-steps // -(-steps // unroll))

    before, values = sweep.before.run(writer, Point(row), totals)
    names = {each: f"loaded{number}" for number, each in enumerate(reads)}
    writer.preloaded = {each: f"{name}[u]" for each, name in names.items()}
    statements, terms = sweep.visit(writer, point, values)
    writer.preloaded = {}
    starts, endings = [], []
    for total, each in zip(sweep.totals, terms, strict=True):
        running, start = f"running_{total.name}", dialect.literal(total.identity, rows.dtype)
        starts.append(f"{dialect.type(rows.dtype)} {running} = {start};")
        combined = writer.apply(total.reduction, rows.dtype, running, each, lanes=lanes)
        statements.append(f"if (is_inside) {running} = {combined};")
        first, *others = [dialect.lane(running, at, rows.dtype) for at in range(lanes)] if lanes > 1 else [running]
        endings.append(f"number {total.name} = {first};")
        endings += [f"{total.name} = {writer.apply(total.reduction, rows.dtype, total.name, x)};" for x in others]
    # `_team` has seen to it that an operand's vectors are all aligned if its first is.
    vectors = [each for each in reads if lanes > 1 and each.strides[-1] == 1]
    origin, aligned = Point(["0"] * len(point.coordinates)), OpenCLDialect(lanes, tests_alignment=True, is_aligned=True)
    tests = [f"(size_t)({writer.address(each, origin)}) % {lanes * each.dtype.itemsize} == 0" for each in vectors]
    wide = {each: aligned.load(f"({writer.address(each, point)})", "0", "1", each.dtype) for each in vectors}
    text = fill(
        template("gpu/sweep"),
        constants=constants(LANES=lanes, UNROLL=unroll),
        before=before,
        first="0" if sweep.combines_parts else "first_term",
        last=writer.size("parts", sweep.shape[0]) if sweep.combines_parts else "last_term",
        declare=[f"{dialect.type(each.dtype.arithmetic)} {name}[UNROLL];" for each, name in names.items()],
        locate=locate,
        is_aligned=" && ".join(tests) or "true",
        load_aligned=[f"{name}[u] = {wide.get(each) or writer.load(each, point)};" for each, name in names.items()],
        load=[f"{name}[u] = {writer.load(each, point)};" for each, name in names.items() if tests],
        visit=block("if (is_inside)", statements) if sweep.has_effects else statements,
    )
    return [*starts, *text.splitlines(), *endings]


def team_reduction(gpu: GpuTarget, writer: KernelWriter, reduction: Reduction, dtype: DType, total: str) -> list[str]:
    """The statements that give every member of a team the reduction of their variables named `total`."""
    parts = {"total": total, "combine": writer.apply(reduction, dtype, "left", "right")}
    subgroups = gpu.capabilities.subgroups
    if subgroups is None or subgroups.size > gpu.group_size:
        return fill(template("gpu/reduce_local"), **parts).splitlines()
    shuffled = _shuffled(total, writer.dialect().type(dtype), dtype)
    return fill(template("gpu/reduce_subgroup"), **parts, subgroup=subgroups.size, shuffled=shuffled).splitlines()


def _shuffled(value: str, number: str, dtype: DType) -> str:
    """`shuffle_xor` moves 32 bits."""
    if dtype.itemsize == 8:
        halves = ", ".join(f"shuffle_xor(as_uint2({value}).{half}, mask)" for half in "xy")
        return f"as_{number}((uint2)({halves}))"
    if dtype.itemsize == 4:
        return f"as_{number}(shuffle_xor(as_uint({value}), mask))"
    return f"({number})shuffle_xor({value}, mask)"
