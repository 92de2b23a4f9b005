"""Cuts a reduction or a `RowSpec` into *sweeps*, loops along a row, for a schedule to write.

A softmax has three: its maximum, its sum, and its stores. A sweep takes the *totals* (reduced values) of earlier ones,
and recomputes from memory whatever else it needs. Loop-invariant values are hoisted. If rows are too few to fill a
device, each is split into *parts* and each sweep becomes a *pass*, a launch of its own: it writes partial totals to the
workspace, and later passes begin by combining those.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import prod
from typing import NamedTuple, TypeAlias

from portanet.dtypes import DType
from portanet.engines.codegen.writer import WORKSPACE, KernelWriter, Point
from portanet.engines.optional_specs import RowSpec
from portanet.engines.scalar import (
    Accumulator,
    Check,
    Combine,
    Constant,
    Index,
    Instruction,
    Load,
    Operand,
    Reduction,
    ScalarProgram,
    Store,
    renumbered,
    sources,
)
from portanet.engines.specs import ReduceSpec, identity
from portanet.layout import Shape, contiguous

Values: TypeAlias = Mapping[int, str]  # source text for registers, by their numbers in the whole program

COSTLY = frozenset({"exp", "expm1", "log", "log1p", "pow", "erf", "tanh", "sin", "cos"})


class Total(NamedTuple):
    """A `Combine`, with its register's number."""

    number: int
    reduction: Reduction
    identity: float

    @property
    def name(self) -> str:
        return f"total_{self.number}"


@dataclass(frozen=True)
class Subprogram:
    """Some of a program's instructions. Its inputs are the registers `needs`, and its outputs those in `gives`."""

    program: ScalarProgram
    needs: Sequence[int]
    gives: Mapping[int, int]
    prefix: str

    def run(self, writer: KernelWriter, point: Point, values: Values) -> tuple[list[str], Values]:
        lines, registers = writer.statements(self.program, point, [values[each] for each in self.needs], self.prefix)
        return lines, {number: registers[at] for number, at in self.gives.items()}


@dataclass(frozen=True)
class Sweep:
    """A loop over `shape` for each row: over the pass's own part of it, unless it `combines_parts`."""

    shape: Shape
    totals: Sequence[Total]
    before: Subprogram
    """Runs once for a row, on the earlier totals."""
    visit: Callable[[KernelWriter, Point, Values], tuple[list[str], list[str]]]
    """Takes the outputs of `before`. Returns the statements for one point, and that point's term for each total."""
    can_vectorize: bool
    combines_parts: bool = False
    reads: Sequence[Operand] = ()
    recalls: Sequence[int] = ()
    """Registers that an earlier sweep kept for each point, which `visit` must be given too."""
    keeps: Sequence[int] = ()
    """Registers to keep for a later sweep, which `visit` gives after the terms."""
    has_effects: bool = False
    """Whether `visit` stores or checks, and so must run just once at each point."""


@dataclass(frozen=True)
class Pass:
    """One launch, over `parts` parts of every row."""

    parts: int
    sweeps: Sequence[Sweep]
    finish: Callable[[KernelWriter, Point, Values], list[str]]
    """From the totals, the statements that end a row. They may use the variable `part`."""
    can_vectorize: bool

    @property
    def totals(self) -> list[Total]:
        return [total for sweep in self.sweeps for total in sweep.totals]


