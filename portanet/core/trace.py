"""Tracing: records ops as a graph, with what the traced code reads and writes outside itself.

Tracing changes no real tensor. Each outside tensor gets a *shadow*, a stand-in whose value is an input of the graph and
which takes the writes. Each replay of the graph then makes those writes. Before it, *probes* find the tensors again and
check their dtypes and layouts, and *guards* check that the Python values which were read are unchanged.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from portanet.compiler import compile_graph, nodes
from portanet.compiler.node_ops import InputOp, LoopOp
from portanet.compiler.nodes import Node
from portanet.core.free_variables import OutsideReads
from portanet.core.guards import Guard
from portanet.core.interpreter import Interpreter
from portanet.core.program import Program
from portanet.core.scope import scope
from portanet.core.tape import Leaf, Origin
from portanet.core.tensor import Tensor
from portanet.core.values import Literal, Stored, Traced, Value, escaped
from portanet.dtypes import DType
from portanet.engines.device import Device
from portanet.engines.faults import Fault
from portanet.engines.specs import KernelSpec
from portanet.errors import PortanetError, TraceError
from portanet.layout import Shape

if TYPE_CHECKING:
    from portanet.core.dispatch import Op

# Finds an object in a later call, from that call's tensor arguments and what earlier probes found.
Locator: TypeAlias = Callable[[Sequence[Tensor], Sequence[Any]], Any]


@dataclass(frozen=True, slots=True)
class Probe:
    """A place where a tensor was looked for, and the `describe` of what was there."""

    locate: Locator
    expected: Hashable
    label: str


@dataclass(frozen=True, slots=True)
class Shadow:
    """The stand-in for a tensor from outside the trace, with the value and origin that it started with."""

    tensor: Tensor
    value: Traced
    origin: Origin | None


@dataclass(slots=True)
class Cell:
    """An attribute that holds a tensor or None: a tensor's gradient, or a module's buffer."""

    owner: Locator
    name: str
    content: Tensor | None
    was_read: bool
    is_written: bool


def describe(found: Tensor | None, seen: dict[int, int], number: int) -> Hashable:
    """What a graph assumes of a probed tensor. For an alias of an earlier probe's tensor, that probe's number."""
    if found is None:
        return None
    first = seen.setdefault(id(found), number)
    if first != number:
        return first
    return found._value.signature(), id(type(found)), found._origin and isinstance(found._origin.entry, Leaf)


def without_sizes(description: Any) -> Hashable:
    """A `describe` that keeps of each length only whether it is 0, 1 or more. Those three take different kernels."""
    if not isinstance(description, tuple) or len(description[0]) < 4:  # absent, an alias or a literal
        return cast(Hashable, description)
    (dtype, shape, _, device), *others = description
    return dtype, tuple([min(length, 2) for length in shape]), device, *others


class Trace(Interpreter):
    def __init__(self, name: str) -> None:
        self.name = name
        self.device: Device | None = None
        self.inputs: list[Node] = []
        self.scalars: list[Node] = []
        self.effects: list[Node] = []
        self.probes: list[Probe] = []
        self.found: list[Tensor | None] = []
        self.shadows: dict[int, Shadow] = {}  # by probe, in the order of `inputs`
        self.guards: dict[Hashable, Guard] = {}
        self.outside = OutsideReads()
        self.operands: list[tuple[Callable[[], Any], DType]] = []  # in the order of `scalars`
        self.follows_variables = False  # whether a probe looks in a global or a closure
        self.cells: dict[Hashable, Cell] = {}
        self.created: dict[int, object] = {}  # objects made by the recorded code, which it may change freely
        self._seen: dict[int, int] = {}
        self._captured: dict[int, Tensor] = {}
        self._capturing_probes: dict[int, int] = {}
        self._probe_of_shadow: dict[int, int] = {}
        self._unread_checks: list[Node] = []
        self._last_fault_read: tuple[Node, ...] = ()
        self._last_host_call: tuple[Node, ...] = ()

    # The graph

    def apply(self, op: Op, operands: Sequence[Tensor], params: dict[str, Hashable], overwrite: int) -> list[Tensor]:
        return list(map(Tensor._of, op.trace_into(self, [each._value for each in operands], params, overwrite)))

    def node(self, value: Value) -> Node:
        if isinstance(value, Literal):
            return nodes.constant(value.number, value.dtype, value.layout.shape)
        assert isinstance(value, Traced), "operands are made live first"
        return value.node

    def value(self, node: Node, device: Device) -> Traced:
        if self.device is None:
            self.device = device
        elif device is not self.device:
            raise TraceError(
                f"a function under jit runs on one device, but this one uses {self.device} and {device}; "
                "move the tensors with to_device before the call"
            )
        self._assign_site(node.base)
        return Traced(node, self, device)

    def _assign_site(self, node: Node) -> None:
        """Give a new node, and any new nodes that it reads, the current layer and backward phase as their site."""
        site, pending = nodes.Site(scope.layer, scope.phase, scope.offload is not None), [node]
        while pending:
            node = pending.pop()
            if node.site is nodes.NOWHERE and not isinstance(node.op, InputOp):
                node.site = site
                pending += node.inputs

    def placeholder(self, like: Value) -> Traced:
        """An input of the graph, to be fed values like this one."""
        if isinstance(like, Literal):
            self.scalars.append(nodes.scalar(like.dtype))
            return self.value(nodes.broadcast(self.scalars[-1], like.layout.shape), like.device)
        self.inputs.append(nodes.given(like.dtype, like.layout))
        return self.value(self.inputs[-1], like.device)

    # Effects keep their order and are never dropped.

    def check(self, holds: Node, value: Node, fault: Fault) -> Node:
        self.effects.append(nodes.check(holds, value, fault, after=self._last_fault_read))
        self._unread_checks.append(self.effects[-1])
        return self.effects[-1]

    def no_fault(self) -> Node:
        if self._unread_checks or not self._last_fault_read:
            self._last_fault_read = (nodes.no_fault(after=(*self._unread_checks, *self._last_fault_read)),)
            self._unread_checks.clear()
        return self._last_fault_read[0]

    def host_call(self, function: Callable[..., Any], dtype: DType, shape: Shape, inputs: Sequence[Node]) -> Node:
        self._last_host_call = (nodes.host_call(function, dtype, shape, *inputs, after=self._last_host_call),)
        self.effects += self._last_host_call
        return self.effects[-1]

    def loop(self, op: LoopOp, inputs: Sequence[Node]) -> list[Node]:
        """The results of a loop. If its body has checks, the loop is one."""
        if not op.effects:
            return nodes.loop(op, inputs, after=())[1]
        anchor, results = nodes.loop(op, inputs, after=self._last_fault_read)
        self.effects.append(anchor)
        self._unread_checks.append(anchor)
        return results

    def refusal(self, action: str, remedy: str) -> PortanetError:
        return TraceError(f"{action} cannot be replayed, so it is not allowed under jit; {remedy}")

    def compile(
        self,
        outputs: Sequence[Value],
        donors: Mapping[int, int],
        *,
        specialize: bool,
        built: Collection[KernelSpec] | None = None,
    ) -> Program | None:
        """None if no tensor was involved. `donors` maps an output to the input whose buffer it may overwrite."""
        device = self.device or next((value.device for value in outputs), None)
        if device is None:
            return None
        graph = self.name, self.inputs, self.scalars, [self.node(value) for value in outputs], self.effects, donors
        return Program(compile_graph(*graph, specialize=specialize, device=device.info, built=built), device)

    # State outside the trace

    def live(self, tensor: Tensor) -> Tensor:
        """The tensor as the recorded code sees it: itself if it was made here, else its shadow."""
        value = tensor._value
        if isinstance(value, Traced) and value.trace is not self:
            raise escaped()
        if not isinstance(value, Stored):
            return tensor
        if id(tensor) not in self._captured:
            self._capturing_probes[id(tensor)] = len(self.probes)
            shadow = self.probe(tensor, lambda arguments, found: tensor, "a tensor that the function reads")
            assert shadow is not None
            self._captured[id(tensor)] = shadow
        return self._captured[id(tensor)]

    def probe(self, found: Tensor | None, locate: Locator, label: str) -> Tensor | None:
        """Note that `locate` found this, and return its shadow."""
        number = len(self.probes)
        self.probes.append(Probe(locate, describe(found, self._seen, number), label))
        self.found.append(found)
        if found is None:
            return None
        first = self._seen[id(found)]
        if first == number:
            value = self.placeholder(found._value)
            shadow = found._clone_with(value)
            if found._origin is not None:
                shadow._origin = Origin(Leaf(shadow if isinstance(found._origin.entry, Leaf) else None))
            self.shadows[number] = Shadow(shadow, value, shadow._origin)
            self._probe_of_shadow[id(shadow)] = number
        return self.shadows[first].tensor

    def release(self) -> list[Tensor | None]:
        """Hand over what the probes found. A finished trace may live long, and must not keep those tensors alive."""
        found, self.found = self.found, []
        self.outside, self.created = OutsideReads(), {}
        return found

    def probe_behind(self, tensor: Tensor) -> int | None:
        """The number of the probe whose shadow this live tensor is, if it is one."""
        return self._probe_of_shadow.get(id(tensor))

    def watch(self, key: Hashable, read: Callable[[], Any], label: str) -> None:
        """Let the graph apply only while `read()` stays as it is now."""
        if key not in self.guards:
            self.guards[key] = Guard(read, label)
            self.outside.add(read(), label)

    def adopt(self, guard: Guard) -> None:
        """Add a guard. For a tensor that is reached only this way, add a probe instead, so it can be swapped."""
        tensor, read = guard.read(), guard.read
        if not (isinstance(tensor, Tensor) and isinstance(tensor._value, Stored)) or id(tensor) in self.outside.held:
            self.guards[guard] = guard
            return

        def locate(arguments: Sequence[Tensor], found: Sequence[Any]) -> Tensor | None:
            return now if isinstance(now := read(), Tensor) else None

        label, self.follows_variables = f"the shape or layout of {guard.label}", True
        if (number := self._capturing_probes.pop(id(tensor), None)) is not None:
            self.probes[number] = replace(self.probes[number], locate=locate, label=label)
        else:
            self.probes.append(Probe(locate, describe(tensor, self._seen, len(self.probes)), label))
            self.found.append(tensor)

    def operand(self, read: Callable[[], Any], dtype: DType, device: Device) -> Traced:
        """A number that each replay reads afresh."""
        self.scalars.append(nodes.scalar(dtype))
        self.operands.append((read, dtype))
        return self.value(self.scalars[-1], device)

    def read(self, owner: object, name: str) -> Tensor | None:
        """An attribute that holds a tensor or None. Replays follow it to whichever tensor it holds then."""
        owner, locate = self._owner(owner)
        if locate is None:
            return tensor_attribute(owner, name)
        if (id(owner), name) not in self.cells:
            label = f"the {name.lstrip('_')} of a {type(owner).__name__}"
            real = tensor_attribute(locate((), self.found), name)
            content = self.probe(real, lambda arguments, found: tensor_attribute(locate(arguments, found), name), label)
            self.cells[id(owner), name] = Cell(locate, name, content, was_read=True, is_written=False)
        return self.cells[id(owner), name].content

    def write(self, owner: object, name: str, content: Tensor | None) -> None:
        owner, locate = self._owner(owner)
        content = None if content is None else self.live(content)
        if locate is None:
            object.__setattr__(owner, name, content)
        else:
            cell = self.cells.setdefault((id(owner), name), Cell(locate, name, None, was_read=False, is_written=True))
            cell.content, cell.is_written = content, True

    def _owner(self, owner: object) -> tuple[object, Locator | None]:
        """The live owner, and how a replay finds the real one. One that was made in this trace needs no finding."""
        if not isinstance(owner, Tensor):
            return owner, None if id(owner) in self.created else lambda arguments, found: owner
        live = self.live(owner)
        number = self.probe_behind(live)
        return live, None if number is None else lambda arguments, found: found[number]


def tensor_attribute(owner: object, name: str) -> Tensor | None:
    try:
        content = object.__getattribute__(owner, name)
    except AttributeError:
        return None
    return content if isinstance(content, Tensor) else None


def forbid(action: str, remedy: str) -> None:
    """Raise if a trace is running, since a replay could not repeat `action`."""
    if scope.trace is not None:
        raise scope.trace.refusal(action, remedy)
