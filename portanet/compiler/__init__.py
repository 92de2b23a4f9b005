"""A graph of kernel-family nodes becomes a plan: simplify, fuse, order, lower to kernel specs, assign buffers."""

from collections.abc import Mapping, Sequence

from portanet.compiler.fuse import fuse
from portanet.compiler.lower import lower
from portanet.compiler.memory import Plan, heirs_of, plan_memory
from portanet.compiler.nodes import Kind, Node, in_memory
from portanet.compiler.order import order
from portanet.compiler.simplify import simplify
from portanet.engines.interface import DeviceInfo

__all__: list[str] = []


def compile_graph(
    inputs: Sequence[Node],
    scalars: Sequence[Node],
    outputs: Sequence[Node],
    effects: Sequence[Node],
    *,
    donors: Mapping[int, int],
    specialize: bool,
    device: DeviceInfo,
) -> Plan:
    """Plan the work that `outputs` and `effects` need.

    `donors` maps an output's position to that of an input whose buffer it may overwrite.
    """
    nodes, roots = simplify([*map(in_memory, outputs), *effects])
    outputs = roots[: len(outputs)]
    heirs = heirs_of(inputs, outputs, donors)
    groups = order(fuse(nodes, outputs, device, constants_are_operands=not specialize), heirs)
    tasks = [task for group in groups for task in lower(group, specialize=specialize)]
    return plan_memory(
        tasks, inputs, scalars, outputs, donors, may_fault=any(node.kind is Kind.CHECK for node in nodes)
    )