class Rows:
    """There are `kept` rows, each of the shape `reduced`, and their totals are of `dtype`."""

    def __init__(self, spec: RowSpec | ReduceSpec) -> None:
        self.spec = spec
        as_rows = spec if isinstance(spec, RowSpec) else _as_rows(spec)
        self._program, self._steps = as_rows.program, as_rows.program.instructions
        self.kept, self.reduced = self._program.shape[: as_rows.row_axes], self._program.shape[as_rows.row_axes :]
        self.dtype = next(step.dtype for step in self._steps if isinstance(step, Combine))
        self._varies: list[bool] = []
        self._depths: list[int] = []  # how many sweeps must come before each register
        for step in self._steps:
            strides = step.strides if isinstance(step, Index) else _strides(step)
            is_from_terms = not isinstance(step, Combine) and any(self._varies[each] for each in sources(step))
            self._varies.append(any(strides[len(self.kept) :]) or is_from_terms)
            self._depths.append(
                max([self._depths[each] for each in sources(step)], default=0) + isinstance(step, Combine)
            )
        read = {each for step in self._steps for each in sources(step)}
        effects = [at for at, step in enumerate(self._steps) if isinstance(step, Store | Check) and at not in read]
        self._row_effects = [at for at in effects if not self._varies[at]]
        self._point_effects = [at for at in effects if self._varies[at]]
        self._sweeps = self._cut()

    @property
    def count(self) -> int:
        return prod(self.kept)

    @property
    def length(self) -> int:
        return prod(self.reduced)

    @property
    def sweep_count(self) -> int:
        return len(self._sweeps)

    @property
    def terms_adjoin(self) -> bool:
        """Whether most operands are contiguous along a row, as opposed to across neighbouring rows."""
        last_kept, votes = len(self.kept) - 1, 0
        for strides in filter(None, map(_strides, self._steps)):
            elements = prod(compress(self._program.shape, strides))
            votes += elements * ((abs(strides[-1]) == 1) - (abs(strides[last_kept]) == 1))
        return votes >= 0

    @property
    def operands(self) -> list[Operand]:
        return [step.operand for step in self._steps if isinstance(step, Load | Store)]

    def dtype_of(self, register: int) -> DType:
        return self._steps[register].dtype.arithmetic

    def passes(self, parts: int) -> tuple[list[Pass], int]:
        """The launches for rows that are cut into so many parts, and the bytes of workspace that they share."""
        ending = self._for_each_row(self._row_effects, "row_")

        def end_row(writer: KernelWriter, row: Point, totals: Values) -> list[str]:
            return ending.run(writer, row, totals)[0]

        if parts == 1:
            return [Pass(1, self._sweeps, end_row, can_vectorize(ending.program))], 0
        places = {total.number: str(at) for at, total in enumerate(t for sweep in self._sweeps for t in sweep.totals)}
        layout = contiguous((len(places), parts, *self.kept))
        partials = Operand(WORKSPACE, self.dtype, layout.strides)

        def place(total: Total, row: Sequence[str], part: str, lanes: int) -> Point:
            return Point([places[total.number], part, *row], lanes)

        def combining(sweeps: Sequence[Sweep]) -> list[Sweep]:
            totals = [total for sweep in sweeps for total in sweep.totals]

            def visit(writer: KernelWriter, at: Point, values: Values) -> tuple[list[str], list[str]]:
                *row, part = at.coordinates
                declare = writer.dialect(at.lanes).declare
                names = [f"part_of_{total.name}" for total in totals]
                loads = [writer.load(partials, place(total, row, part, at.lanes)) for total in totals]
                return [declare(name, self.dtype, load) for name, load in zip(names, loads, strict=True)], names

            return [Sweep((parts,), totals, self._for_each_row([], ""), visit, True, True)] if totals else []

        def storing_partials(totals: Sequence[Total]) -> Callable[[KernelWriter, Point, Values], list[str]]:
            return lambda writer, row, values: [
                line
                for total in totals
                for line in writer.store(
                    partials, place(total, row.coordinates, "part", row.lanes), values[total.number]
                )
            ]

        def end_row_once(writer: KernelWriter, row: Point, totals: Values) -> list[str]:
            return writer.dialect().branch("part == 0", end_row(writer, row, totals))

        passes = [
            Pass(parts, [*combining(self._sweeps[:at]), sweep], storing_partials(sweep.totals), True)
            for at, sweep in enumerate(self._sweeps)
        ]
        if not self._sweeps[-1].totals:
            passes[-1] = replace(passes[-1], finish=end_row_once, can_vectorize=can_vectorize(ending.program))
        elif self._row_effects:
            passes.append(Pass(1, combining(self._sweeps), end_row, can_vectorize(ending.program)))
        return passes, layout.size * self.dtype.itemsize

    def remembering(self, room: int) -> Pass:
        """The single pass over whole rows. It caches costly values, such as `exp`, between sweeps if `room` allows."""
        (whole,), sweeps = self.passes(1)[0], self._cut(COSTLY)
        return replace(whole, sweeps=sweeps) if sum(len(sweep.keeps) for sweep in sweeps) <= room else whole

    def _cut(self, worth_keeping: Collection[str] = ()) -> list[Sweep]:
        """Every store along the rows is in the last sweep, so that it may overwrite what the others read."""
        combines = {at: step for at, step in enumerate(self._steps) if isinstance(step, Combine)}
        count = max([self._depths[at] for at in combines] + [self._depths[at] + 1 for at in self._point_effects])
        jobs = [{at: step for at, step in combines.items() if self._depths[at] == depth + 1} for depth in range(count)]
        wanted = [[step.source for step in job.values()] for job in jobs]
        wanted[-1] += self._point_effects
        first_use: dict[int, int] = {}
        recalled = []
        for depth, each in enumerate(wanted):
            used = self._used(each, lambda at: at in first_use or not self._varies[at])
            recalled.append([at for at in used if at in first_use])
            for at in used:
                if self._varies[at] and getattr(self._steps[at], "primitive", None) in worth_keeping:
                    first_use.setdefault(at, depth)
        kept = sorted({at for each in recalled for at in each})
        return [
            self._sweep(
                depth, jobs[depth], wanted[depth], recalled[depth], [at for at in kept if first_use[at] == depth]
            )
            for depth in range(count)
        ]

    def _sweep(
        self, depth: int, combines: Mapping[int, Combine], wanted: list[int], recalls: list[int], keeps: list[int]
    ) -> Sweep:
        def is_given(at: int) -> bool:
            return at in recalls or not (self._varies[at] or isinstance(self._steps[at], Constant))

        along = self._subprogram([*wanted, *keeps], is_given, f"sweep{depth}_")
        of_row = [at for at in along.needs if at not in recalls]
        before = self._for_each_row(of_row, f"sweep{depth}_row_")

        def visit(writer: KernelWriter, at: Point, values: Values) -> tuple[list[str], list[str]]:
            if at.axis == -1:  # the lanes share a row
                splat = writer.dialect(at.lanes).splat
                values = {**values, **{each: splat(values[each], self.dtype_of(each)) for each in of_row}}
            lines, registers = along.run(writer, at, values)
            return lines, [registers[each] for each in (*[step.source for step in combines.values()], *keeps)]

        totals = [Total(at, step.reduction, identity(step.reduction, self.dtype)) for at, step in combines.items()]
        reads = [step.operand for step in along.program.instructions if isinstance(step, Load)]
        has_no_check = can_vectorize(along.program) and can_vectorize(before.program)
        sweep = Sweep(self.reduced, totals, before, visit, has_no_check, reads=reads, recalls=recalls, keeps=keeps)
        return replace(sweep, has_effects=any(isinstance(step, Store | Check) for step in along.program.instructions))

    def _for_each_row(self, wanted: Collection[int], prefix: str) -> Subprogram:
        """The subprogram that computes `wanted`, values that are constant along a row, from the row's totals."""
        subprogram = self._subprogram(wanted, lambda at: isinstance(self._steps[at], Combine), prefix)
        strides = [each[: len(self.kept)] for each in subprogram.program.strides()]
        return replace(subprogram, program=subprogram.program.over(self.kept, strides))

    def _subprogram(self, wanted: Collection[int], is_given: Callable[[int], bool], prefix: str) -> Subprogram:
        numbers = {at: new for new, at in enumerate(self._used(wanted, is_given))}
        steps = [
            Accumulator(self.dtype_of(at)) if is_given(at) else renumbered(self._steps[at], numbers) for at in numbers
        ]
        program = ScalarProgram(self._program.shape, tuple(steps))
        return Subprogram(program, list(filter(is_given, numbers)), {at: numbers[at] for at in wanted}, prefix)

    def _used(self, wanted: Collection[int], is_given: Callable[[int], bool]) -> list[int]:
        used = set(wanted)
        for at in reversed(range(len(self._steps))):
            if at in used and not is_given(at):
                used.update(sources(self._steps[at]))
        return sorted(used)


def can_vectorize(program: ScalarProgram) -> bool:
    return not any(isinstance(step, Check) for step in program.instructions)


def _strides(step: Instruction) -> tuple[int, ...]:
    return step.operand.strides if isinstance(step, Load | Store) else ()


def _as_rows(spec: ReduceSpec) -> RowSpec:
    terms, still = spec.terms.instructions, (0,) * len(spec.reduced_shape)
    epilogue = spec.epilogue.over(spec.terms.shape, [strides + still for strides in spec.epilogue.strides()])
    numbers = range(len(terms), len(terms) + len(epilogue.instructions))
    total = Combine(spec.reduction, spec.dtype, len(terms) - 1)
    rest = [total if isinstance(step, Accumulator) else renumbered(step, numbers) for step in epilogue.instructions]
    return RowSpec(ScalarProgram(spec.terms.shape, (*terms, *rest)), len(spec.epilogue.shape))
