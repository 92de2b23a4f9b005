"""Lowering: a fusion group becomes kernel specs, with its pointwise nodes as scalar programs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from portanet.compiler import node_ops as ops
from portanet.compiler.groups import Group, Loop
from portanet.compiler.nodes import FAULT_WORD, Node, Site
from portanet.compiler.rows import RowDomain, RowGroup
from portanet.dtypes import DType, int64
from portanet.engines.optional_specs import (
    ContractionSpec,
    DepthwiseSpec,
    GatherMapSpec,
    Lookup,
    PaddedContractionSpec,
    QuantizedMatmulSpec,
    RowSpec,
    WinogradSpec,
)
from portanet.engines.scalar import (
    Accumulator,
    Apply,
    Check,
    Combine,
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
from portanet.layout import Axes, Layout, Shape, Strides, coalesce, contiguous, with_length


@dataclass
class Task:
    """One launch, loop or host call, on buffers that are still named by the node that they hold."""

    action: KernelSpec | ops.HostCallOp | ops.LoopOp
    regions: list[tuple[Node, int]]  # for a loop or a host call, the arguments and then the results
    scalars: list[Node | np.generic]
    writes: Sequence[Node]
    site: Site
    overwritable: Sequence[Node] = field(default_factory=list)
    """Buffers that it reads only at the point that it is writing."""
    is_copy: bool = False


def lower(group: Group, *, specialize: bool, sizes_vary: bool = False) -> list[Task]:
    anchor, kernel = group.anchor, _KernelBuilder(specialize, sizes_vary, group.site)
    if group.body is None:
        assert anchor is not None
        return _lower_without_epilogue(anchor, group, kernel)
    stores = [(node, node, node.layout) for node in group.stores]
    if isinstance(group, RowGroup):
        program = kernel.program(group.body, stores=stores, domain=group.domain)
        return [kernel.task(_row_spec(program, group.domain.axes), group.stores, overwritable=group.overwritable())]
    body = kernel.program(group.body, group.anchors, stores=stores)
    spec: KernelSpec
    match anchor:
        case Node(ops.ReduceOp() as op, inputs=(terms,)) if group.prologue:
            spec = _reduce_spec(op, kernel.program(group.prologue, result=terms), body)
        case Node(ops.MatmulOp() as op, inputs=(a, b)):
            spec = _matmul_spec(op, kernel.operand(a), kernel.operand(b), body)
        case Node(ops.GatherOp()):
            spec = _gather_map_spec([kernel.lookup(each) for each in group.anchors], body)
        case _:
            spec = _map_spec(body)
    reads = [read for read in group.reads() if read.needs_value]
    elsewhere = {read.source.base for read in reads if read.loop is not group.body}
    only_in_body = dict.fromkeys(read.source.base for read in reads if read.source.base not in elsewhere)
    return [kernel.task(spec, group.stores, overwritable=list(only_in_body))]


def _lower_without_epilogue(node: Node, group: Group, kernel: "_KernelBuilder") -> list[Task]:
    match node.op:
        case ops.HostCallOp():
            return [Task(node.op, [(each.base, 0) for each in (*node.inputs, node)], [], [node], node.site)]
        case ops.LoopOp() as loop:  # a stack that nothing reads is not made
            read = {each.op: each for each in group.results}
            made = [at for at in range(len(loop.outputs)) if at < loop.carries or ops.ResultOp(at) in read]
            writes = [read.get(op := ops.ResultOp(at)) or Node(op, node.dtype, node.layout) for at in made]
            regions = [(each.base, each.layout.offset) for each in (*node.inputs, *writes)]
            return [
                Task(replace(loop, outputs=tuple([loop.outputs[at] for at in made])), regions, [], writes, node.site)
            ]
        case ops.GatherOp(axis):
            source, indices, out = map(kernel.operand, (*node.inputs, node))
            shape, (source, indices, out) = _with_long_rows(node.shape, axis, source, indices, out)
            return [kernel.task(GatherSpec(shape, axis, node.inputs[0].shape[axis], source, indices, out), [node])]
        case ops.ScatterOp(axis, accumulate):
            target, indices, updates = map(kernel.operand, (node, *node.inputs[1:]))
            shape, (target, indices, updates) = _with_long_rows(node.inputs[1].shape, axis, target, indices, updates)
            scatter = ScatterSpec(shape, axis, node.shape[axis], target, indices, updates, accumulate)
            return [*_copy_target(node, kernel), kernel.task(scatter, [node])]
        case ops.InsertOp(place) if group.prologue:
            program = kernel.program(group.prologue, stores=[(node.inputs[1], node, place)])
            return [*_copy_target(node, kernel), kernel.task(_map_spec(program), [node])]
        case ops.KernelOp(build, results, parts):
            # A result that nothing reads still needs a buffer.
            used = {ops.ResultOp(0): node} | {each.op: each for each in group.results}
            operands, writes = [kernel.operand(each) for each in node.inputs], []
            for at, (dtype, layout) in enumerate(results):
                writes.append(used.get(op := ops.ResultOp(at)) or Node(op, dtype, contiguous(layout.shape)))
                operands += [kernel.operand(writes[-1], part) for part in parts or [layout]]
            return [kernel.task(build(*operands), writes)]
    raise AssertionError(f"{node.op} is not an anchor")


def _copy_target(write: Node, like: "_KernelBuilder") -> list[Task]:
    """A write changes a copy of its target. The planner drops the copy if the target's buffer can be reused."""
    target, kernel = write.inputs[0], _KernelBuilder(like.specialize, like.sizes_vary, write.site)
    if isinstance(target.base.op, ops.UndefinedOp):
        return []
    spec = _map_spec(kernel.program(Loop(write.shape), stores=[(target, write, write.layout)]))
    return [kernel.task(spec, [write], overwritable=[target.base] if target.is_whole else [], is_copy=True)]


