"""Gives each stored node a buffer, and says when each buffer is taken and given back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from portanet.compiler.lower import HostCall, Task
from portanet.compiler.nodes import FAULT_WORD, Kind, Node
from portanet.dtypes import DType
from portanet.engines.specs import KernelSpec
from portanet.layout import Layout


@dataclass(frozen=True, slots=True)
class Step:
    """Take buffers from the pool, act, and give back those that are finished with."""

    take: tuple[tuple[int, int], ...]
    """Each a buffer's number and its size in bytes."""
    action: KernelSpec | HostCall
    regions: tuple[tuple[int, int], ...]
    """Each a buffer's number and an offset, to add to the buffer's own."""
    scalars: tuple[int, ...]
    give_back: tuple[int, ...]
    layer: str


@dataclass(frozen=True)
class Plan:
    """Buffers are numbered: the inputs, the fault word, then the rest.

    Scalars too: those supplied, then `constants`.
    """

    steps: tuple[Step, ...]
    buffer_count: int
    constants: tuple[np.generic, ...]
    outputs: tuple[tuple[int, DType, Layout, bool], ...]
    """Each a buffer, how to read it, and whether that is just how its input was read before it was overwritten."""
    overwritten: tuple[int, ...]
    """The inputs that are written in place."""
    may_fault: bool


def plan_memory(
    tasks: Sequence[Task],
    inputs: Sequence[Node],
    scalars: Sequence[Node],
    outputs: Sequence[Node],
    donors: Mapping[int, int],
    *,
    may_fault: bool,
) -> Plan:
    """A result takes over the buffer of an operand that dies as it is written. Only its heir overwrites an input."""
    heirs = heirs_of(inputs, outputs, donors)
    kept = {node.base for node in outputs}
    last_use = {node: at for at, task in enumerate(tasks) for node, _ in task.regions}
    buffers = {node: number for number, node in enumerate([*inputs, FAULT_WORD])}
    buffer_count = len(buffers)
    scalar_numbers = {node: number for number, node in enumerate(scalars)}
    constants: list[np.generic] = []
    overwritten: list[int] = []
    steps: list[Step] = []

    def scalar_number(source: Node | np.generic) -> int:
        if isinstance(source, Node):
            return scalar_numbers[source]
        constants.append(source)
        return len(scalars) + len(constants) - 1

    def output(position: int, node: Node) -> tuple[int, DType, Layout, bool]:
        buffer = buffers[node.base]
        is_update = donors.get(position) == buffer and node.layout == inputs[buffer].layout
        return buffer, node.dtype, node.layout, is_update

    for at, task in enumerate(tasks):
        dying = dict.fromkeys(node for node, _ in task.regions if last_use[node] == at and node not in kept)
        take = []
        for node in [node for node in task.writes if node not in buffers]:
            candidates = [each for each in task.overwritable if each in dying and each not in task.writes]
            donor = _choose_donor(node, candidates, heirs)
            if donor is None:
                buffers[node] = buffer_count
                buffer_count += 1
                take.append((buffers[node], node.nbytes))
            else:
                buffers[node] = buffers[donor]
                del dying[donor]
                overwritten += [buffers[donor]] if donor.kind is Kind.INPUT else []
        if task.is_copy and not take:
            continue
        steps.append(
            Step(
                take=tuple(take),
                action=task.action,
                regions=tuple((buffers[node], offset) for node, offset in task.regions),
                scalars=tuple(map(scalar_number, task.scalars)),
                give_back=tuple(buffers[node] for node in dying if node.is_computed),
                layer=task.site.layer,
            )
        )
    return Plan(
        steps=tuple(steps),
        buffer_count=buffer_count,
        constants=tuple(constants),
        outputs=tuple(output(at, node) for at, node in enumerate(outputs)),
        overwritten=tuple(overwritten),
        may_fault=may_fault,
    )


def _choose_donor(node: Node, candidates: Sequence[Node], heirs: Mapping[Node, Node]) -> Node | None:
    fitting = [each for each in candidates if (each.nbytes, each.dtype.itemsize) == (node.nbytes, node.dtype.itemsize)]
    if heirs.get(node) in fitting:
        return heirs[node]
    return next((each for each in fitting if each.is_computed), None)


def heirs_of(inputs: Sequence[Node], outputs: Sequence[Node], donors: Mapping[int, int]) -> dict[Node, Node]:
    """The nodes that may overwrite an input, each with that input. In a chain of indexed writes, any link may."""
    heirs = {}
    for position, donor in donors.items():
        node = outputs[position].base
        heirs[node] = inputs[donor]
        while node.kind in (Kind.SCATTER, Kind.INSERT):
            node = node.inputs[0].base
            heirs.setdefault(node, inputs[donor])
    return heirs
