"""The required families, in terms of the few loops that differ from device to device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeAlias, TypeVar

from portanet.engines.codegen.rows import Pass, Rows, can_vectorize
from portanet.engines.codegen.writer import KernelWriter, Point
from portanet.engines.optional_specs import RowSpec
from portanet.engines.scalar import Apply, Load, ScalarProgram
from portanet.engines.specs import GatherSpec, KernelSpec, MapSpec, MatmulSpec, ReduceSpec, ScatterSpec
from portanet.errors import EngineError
from portanet.layout import Shape, coalesce, with_length

Body: TypeAlias = Callable[[KernelWriter, Point], list[str]]
Source = TypeVar("Source")


class Schedule(ABC, Generic[Source]):
    """Writes the kernels for a spec. A `Source` is the engine's own record of one kernel and how to launch it."""

    def kernels(self, spec: KernelSpec) -> tuple[list[Source], int]:
        """The kernels to launch in turn, and the bytes of workspace that they share."""
        match spec:
            case MapSpec(program):
                return [self._map(spec, program, vectorize=can_vectorize(program))], 0
            case ReduceSpec() | RowSpec():
                rows = Rows(spec)
                return self._row_passes(rows, self.part_length(rows))
            case MatmulSpec() if 1 in spec.epilogue.shape[-2:]:  # each number is used once, so tiles would be a waste
                return self.kernels(as_reduction(spec))
            case MatmulSpec():
                return self.product(spec)
            case GatherSpec():
                return [self._gather(spec)], 0
            case ScatterSpec():
                return [self._scatter(spec)], 0
        raise EngineError(f"{type(self).__name__} has no kernel for {type(spec).__name__}")

    @abstractmethod
    def writer(self, spec: KernelSpec) -> KernelWriter:
        """A new writer, in the engine's dialect."""

    @abstractmethod
    def for_each(self, spec: KernelSpec, shape: Shape, body: Body, *, vectorize: bool, cost: int = 1) -> Source:
        """Run `body`, which touches about `cost` elements, at every point of `shape`."""

    @abstractmethod
    def part_length(self, rows: Rows) -> int:
        """How many elements each part of a row has. Less than `rows.length` splits the reduction across passes."""

    @abstractmethod
    def row_pass(self, rows: Rows, work: Pass, span: int) -> Source:
        """The loops of one pass over rows, in parts of `span` terms. The variable `part` tells which."""

    @abstractmethod
    def product(self, spec: MatmulSpec) -> tuple[list[Source], int]:
        """The kernels of a matrix product, and the bytes of their workspace."""

    def _row_passes(self, rows: Rows, span: int) -> tuple[list[Source], int]:
        passes, workspace = rows.passes(-(-rows.length // span))
        return [self.row_pass(rows, each, span) for each in passes], workspace

    def _map(self, spec: MapSpec, program: ScalarProgram, *, vectorize: bool) -> Source:
        def body(writer: KernelWriter, point: Point) -> list[str]:
            return writer.run(program, point)[0]

        return self.for_each(spec, program.shape, body, vectorize=vectorize)

    def _gather(self, spec: GatherSpec) -> Source:
        source, out = spec.source.as_bits(), spec.out.as_bits()

        def body(writer: KernelWriter, point: Point) -> list[str]:
            look_up, picked = _look_up(spec, writer, point)
            element = writer.dialect(point.lanes).declare("element", out.dtype, writer.load(source, picked))
            return [*self._look_ahead(spec, writer, point), look_up, element, *writer.store(out, point, "element")]

        return self.for_each(spec, spec.shape, body, vectorize=_moves_whole_rows(spec))

    def _scatter(self, spec: ScatterSpec) -> Source:
        """One work-item makes all the updates that could collide, in order, so duplicates need no atomics."""
        target, updates = (each if spec.accumulate else each.as_bits() for each in (spec.target, spec.updates))

        def body(writer: KernelWriter, point: Point) -> list[str]:
            point = point.moved(spec.axis, "turn")
            look_up, picked = _look_up(spec, writer, point)
            dialect, dtype = writer.dialect(point.lanes), target.dtype
            lines = [*self._look_ahead(spec, writer, point), look_up]
            lines.append(dialect.declare("element", dtype, writer.load(updates, point), varies=True))
            if spec.accumulate:
                lines.append(dialect.declare("before", dtype, writer.load(target, picked)))
                lines.append(
                    dialect.assign("element", writer.apply("add", dtype, "before", "element", lanes=point.lanes))
                )
            lines += writer.store(target, picked, "element")
            return dialect.loop("turn", "0", f"turn < {writer.size('turns', spec.shape[spec.axis])}", "1", lines)

        others = with_length(spec.shape, spec.axis, 1)
        return self.for_each(spec, others, body, vectorize=_moves_whole_rows(spec), cost=spec.shape[spec.axis])

    def _look_ahead(self, spec: GatherSpec | ScatterSpec, writer: KernelWriter, point: Point) -> list[str]:
        """Statements that prefetch what a later index picks, for a device that needs them."""
        return []


def as_reduction(spec: MatmulSpec) -> ReduceSpec:
    """The same results, each as the sum of its products."""
    (*a_batch, a_row, a_deep), (*b_batch, b_deep, b_column) = spec.a.strides, spec.b.strides
    outer = (*a_batch, a_row, 0), (*b_batch, 0, b_column)
    kept, (a_kept, b_kept, *others) = coalesce(spec.epilogue.shape, [*outer, *spec.epilogue.strides()])
    a, b = replace(spec.a, strides=(*a_kept, a_deep)), replace(spec.b, strides=(*b_kept, b_deep))
    terms = ScalarProgram((*kept, spec.depth), (Load(a), Load(b), Apply("multiply", spec.dtype, (0, 1))))
    epilogue = spec.epilogue.over(kept, others)
    return ReduceSpec("add", terms, epilogue, specialize=spec.specialize, sizes_vary=spec.sizes_vary)


def _moves_whole_rows(spec: GatherSpec | ScatterSpec) -> bool:
    return spec.axis != len(spec.shape) - 1 and spec.indices.strides[-1] == 0


def _look_up(spec: GatherSpec | ScatterSpec, writer: KernelWriter, point: Point) -> tuple[str, Point]:
    """The statement that reads this point's index, and the point that the index picks."""
    dialect, index = writer.dialect(), writer.load(spec.indices, replace(point, lanes=1))
    return dialect.declare_index("picked", dialect.to_index(index)), point.moved(spec.axis, "picked")