class _KernelBuilder:
    """Hands out one kernel's region and scalar slots."""

    def __init__(self, specialize: bool, sizes_vary: bool, site: Site) -> None:
        self.specialize, self.sizes_vary = specialize, sizes_vary
        self._site = site
        self._regions: list[tuple[Node, int]] = []
        self._scalars: list[Node | np.generic] = []

    def task(self, spec: KernelSpec, writes: Sequence[Node], **details: Any) -> Task:
        spec = replace(spec, specialize=self.specialize, sizes_vary=self.sizes_vary)
        return Task(spec, self._regions, self._scalars, writes, self._site, **details)

    def operand(self, node: Node, layout: Layout | None = None) -> Operand:
        layout = layout or node.layout
        self._regions.append((node.base, layout.offset))
        return Operand(len(self._regions) - 1, node.dtype, layout.strides)

    def lookup(self, gather: Node) -> Lookup:
        assert isinstance(gather.op, ops.GatherOp)
        (source, indices), axis = map(self.operand, gather.inputs), gather.op.axis
        first = replace(source, strides=with_length(source.strides, axis, 0))
        return Lookup(first, indices, source.strides[axis], gather.inputs[0].shape[axis])

    def program(
        self,
        loop: Loop,
        anchors: Sequence[Node] = (),
        *,
        stores: Sequence[tuple[Node, Node, Layout]] = (),
        result: Node | None = None,
        domain: RowDomain | None = None,
    ) -> ScalarProgram:
        """The loop's program. Each of `stores` is a value, the buffer that takes it, and where in that buffer."""
        steps: list[Instruction] = []
        registers: dict[Node, int] = {}
        made_here = {*anchors, *loop.nodes}

        def emit(instruction: Instruction) -> int:
            steps.append(instruction)
            return len(steps) - 1

        def in_loop(layout: Layout) -> Layout:
            reshaped = domain.address(layout) if domain else layout.reshape(loop.shape)
            assert reshaped is not None, "fusion admits only what the loop can address"
            return reshaped

        def number(value: np.generic, dtype: DType) -> int:
            # Unless the kernel is for this one use, a number in its source would mean a compilation for each number.
            return emit(Constant(dtype, value.tobytes()) if self.specialize else self._scalar(value, dtype))

        def read(node: Node) -> int:
            base, dtype = node.base, node.dtype.arithmetic
            if base in made_here or (base in registers and node.is_whole and base.is_whole):
                return registers[base]
            if node in registers:
                return registers[node]
            match base.op:
                case Constant(value=value):
                    registers[node] = number(value, dtype)
                case ops.IterationOp(counter):
                    registers[node] = emit(self._scalar(counter, int64))
                case ops.ScalarOp():
                    registers[node] = emit(self._scalar(base, dtype))
                case ops.IndexOp():
                    registers[node] = emit(Index(in_loop(node.layout).strides))
                    if node.layout.offset:
                        start = number(np.int64(node.layout.offset), int64)
                        registers[node] = emit(Apply("add", int64, (registers[node], start)))
                case _:
                    registers[node] = emit(Load(self.operand(node, in_loop(node.layout))))
            return registers[node]

        # A half-precision value that is stored is rounded, and its readers here must see what later ones will.
        read_here = {source.base for node in loop.nodes for source in node.inputs}
        rounded = {node for node, _, _ in stores if node in read_here and node.dtype.arithmetic is not node.dtype}

        def define(node: Node, register: int) -> None:
            registers[node] = emit(Apply("cast", node.dtype, (register,))) if node in rounded else register

        for anchor in anchors:
            define(anchor, emit(Accumulator(anchor.dtype.arithmetic)))
        for node in sorted(loop.nodes, key=lambda node: node.serial):
            args = tuple(map(read, node.inputs))
            match node.op:
                case ops.CheckOp():
                    define(node, emit(Check(args[0], args[1], args[2], self._fault_slot())))
                case ops.ReduceOp(reduction):
                    define(node, emit(Combine(reduction, node.dtype.arithmetic, args[0])))
                case ops.ApplyOp("copy") | ops.BarrierOp():
                    define(node, args[0])
                case ops.ApplyOp(primitive):
                    define(
                        node, emit(Apply(primitive, node.dtype if primitive == "cast" else node.dtype.arithmetic, args))
                    )
        if result is not None and (register := read(result)) != len(steps) - 1:
            emit(Apply("cast", result.dtype.arithmetic, (register,)))
        sources = [read(value) for value, _, _ in stores]
        for source, (_, buffer, place) in zip(sources, stores, strict=True):
            emit(Store(self.operand(buffer, in_loop(place)), source))
        return ScalarProgram(loop.shape, tuple(steps))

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


