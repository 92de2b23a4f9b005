"""A graph of nodes becomes a plan: simplify, fuse, order, lower to kernel specs, assign buffers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from portanet.compiler.any_size import lower_for_any_size
from portanet.compiler.bundles import bundled
from portanet.compiler.fuse import fuse
from portanet.compiler.lower import lower
from portanet.compiler.matvec import matvecs_as_reductions
from portanet.compiler.memory import Plan, Step, donations_of, plan_memory
from portanet.compiler.node_ops import CheckOp, LoopOp
from portanet.compiler.nodes import Node, in_memory
from portanet.compiler.order import order
from portanet.compiler.printing import Printer
from portanet.compiler.simplify import simplify
from portanet.engines.interface import DeviceInfo
from portanet.engines.optional_specs import BundleSpec, RowSpec
from portanet.engines.specs import KernelSpec

__all__: list[str] = []


def compile_graph(
    name: str,
    inputs: Sequence[Node],
    scalars: Sequence[Node],
    outputs: Sequence[Node],
    effects: Sequence[Node],
    donors: Mapping[int, int],
    *,
    specialize: bool,
    device: DeviceInfo,
    built: Collection[KernelSpec] | None = None,
    placed: int = 0,
) -> Plan:
    """Plan what `outputs` and `effects` need. `donors` maps an output's position to an input that it may overwrite.

    `built` makes it one of a series of plans whose sizes vary. It takes those of these specialized kernels that fit it.
    The last `placed` outputs are written to buffers that the caller gives, after the inputs.
    """
    printer, roots = Printer(name, inputs), [*map(in_memory, outputs), *effects]
    printer.show("traced", printer.graph(roots))
    nodes, roots = simplify(roots)
    printer.show("simplified", printer.graph(roots))
    # These two passes make kernels that serve one program alone, so eager ops go without.
    saves_launches = specialize and BundleSpec in device.optional_families
    if saves_launches and RowSpec in device.optional_families:
        nodes, roots = matvecs_as_reductions(nodes, roots)
        printer.show("matrix-vector products as reductions", printer.graph(roots))
    outputs = roots[: len(outputs)]
    groups = fuse(nodes, outputs, device, constants_are_operands=not specialize)
    printer.show("fused", printer.groups(groups))
    groups = order(groups, donations_of(inputs, outputs, donors))
    if built is None:
        tasks = [task for group in groups for task in lower(group, specialize=specialize)]
    else:
        tasks = lower_for_any_size(groups, built)
    if not device.in_place:  # a copy that overwrites its source is dropped, and so never launched
        tasks = [task if task.is_copy else replace(task, overwritable=()) for task in tasks]
    printer.show("ordered and lowered", printer.tasks(tasks))
    may_fault = any(isinstance(node.op, CheckOp) for node in nodes)
    inputs = [*inputs, *[node.base for node in outputs[len(outputs) - placed :]]]
    plan = plan_memory(tasks, inputs, scalars, outputs, donors, may_fault=may_fault)
    printer.show("plan", printer.plan(plan))
    if saves_launches:
        plan = bundled(plan, len(inputs), device)
        printer.show("bundled plan", printer.plan(plan))

    def with_body(step: Step) -> Step:
        if not isinstance(loop := step.action, LoopOp):
            return step
        graph = loop.inputs, (), loop.outputs, loop.effects, {at: at for at in range(loop.carries)}
        stacks = len(loop.outputs) - loop.carries
        body = compile_graph(f"{name}: scan", *graph, specialize=specialize, device=device, built=built, placed=stacks)
        return replace(step, body=body)

    return replace(plan, steps=tuple(map(with_body, plan.steps)))
