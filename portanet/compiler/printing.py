"""What `PORTANET_DEBUG=graph` prints: the graph after each pass, and the plan.

    %3: float32[4, 8] = add(%2, %1{4:0, 8:1})

is node 3, the sum of node 2 and a view of node 1. A view gives each axis as length:stride, so this one is a broadcast.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields

from portanet import settings
from portanet.compiler import node_ops as ops
from portanet.compiler.groups import Group
from portanet.compiler.lower import Task
from portanet.compiler.memory import Plan, Transfer
from portanet.compiler.nodes import FAULT_WORD, Node
from portanet.compiler.rows import RowGroup
from portanet.compiler.simplify import reachable
from portanet.engines.optional_specs import BundleSpec
from portanet.engines.scalar import Constant, Operand
from portanet.engines.specs import KernelSpec
from portanet.layout import Layout


class Printer:
    """Prints one compilation. A node keeps its number until a pass replaces it. Lazy listings cost nothing if off."""

    def __init__(self, name: str, inputs: Sequence[Node]) -> None:
        self._name, self._inputs, self._last = name, inputs, ""
        self._is_on = settings.debug("graph")
        self._numbers = {node.serial: number for number, node in enumerate(inputs)}

    def show(self, heading: str, lines: Iterable[str]) -> None:
        if self._is_on:
            before, self._last = self._last, "\n".join(lines)
            listing = "unchanged" if before == self._last else self._last
            print(f"== {self._name}: {heading}\n{listing}", file=sys.stderr)

    def graph(self, roots: Sequence[Node]) -> Iterator[str]:
        for node in reachable(roots):
            if not isinstance(node.op, ops.ViewOp | Constant) and node is not FAULT_WORD:
                yield self._definition(node)
        yield f"return {self._operands(roots)}"

    def groups(self, groups: Sequence[Group]) -> Iterator[str]:
        for group in groups:
            kind = "rows" if isinstance(group, RowGroup) else _op_name(group.anchor.op) if group.anchor else "map"
            yield f"{kind} group, storing {self._operands(group.stores) or 'nothing'}"
            yield from (f"    {self._definition(node)}" for node in sorted(group.nodes(), key=lambda node: node.serial))

    def tasks(self, tasks: Sequence[Task]) -> Iterator[str]:
        for task in tasks:
            reads = dict.fromkeys(node for node, _ in task.regions if node not in task.writes)
            yield f"{_action_name(task.action)}({self._operands(reads)}) -> {self._operands(task.writes)}"

    def plan(self, plan: Plan) -> Iterator[str]:
        def buffers(numbers: Iterable[int]) -> str:
            return ", ".join("faults" if each == len(self._inputs) else f"b{each}" for each in dict.fromkeys(numbers))

        for step in plan.steps:
            yield from (f"allocate b{buffer}, {nbytes} bytes" for buffer, nbytes in step.allocate)
            call = f"{_action_name(step.action)}({buffers(buffer for buffer, _ in step.regions)})"
            yield f"{call} writes {buffers(step.writes)}" if step.writes else call
            if step.free:
                yield f"free {buffers(step.free)}"
        yield f"return {buffers(buffer for buffer, *_ in plan.outputs)}"

    def _definition(self, node: Node) -> str:
        arguments = ", ".join([*map(self._operand, node.inputs), *_parameters(node)])
        after = f" after {self._operands(node.after)}" if node.after else ""
        return f"{self._operand(node)}: {node.dtype}{list(node.shape)} = {_op_name(node.op)}({arguments}){after}"

    def _operands(self, nodes: Iterable[Node]) -> str:
        return ", ".join(map(self._operand, nodes))

    def _operand(self, node: Node) -> str:
        base = node.base
        if isinstance(base.op, Constant):
            return str(base.op.value)
        name = "faults" if base is FAULT_WORD else f"%{self._numbers.setdefault(base.serial, len(self._numbers))}"
        view = "" if node is base else _layout(node.layout)
        return name + view + ("" if node.dtype is base.dtype else f" as {node.dtype}")


def _layout(layout: Layout) -> str:
    axes = ", ".join(f"{length}:{stride}" for length, stride in zip(layout.shape, layout.strides, strict=True))
    return f"{{{axes}}}+{layout.offset}" if layout.offset else f"{{{axes}}}"


def _op_name(op: ops.NodeOp) -> str:
    return op.primitive if isinstance(op, ops.ApplyOp) else type(op).__name__.removesuffix("Op").lower()


def _parameters(node: Node) -> list[str]:
    match op := node.op:
        case ops.ApplyOp() | ops.HostCallOp() | ops.MatmulOp((_,), (_,), (_,), None, None):
            return []
        case ops.MatmulOp(quantization=ops.Quantization(format, is_transposed)):
            return [format.name + " transposed" * is_transposed]
        case ops.MatmulOp(convolution=ops.Winograd() | ops.Depthwise() as form):
            return [str(form)]
        case ops.KernelOp(build, results, parts):
            arrays = [(each.dtype, each.layout) for each in node.inputs]
            arrays += [(dtype, part) for dtype, layout in results for part in parts or [layout]]
            return [build(*(Operand(slot, dtype, each.strides) for slot, (dtype, each) in enumerate(arrays))).name]
        case ops.LoopOp(steps=steps):
            return [f"steps={len(steps)}"]
        case ops.InsertOp(place):
            return [f"place={_layout(place)}"]
    values = {each: getattr(op, each.name) for each in fields(op)}
    return [f"{each.name}={value}" for each, value in values.items() if value is not each.default]


def _action_name(action: KernelSpec | ops.HostCallOp | ops.LoopOp | Transfer) -> str:
    match action:
        case BundleSpec(chains):
            return f"bundle[{' | '.join(' > '.join(member.spec.name for member in chain) for chain in chains)}]"
        case KernelSpec():
            return action.name
        case Transfer(to_host):
            return "offload" if to_host else "reload"
    return _op_name(action)