def _gather_map_spec(lookups: Sequence[Lookup], program: ScalarProgram) -> GatherMapSpec:
    operands = [operand for each in lookups for operand in (each.source, each.indices)]
    shape, strides = coalesce(program.shape, [*[each.strides for each in operands], *program.strides()])
    moved = (replace(operand, strides=each) for operand, each in zip(operands, strides, strict=False))
    lookups = [each._replace(source=next(moved), indices=next(moved)) for each in lookups]
    return GatherMapSpec(program.over(shape, strides[len(operands) :]), tuple(lookups))


def _row_spec(program: ScalarProgram, axes: Axes) -> RowSpec:
    kept, reduced, strides = _reduced_last(program.shape, axes, list(program.strides()))
    return RowSpec(program.over(kept + reduced, strides), len(kept))


def _reduce_spec(op: ops.ReduceOp, terms: ScalarProgram, epilogue: ScalarProgram) -> ReduceSpec:
    reads = list(terms.strides())
    kept, reduced, strides = _reduced_last(terms.shape, op.axes, reads, list(epilogue.strides()))
    return ReduceSpec(op.reduction, terms.over(kept + reduced, strides), epilogue.over(kept, strides[len(reads) :]))


def _reduced_last(
    shape: Shape, axes: Axes, operands: Sequence[Strides], of_results: Sequence[Strides] = ()
) -> tuple[Shape, Shape, list[Strides]]:
    """Move the reduced axes last, and coalesce the kept axes and the reduced ones separately."""
    others = [axis for axis in range(len(shape)) if axis not in axes]

    def along(chosen: Sequence[int], strides: Strides) -> Strides:
        return tuple(strides[axis] for axis in chosen)

    kept, outer = coalesce(along(others, shape), [*(along(others, strides) for strides in operands), *of_results])
    reduced, inner = coalesce(along(axes, shape), [along(axes, strides) for strides in operands])
    return kept, reduced, [first + second for first, second in zip_longest(outer, inner, fillvalue=())]


