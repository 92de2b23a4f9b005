"""The required families, in terms of the few loops that differ from device to device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Generic, TypeAlias, TypeVar

from portanet.engines.codegen.text import block
from portanet.engines.codegen.writer import WORKSPACE, KernelWriter, Point
from portanet.engines.scalar import Accumulator, Check, Load, Operand, ScalarProgram, Store
from portanet.engines.specs import GatherSpec, KernelSpec, MapSpec, MatmulSpec, ReduceSpec, ScatterSpec
from portanet.errors import EngineError
from portanet.layout import Shape, contiguous

Body: TypeAlias = Callable[[KernelWriter, Point], list[str]]
Source = TypeVar("Source")


class Schedule(ABC, Generic[Source]):
    """Writes the kernels for a spec. A `Source` is the engine's own record of one kernel and how to launch it."""

    def kernels(self, spec: KernelSpec) -> tuple[list[Source], int]:
        """The kernels to launch in turn, and the bytes of workspace that they share."""
        match spec:
            case MapSpec(program):
                return [self._map(spec, program)], 0
            case ReduceSpec():
                return self._reduce_in_passes(spec)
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
    def reduction_span(self, spec: ReduceSpec) -> int:
        """How many of one result's terms to combine in a first pass."""

    @abstractmethod
    def reduce(self, spec: ReduceSpec, writer: KernelWriter, span: int) -> Source:
        """Combine each `span` terms, and run the epilogue with `part` telling which they were."""

    @abstractmethod
    def product(self, spec: MatmulSpec) -> tuple[list[Source], int]:
        """The kernels of a matrix product, and the bytes of their workspace."""

    def _map(self, spec: MapSpec, program: ScalarProgram) -> Source:
        def body(writer: KernelWriter, point: Point) -> list[str]:
            return writer.run(program, point)[0]

        return self.for_each(spec, program.shape, body, vectorize=can_vectorize(program))

    def _reduce_in_passes(self, spec: ReduceSpec) -> tuple[list[Source], int]:
        """A long reduction takes two passes. That spreads it over the device, limits rounding, and needs no atomics."""
        kept, terms = spec.epilogue.shape, prod(spec.reduced_shape)
        span = self.reduction_span(spec)
        parts = -(-terms // span)
        if parts == 1:
            return [self.reduce(spec, self.writer(spec), terms)], 0
        partials = Operand(WORKSPACE, spec.dtype, contiguous((*kept, parts)).strides)
        first = replace(spec, epilogue=ScalarProgram(kept, (Accumulator(spec.dtype), Store(partials, 0))))
        second = replace(spec, terms=ScalarProgram((*kept, parts), (Load(partials),)))
        passes = [(first, span), (second, parts)]
        kernels = [self.reduce(each, self.writer(spec), length) for each, length in passes]
        return kernels, prod(kept) * parts * spec.dtype.itemsize

    def _gather(self, spec: GatherSpec) -> Source:
        source, out = spec.source.as_bits(), spec.out.as_bits()

        def body(writer: KernelWriter, point: Point) -> list[str]:
            look_up, picked = _look_up(spec, writer, point)
            element = f"const {writer.dialect(point.lanes).type(out.dtype)} element = {writer.load(source, picked)};"
            return [look_up, element, *writer.store(out, point, "element")]

        return self.for_each(spec, spec.shape, body, vectorize=_moves_whole_rows(spec))

    def _scatter(self, spec: ScatterSpec) -> Source:
        """One work-item makes all the updates that could meet, in order, so duplicates need no atomics."""
        target, updates = (each if spec.accumulate else each.as_bits() for each in (spec.target, spec.updates))

        def body(writer: KernelWriter, point: Point) -> list[str]:
            point = _moved(point, spec.axis, "turn")
            look_up, picked = _look_up(spec, writer, point)
            register = writer.dialect(point.lanes).type(target.dtype)
            lines = [look_up, f"{register} element = {writer.load(updates, point)};"]
            if spec.accumulate:
                lines.append(f"const {register} before = {writer.load(target, picked)};")
                lines.append(f"element = {writer.apply('add', target.dtype, 'before', 'element', lanes=point.lanes)};")
            turns = writer.size("turns", spec.shape[spec.axis])
            return block(
                f"for (index_t turn = 0; turn < {turns}; turn++)", lines + writer.store(target, picked, "element")
            )

        others = (*spec.shape[: spec.axis], 1, *spec.shape[spec.axis + 1 :])
        return self.for_each(spec, others, body, vectorize=_moves_whole_rows(spec), cost=spec.shape[spec.axis])


def can_vectorize(program: ScalarProgram) -> bool:
    return not any(isinstance(step, Check) for step in program.instructions)


def terms_adjoin(spec: ReduceSpec) -> bool:
    """Whether it is the terms of one result that lie side by side in memory, rather than neighbouring results."""
    loads = [step.operand.strides for step in spec.terms.instructions if isinstance(step, Load)]
    last_kept = len(spec.epilogue.shape) - 1
    return sum((abs(strides[-1]) == 1) - (abs(strides[last_kept]) == 1) for strides in loads) >= 0


def run_reduce_epilogue(spec: ReduceSpec, writer: KernelWriter, point: Point, total: str) -> list[str]:
    """The epilogue of a first pass has one more axis than the results: the part."""
    if len(next(spec.epilogue.strides())) > len(point.coordinates):
        point = Point([*point.coordinates, "part"], point.lanes, len(point.coordinates) - 1)
    return writer.run(spec.epilogue, point, accumulator=total)[0]


def _moves_whole_rows(spec: GatherSpec | ScatterSpec) -> bool:
    return spec.axis != len(spec.shape) - 1 and spec.indices.strides[-1] == 0


def _look_up(spec: GatherSpec | ScatterSpec, writer: KernelWriter, point: Point) -> tuple[str, Point]:
    """The statement that reads this point's index, and the point that the index picks."""
    statement = f"const index_t picked = {writer.load(spec.indices, replace(point, lanes=1))};"
    return statement, _moved(point, spec.axis, "picked")


def _moved(point: Point, axis: int, coordinate: str) -> Point:
    return replace(point, coordinates=[*point.coordinates[:axis], coordinate, *point.coordinates[axis + 1 :]])
