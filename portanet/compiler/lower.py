"""Turns a group into kernel specs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portanet.compiler.groups import Group, Stage
from portanet.compiler.nodes import FAULT_WORD, Kind, Node
from portanet.dtypes import DType, int64
from portanet.engines.scalar import (
    Accumulator,
    Apply,
    Check,
    Constant,
    Index,
    Instruction,
    Load,
    Operand,
    Scalar,
    ScalarProgram,
    Store,
)
from portanet.engines.specs import GatherSpec, KernelSpec, MapSpec, MatmulSpec, ReduceSpec, ScatterSpec
from portanet.layout import Layout, Shape, Strides, coalesce


@dataclass(frozen=True)
class HostCall:
    """Its task's regions are the arguments, then the result."""

    function: Callable[..., NDArray[Any]]
    arguments: tuple[tuple[DType, Shape], ...]


@dataclass
class Task:
    """One launch or host call, on buffers that are still named by the node that they hold."""

    action: KernelSpec | HostCall
    regions: list[tuple[Node, int]]
    scalars: list[Node | np.generic]
    writes: Sequence[Node]
    layer: str
    overwritable: Sequence[Node] = field(default_factory=list)
    """Buffers that it reads only at the point that it is writing."""
    is_copy: bool = False


def lower(group: Group, *, specialize: bool) -> list[Task]:
    anchor = group.anchor
    kernel = _Kernel(specialize, (anchor or next(group.nodes())).layer)
    if anchor is not None and group.body is None:
        return _lower_alone(anchor, group.feed, kernel)
    assert group.body is not None
    body = kernel.program(group.body, anchor, stores=[(node, node, node.layout) for node in group.stores])
    spec: KernelSpec
    if anchor is None:
        spec = _map_spec(body)
    elif group.feed is not None:
        spec = _reduce_spec(anchor, kernel.program(group.feed, result=anchor.inputs[0]), body)
    else:
        a, b = anchor.inputs
        spec = _matmul_spec(kernel.operand(a), kernel.operand(b), a.shape[-1], body)
    reads = [read for read in group.reads() if read.needs_value]
    elsewhere = {read.source.base for read in reads if read.stage is not group.body}
    in_step = dict.fromkeys(read.source.base for read in reads if read.source.base not in elsewhere)
    return [kernel.task(spec, group.stores, overwritable=list(in_step))]


def _lower_alone(node: Node, feed: Stage | None, kernel: "_Kernel") -> list[Task]:
    """The kinds that take no epilogue."""
    if node.kind is Kind.HOST:
        call = HostCall(node.detail, tuple((source.dtype, source.shape) for source in node.inputs))
        return [Task(call, [(each.base, 0) for each in (*node.inputs, node)], [], [node], node.layer)]
    if node.kind is Kind.BLOCK:
        return [kernel.task(node.detail(node.shape, *map(kernel.operand, (*node.inputs, node))), [node])]
    if node.kind is Kind.GATHER:
        extent = node.inputs[0].shape[node.detail]
        source, indices, out = map(kernel.operand, (*node.inputs, node))
        return [kernel.task(GatherSpec(node.shape, node.detail, extent, source, indices, out), [node])]

    # A write makes a copy and changes that. The copy disappears if it gets its source's buffer.
    target, *others = node.inputs
    tasks = []
    if target.base.kind is not Kind.UNDEFINED:
        copier = _Kernel(kernel.specialize, node.layer)
        spec = _map_spec(copier.program(Stage(node.shape), stores=[(target, node, node.layout)]))
        tasks.append(copier.task(spec, [node], overwritable=[target.base] if target.is_whole else [], is_copy=True))
    if feed is not None:
        program = kernel.program(feed, stores=[(others[0], node, node.detail)])
        return [*tasks, kernel.task(_map_spec(program), [node])]
    axis, accumulate = node.detail
    changed, indices, updates = map(kernel.operand, (node, *others))
    scatter = ScatterSpec(others[0].shape, axis, node.shape[axis], changed, indices, updates, accumulate)
    return [*tasks, kernel.task(scatter, [node])]


