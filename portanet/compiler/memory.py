"""Buffer assignment by liveness: each stored node has a buffer from its first use to its last."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from portanet.compiler.lower import Task
from portanet.compiler.node_ops import HostCallOp, InputOp, InsertOp, LoopOp, ScatterOp
from portanet.compiler.nodes import FAULT_WORD, Node
from portanet.dtypes import DType
from portanet.engines.specs import KernelSpec
from portanet.layout import Layout

LEAST_WORTH_OFFLOADING = 4096  # bytes


@dataclass(frozen=True, slots=True)
class Transfer:
    """Takes its step's one buffer to host memory, or brings it back."""

    to_host: bool


@dataclass(frozen=True, slots=True)
class Step:
    """Allocate buffers from the pool, act, and free those that are dead."""

    allocate: tuple[tuple[int, int], ...]
    """Each a buffer's number and its size in bytes."""
    action: KernelSpec | HostCallOp | LoopOp | Transfer
    regions: tuple[tuple[int, int], ...]
    """Each a buffer's number and an offset, to add to the buffer's own."""
    scalars: tuple[int, ...]
    free: tuple[int, ...]
    """Only buffers that were allocated: never an input's, whatever was written to it."""
    layer: str
    writes: tuple[int, ...] = ()
    body: "Plan | None" = None
    """For a loop, one step. The places of the values that it stacks are its last inputs."""


@dataclass(frozen=True)
class Plan:
    """Buffers are numbered: the inputs, the fault word, then the rest.

    Scalars too: those supplied, then `constants`.
    """

    steps: tuple[Step, ...]
    buffer_count: int
    constants: tuple[np.generic, ...]
    outputs: tuple[tuple[int, DType, Layout, bool], ...]
    """Each a buffer, its dtype and layout, and whether it is an input that was updated in place."""
    overwritten: tuple[int, ...]
    """The inputs that are written in place."""
    may_fault: bool

    def specs(self) -> set[KernelSpec]:
        """Those of its loops too."""
        own = {step.action for step in self.steps if isinstance(step.action, KernelSpec)}
        return own.union(*[step.body.specs() for step in self.steps if step.body is not None])


def plan_memory(
    tasks: Sequence[Task],
    inputs: Sequence[Node],
    scalars: Sequence[Node],
    outputs: Sequence[Node],
    donors: Mapping[int, int],
    *,
    may_fault: bool,
) -> Plan:
    """A result reuses the buffer of an operand that dies as it is written. An input is reused only if donated."""
    donations = donations_of(inputs, outputs, donors)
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

    def transfers(nodes: Sequence[Node], to_host: bool) -> list[Step]:
        # An input's buffer stays: its tensor holds it anyway, and would not see writes to the copy that came back.
        moved = [node for node in nodes if buffers[node] > len(inputs)]
        return [Step((), Transfer(to_host), ((buffers[node], 0),), (), (), node.site.layer) for node in moved]

    leaving, returning = _offload_schedule(tasks, kept)
    for at, task in enumerate(tasks):
        steps += transfers(leaving.get(at, ()), to_host=True) + transfers(returning.get(at, ()), to_host=False)
        dying = dict.fromkeys(node for node, _ in task.regions if last_use[node] == at and node not in kept)
        allocate = []
        for node in [node for node in task.writes if node not in buffers]:
            candidates = [each for each in task.overwritable if each in dying and each not in task.writes]
            donor = _choose_donor(node, candidates, donations)
            if donor is None:
                buffers[node] = buffer_count
                buffer_count += 1
                allocate.append((buffers[node], node.nbytes))
            else:
                buffers[node] = buffers[donor]
                del dying[donor]
                overwritten += [buffers[donor]] if isinstance(donor.op, InputOp) else []
        if task.is_copy and not allocate:
            continue
        steps.append(
            Step(
                allocate=tuple(allocate),
                action=task.action,
                regions=tuple((buffers[node], offset) for node, offset in task.regions),
                scalars=tuple(map(scalar_number, task.scalars)),
                free=tuple(buffers[node] for node in dying if buffers[node] > len(inputs)),
                layer=task.site.layer,
                writes=tuple(buffers[node] for node in task.writes),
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


def _offload_schedule(tasks: Sequence[Task], kept: set[Node]) -> tuple[dict[int, list[Node]], dict[int, list[Node]]]:
    """The offloaded nodes that leave for the host before each task, and those that return before it.

    A node is away from its last use in the forward pass to its first in the backward pass.
    """
    leaving: dict[int, list[Node]] = {}
    returning: dict[int, list[Node]] = {}
    last_use: dict[Node, int] = {}
    for at, task in enumerate(tasks):
        for node, _ in task.regions:
            before, last_use[node] = last_use.get(node, at), at
            is_worth_it = (
                node.is_computed and node not in kept and node.nbytes >= LEAST_WORTH_OFFLOADING and at > before + 1
            )
            if node.site.is_offloaded and is_worth_it and task.site.phase > tasks[before].site.phase:
                leaving.setdefault(before + 1, []).append(node)
                returning.setdefault(at, []).append(node)
    return leaving, returning


def _choose_donor(node: Node, candidates: Sequence[Node], donations: Mapping[Node, Node]) -> Node | None:
    fitting = [each for each in candidates if (each.nbytes, each.dtype.itemsize) == (node.nbytes, node.dtype.itemsize)]
    if donations.get(node) in fitting:
        return donations[node]
    return next((each for each in fitting if each.is_computed), None)


def donations_of(inputs: Sequence[Node], outputs: Sequence[Node], donors: Mapping[int, int]) -> dict[Node, Node]:
    """Buffer donation: each node that may overwrite an input, with that input. Each write in a chain of them may."""
    donations = {}
    for position, donor in donors.items():
        node = outputs[position].base
        donations[node] = inputs[donor]
        while isinstance(node.op, ScatterOp | InsertOp):
            node = node.inputs[0].base
            donations.setdefault(node, inputs[donor])
    return donations