def _with_long_rows(shape: Shape, axis: int, *operands: Operand) -> tuple[Shape, Sequence[Operand]]:
    """Coalesce the axes after a gather's or a scatter's own."""
    start = axis + 1
    if len(shape) - start < 2:
        return shape, operands
    row, strides = coalesce(shape[start:], [each.strides[start:] for each in operands])
    pairs = zip(operands, strides, strict=True)
    return shape[:start] + row, [replace(each, strides=each.strides[:start] + last) for each, last in pairs]


def _matmul_spec(op: ops.MatmulOp, a: Operand, b: Operand, epilogue: ScalarProgram) -> KernelSpec:
    """Coalesce the axes of the batch, the rows, the depth and the columns. One of each is a plain matrix product."""
    if isinstance(op.convolution, ops.Winograd):
        return WinogradSpec(a, b, *op.convolution, epilogue)
    if isinstance(op.convolution, ops.Depthwise):
        return DepthwiseSpec(a, b, *op.convolution, epilogue)
    if op.quantization:
        format, is_along_depth = op.quantization
        a = replace(a, strides=(0, a.strides[0], 1))
        b = replace(b, strides=(0, 1, b.strides[0]) if is_along_depth else (0, b.strides[0], 1))
        epilogue = epilogue.over((1, *epilogue.shape), [(0, *strides) for strides in epilogue.strides()])
        return QuantizedMatmulSpec(a, b, op.depth[0], epilogue, format, is_along_depth)
    rows, depth, columns, padding, start = op.rows, op.depth, op.columns, op.padding, len(epilogue.shape) - 2
    a_cut, b_cut = start + len(rows), start + len(depth)
    reads, bounds = list(epilogue.strides()), padding.bounds if padding else ()
    batch, (a_batch, b_batch, *leading) = coalesce(
        epilogue.shape[:start], [strides[:start] for strides in (a.strides, b.strides, *reads)]
    )
    over_a = [a.strides, *[bound.steps for bound in bounds]]
    rows, (a_rows, *row_steps) = coalesce(rows, [each[start:a_cut] for each in over_a])
    depth, (b_depth, a_depth, *depth_steps) = coalesce(
        depth, [b.strides[start:b_cut], *[each[a_cut:] for each in over_a]]
    )
    columns, (b_columns,) = coalesce(columns, [b.strides[b_cut:]])
    a, b = replace(a, strides=a_batch + a_rows + a_depth), replace(b, strides=b_batch + b_depth + b_columns)
    others = [first + strides[start:] for first, strides in zip(leading, reads, strict=True)]
    epilogue = epilogue.over(batch + epilogue.shape[start:], others)
    if padding:
        steps = [(0,) * len(batch) + down + along for down, along in zip(row_steps, depth_steps, strict=True)]
        bounds = tuple([bound._replace(steps=each) for bound, each in zip(bounds, steps, strict=True)])
        return PaddedContractionSpec(a, b, rows, depth, columns, epilogue, padding.shift, bounds)
    if len(rows) == len(depth) == len(columns) == 1:
        return MatmulSpec(a, b, depth[0], epilogue)
    return ContractionSpec(a, b, rows, depth, columns, epilogue)