class _Kernel:
    """Hands out one kernel's region and scalar slots."""

    def __init__(self, specialize: bool, layer: str) -> None:
        self.specialize = specialize
        self._layer = layer
        self._regions: list[tuple[Node, int]] = []
        self._scalars: list[Node | np.generic] = []

    def task(self, spec: KernelSpec, writes: Sequence[Node], **details: Any) -> Task:
        spec = replace(spec, specialize=self.specialize)
        return Task(spec, self._regions, self._scalars, writes, self._layer, **details)

    def operand(self, node: Node, layout: Layout | None = None) -> Operand:
        layout = layout or node.layout
        self._regions.append((node.base, layout.offset))
        return Operand(len(self._regions) - 1, node.dtype, layout.strides)

    def program(
        self,
        stage: Stage,
        anchor: Node | None = None,
        *,
        stores: Sequence[tuple[Node, Node, Layout]] = (),
        result: Node | None = None,
    ) -> ScalarProgram:
        """The stage's program. Each of `stores` is a value, the buffer that takes it, and where in that buffer."""
        steps: list[Instruction] = []
        registers: dict[Node, int] = {}

        def emit(instruction: Instruction) -> int:
            steps.append(instruction)
            return len(steps) - 1

        def in_loop(layout: Layout) -> Layout:
            reshaped = layout.reshape(stage.shape)
            assert reshaped is not None, "fusion admits only what the loop can address"
            return reshaped

        def number(value: np.generic, dtype: DType) -> int:
            # Unless the kernel is for this one use, a number in its source would mean a compilation for each number.
            return emit(Constant(dtype, value.tobytes()) if self.specialize else self._scalar(value, dtype))

        def read(node: Node) -> int:
            base, dtype = node.base, node.dtype.arithmetic
            if node in registers or (base in registers and node.is_whole):
                return registers[node if node in registers else base]
            if base.kind is Kind.CONSTANT:
                registers[node] = number(np.frombuffer(base.detail, dtype.numpy)[0], dtype)
            elif base.kind is Kind.STEP:
                registers[node] = emit(self._scalar(np.frombuffer(base.detail, np.int64)[0], int64))
            elif base.kind is Kind.SCALAR:
                registers[node] = emit(self._scalar(base, dtype))
            elif base.kind is Kind.INDEX:
                registers[node] = emit(Index(in_loop(node.layout).strides))
                if node.layout.offset:
                    start = number(np.int64(node.layout.offset), int64)
                    registers[node] = emit(Apply("add", int64, (registers[node], start)))
            else:
                registers[node] = emit(Load(self.operand(node, in_loop(node.layout))))
            return registers[node]

        # A half-precision value that is stored is rounded, and its readers here must see what later ones will.
        read_here = {source.base for node in stage.nodes for source in node.inputs}
        rounded = {node for node, _, _ in stores if node in read_here and node.dtype.arithmetic is not node.dtype}

        def define(node: Node, register: int) -> None:
            registers[node] = emit(Apply("cast", node.dtype, (register,))) if node in rounded else register

        if anchor is not None:
            define(anchor, emit(Accumulator(anchor.dtype.arithmetic)))
        for node in sorted(stage.nodes, key=lambda node: node.serial):
            args = tuple(map(read, node.inputs))
            if node.kind is Kind.CHECK:
                define(node, emit(Check(args[0], args[1], args[2], self._fault_slot())))
            elif node.detail == "copy":
                define(node, args[0])
            else:
                dtype = node.dtype if node.detail == "cast" else node.dtype.arithmetic
                define(node, emit(Apply(node.detail, dtype, args)))
        if result is not None and (register := read(result)) != len(steps) - 1:
            emit(Apply("cast", result.dtype.arithmetic, (register,)))
        sources = [read(value) for value, _, _ in stores]
        for source, (_, buffer, place) in zip(sources, stores, strict=True):
            emit(Store(self.operand(buffer, in_loop(place)), source))
        return ScalarProgram(stage.shape, tuple(steps))

    def _scalar(self, source: Node | np.generic, dtype: DType) -> Scalar:
        self._scalars.append(source)
        return Scalar(dtype, len(self._scalars) - 1)

    def _fault_slot(self) -> int:
        """The region that checks write. A load of the fault word is never in the same kernel."""
        if (FAULT_WORD, 0) not in self._regions:
            self._regions.append((FAULT_WORD, 0))
        return self._regions.index((FAULT_WORD, 0))


def _map_spec(program: ScalarProgram) -> MapSpec:
    if all(isinstance(step, Load | Store) for step in program.instructions):
        # Moved as plain bits, a half-precision NaN keeps its payload, and one kernel serves all dtypes of a size.
        moves = [step for step in program.instructions if isinstance(step, Load | Store)]
        if len({step.operand.dtype for step in moves}) == 1:
            program = replace(
                program, instructions=tuple(replace(step, operand=step.operand.as_bits()) for step in moves)
            )
    return MapSpec(program.over(*coalesce(program.shape, program.strides())))


def _reduce_spec(node: Node, terms: ScalarProgram, epilogue: ScalarProgram) -> ReduceSpec:
    """Move the reduced axes last, and merge what can be merged on either side of that line."""
    reduction, axes = node.detail
    kept_axes = [axis for axis in range(len(terms.shape)) if axis not in axes]
    reads = list(terms.strides())

    def along(chosen: Sequence[int], strides: Strides) -> Strides:
        return tuple(strides[axis] for axis in chosen)

    kept, outer = coalesce(epilogue.shape, [*(along(kept_axes, strides) for strides in reads), *epilogue.strides()])
    reduced, inner = coalesce(along(axes, terms.shape), [along(axes, strides) for strides in reads])
    joined = [first + second for first, second in zip(outer, inner, strict=False)]
    return ReduceSpec(reduction, terms.over(kept + reduced, joined), epilogue.over(kept, outer[len(reads) :]))


def _matmul_spec(a: Operand, b: Operand, depth: int, epilogue: ScalarProgram) -> MatmulSpec:
    every = [a.strides, b.strides, *epilogue.strides()]
    batch, leading = coalesce(epilogue.shape[:-2], [strides[:-2] for strides in every])
    a_strides, b_strides, *others = (first + strides[-2:] for first, strides in zip(leading, every, strict=True))
    epilogue = epilogue.over(batch + epilogue.shape[-2:], others)
    return MatmulSpec(replace(a, strides=a_strides), replace(b, strides=b_strides), depth, epilogue)
