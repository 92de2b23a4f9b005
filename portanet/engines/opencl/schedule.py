"""How work is spread over a device. This is what the CPU and the GPU schedule share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import TypeAlias

from portanet.dtypes import DType
from portanet.engines.codegen import KernelWriter, Point, block
from portanet.engines.codegen.writer import WORKSPACE
from portanet.engines.opencl import attention
from portanet.engines.opencl.source import KernelSource
from portanet.engines.opencl.triangular import cholesky, substitute
from portanet.engines.optional_specs import (
    AttentionGradientSpec,
    AttentionSpec,
    CholeskySpec,
    ContractionSpec,
    TriangularSolveSpec,
)
from portanet.engines.scalar import Accumulator, Check, Load, Operand, ScalarProgram, Store
from portanet.engines.specs import GatherSpec, KernelSpec, MapSpec, MatmulSpec, ReduceSpec, ScatterSpec
from portanet.errors import EngineError
from portanet.layout import Shape, contiguous

Body: TypeAlias = Callable[[KernelWriter, Point], list[str]]


@dataclass(frozen=True)
class Schedule(ABC):
    """Writes the kernels for a spec, within a device's limits."""

    compute_units: int
    vector_bytes: int
    local_memory: int
    max_group_size: int

    def kernels(self, spec: KernelSpec) -> tuple[list[KernelSource], int]:
        """The kernels to launch in turn, and the bytes of workspace that they share."""
        match spec:
            case MapSpec(program):
                return [self._map(spec, program)], 0
            case ReduceSpec():
                return self._reduce_in_passes(spec)
            case MatmulSpec() | ContractionSpec():
                return [self.matmul(spec, self.writer(spec))], 0
            case GatherSpec():
                return [self._gather(spec)], 0
            case ScatterSpec():
                return [self._scatter(spec)], 0
            case AttentionSpec(attention=given):
                return [self._attention(spec, attention.forward, given.queries)], 0
            case AttentionGradientSpec(attention=given):
                sides = (attention.query_gradient, given.queries), (attention.key_gradients, given.keys)
                return [self._attention(spec, *side) for side in sides], 0
            case CholeskySpec():
                return [
                    self.for_each(spec, spec.shape[:1], cholesky(spec), vectorize=False, cost=prod(spec.shape[1:]) * 4)
                ], 0
            case TriangularSolveSpec(shape=(batch, size, columns)):
                return [
                    self.for_each(spec, (batch, columns), substitute(spec), vectorize=True, cost=size * size // 8 + 1)
                ], 0
        raise EngineError(f"the opencl engine has no kernel for {type(spec).__name__}")

    @abstractmethod
    def writer(self, spec: KernelSpec) -> KernelWriter: ...

    @abstractmethod
    def for_each(self, spec: KernelSpec, shape: Shape, body: Body, *, vectorize: bool, cost: int = 1) -> KernelSource:
        """Run `body`, which touches about `cost` elements, at every point of `shape`."""

    @abstractmethod
    def reduction_span(self, spec: ReduceSpec) -> int:
        """How many of one result's terms to combine in a first pass."""

    @abstractmethod
    def reduce(self, spec: ReduceSpec, writer: KernelWriter, span: int) -> KernelSource:
        """Combine each `span` terms, and run the epilogue with `part` telling which they were."""

    @abstractmethod
    def matmul(self, spec: MatmulSpec | ContractionSpec, writer: KernelWriter) -> KernelSource: ...

    @abstractmethod
    def attention_crew(self, dtype: DType, rows: int) -> attention.Crew:
        """Who works on a head's `rows` queries, or keys, in the arithmetic of `dtype`."""

    @abstractmethod
    def finish(
        self, spec: KernelSpec, writer: KernelWriter, body: list[str], groups: tuple[int, int], size: int = 1
    ) -> KernelSource:
        """`body` as a kernel that runs in `groups` of `size` work-items."""

    def _attention(
        self, spec: AttentionSpec | AttentionGradientSpec, write: Callable[..., list[str]], rows: int
    ) -> KernelSource:
        writer, crew = self.writer(spec), self.attention_crew(spec.attention.query.dtype.arithmetic, rows)
        groups = prod(spec.attention.batch) * -(-rows // (crew.members * crew.lanes))
        return self.finish(spec, writer, write(spec, writer, crew), (groups, 1), crew.members)

    def _map(self, spec: MapSpec, program: ScalarProgram) -> KernelSource:
        def body(writer: KernelWriter, point: Point) -> list[str]:
            return writer.run(program, point)[0]

        return self.for_each(spec, program.shape, body, vectorize=can_vectorize(program))

    def _reduce_in_passes(self, spec: ReduceSpec) -> tuple[list[KernelSource], int]:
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

    def _gather(self, spec: GatherSpec) -> KernelSource:
        source, out = spec.source.as_bits(), spec.out.as_bits()

        def body(writer: KernelWriter, point: Point) -> list[str]:
            look_up, picked = _look_up(spec, writer, point)
            element = f"const {writer.dialect(point.lanes).type(out.dtype)} element = {writer.load(source, picked)};"
            return [look_up, element, *writer.store(out, point, "element")]

        return self.for_each(spec, spec.shape, body, vectorize=_moves_whole_rows(spec))

    def _scatter(self, spec: ScatterSpec) -> KernelSource:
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
