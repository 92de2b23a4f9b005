"""The body of a loop, run once on stand-ins and kept as a list of its ops and their derivatives.

Replaying that list runs none of the user's code. So the loop can be compiled, differentiated and batched at any later
time, whatever has changed since.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Op
from portanet.core.interpreter import Derivative, Interpreter, Sample, join_tape, tracked
from portanet.core.placement import as_device
from portanet.core.scope import scope
from portanet.core.tape import Leaf, Origin
from portanet.core.tensor import Tensor
from portanet.core.trace import Trace, tensor_attribute
from portanet.core.transfer import draw, literal
from portanet.core.values import Batched, Literal, Traced
from portanet.dtypes import DType
from portanet.engines.device import Device
from portanet.errors import PortanetError, TransformError
from portanet.layout import Layout, Shape, dense


class _Number(NamedTuple):
    bits: bytes  # unlike the number, these tell −0 from 0 and equal themselves if NaN
    dtype: DType
    device: Device
    shape: Shape


class _Use(NamedTuple):
    """A tensor, by the slots that hold its value and its origin. They differ after a write under `no_grad`."""

    value: int | _Number
    origin: int | None


class _Call(NamedTuple):
    op: Op
    operands: tuple[_Use, ...]
    params: tuple[tuple[str, Hashable], ...]
    results: tuple[int, ...]
    was_recording: bool
    layer: str


@dataclass(frozen=True)
class _Join:
    """Steps that differ only in their derivatives compute the same, so those take no part in comparisons."""

    outputs: tuple[_Use, ...]
    results: tuple[int, ...]
    derivative: Derivative = field(compare=False)  # with a `_Use` for each operand, and each saved tensor


_Event: TypeAlias = _Call | _Join


class Step(NamedTuple):
    """A function from `carries`, `slices` and `shared` tensors to the next carries, then any other outputs."""

    carries: tuple[int, ...]
    slices: tuple[int, ...]
    shared: tuple[int, ...]
    events: tuple[_Event, ...]
    outputs: tuple[_Use, ...]

    def with_history(self) -> "Step":
        """The same step, which also outputs the carries that it was given."""
        return self._replace(outputs=(*self.outputs, *[_Use(slot, slot) for slot in self.carries]))

    def grouped(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        first, second = len(self.carries), len(self.carries) + len(self.slices)
        return list(inputs[:first]), list(inputs[first:second]), list(inputs[second:])

    def sources(self) -> list[set[int]]:
        """For each output, the positions of the inputs that its gradient reaches within the step."""
        found: dict[int | None, set[int]] = defaultdict(set)
        found |= {slot: {at} for at, slot in enumerate((*self.carries, *self.slices, *self.shared))}
        for event in self.events:
            if isinstance(event, _Join):
                operands: Sequence[Any] = event.derivative.operands
                reached = set[int]().union(*[found[each.origin] for each in operands if each is not None])
                found |= dict.fromkeys(event.results, reached)
        return [found[each.origin] for each in self.outputs]

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        slots = dict(zip((*self.carries, *self.slices, *self.shared), map(Tensor._live, inputs), strict=True))

        def tensor(use: Any) -> Any:
            return _tensor_for(use, slots) if isinstance(use, _Use) else use

        for event in self.events:
            if isinstance(event, _Call):
                with scope.set(recording=scope.recording and event.was_recording, layer=event.layer):
                    results = event.op.apply(list(map(tensor, event.operands)), dict(event.params))
            else:
                results, (_, operands, pullback, saved, kind) = list(map(tensor, event.outputs)), event.derivative
                if scope.recording:
                    join_tape(
                        Derivative(results, list(map(tensor, operands)), pullback, list(map(tensor, saved)), kind)
                    )
            slots.update(zip(event.results, results, strict=True))
        return list(map(tensor, self.outputs))


def _tensor_for(use: _Use, slots: dict[int, Tensor]) -> Tensor:
    if use.value == use.origin:
        return slots[use.origin]
    if isinstance(use.value, _Number):
        bits, dtype, device, shape = use.value
        x = literal(np.frombuffer(bits, dtype.arithmetic.numpy)[0], dtype, device, shape)
    else:
        x = slots[use.value]._detached()
    if use.origin is not None and scope.recording:
        join_tape(Derivative([x], [slots[use.origin]], lambda cotangents, saved, wanted: [cotangents[0]]))
    return x


class Input(NamedTuple):
    """A tensor from outside the body, its stand-in, and what that was at the start."""

    outside: Tensor
    stand_in: Tensor
    start: Tensor
    slot: int


class Recorder(Interpreter):
    """Notes what passes down to a `_BodyTrace`, which is there only to work out dtypes and shapes."""

    def __init__(self, length: int) -> None:
        self.slices: list[Input] = []
        self.captured: dict[int, Input] = {}  # by the id of the tensor outside
        self._length = length
        self._outer_trace, self._outer_stack, self._is_taped = scope.trace, scope.interpreters, scope.recording
        self._trace = _BodyTrace(self._live, scope.trace)
        self._events: list[_Event] = []
        self._nodes: list[Node] = []  # by slot
        self._value_slots: dict[Node, int] = {}
        self._origin_slots: dict[Origin, int] = {}
        self._latest: list[tuple[Tensor, int]] = []  # the last op's results

    @property
    def device(self) -> Device:
        return self._trace.device or as_device()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        with scope.set(trace=self._trace, interpreters=(self._trace, self), offload=None):
            result = function(*args)
            self._trace.refuse_assignments()
            return result

    def step(self, carries: Sequence[Input], shared: Sequence[Input], outputs: Sequence[Tensor]) -> Step:
        slots = [tuple([each.slot for each in group]) for group in (carries, self.slices, shared)]
        return Step(slots[0], slots[1], slots[2], tuple(self._events), tuple(map(self._use, outputs)))

    # Inputs

    def add_carry(self, start: Tensor) -> Input:
        layout = start._value.layout
        return self._add_input(start, dense(layout.shape, layout.order))

    def add_sliced(self, xs: Tensor) -> Tensor:
        layout = xs._value.layout
        self.slices.append(self._add_input(xs, Layout(layout.shape[1:], layout.strides[1:])))
        return self.slices[-1].stand_in

    def _add_input(self, outside: Tensor, layout: Layout) -> Input:
        """It may be written, and come to need a gradient at a later step. So it has an origin from the first."""
        stand_in = outside._clone_with(self._trace.value(nodes.given(outside.dtype, layout), outside._value.device))
        stand_in._origin = Origin(Leaf(None)) if outside.dtype.is_float and self._is_taped else None
        return Input(outside, stand_in, stand_in._alias(), *self._add_slots([stand_in]))

    def _live(self, tensor: Tensor) -> Tensor:
        """A tensor that the body reaches by a closure or a module becomes an input."""
        value = tensor._value
        is_batched_inside = isinstance(value, Batched) and value.level not in list[object](self._outer_stack)
        if (
            isinstance(value, Literal)
            or is_batched_inside
            or (isinstance(value, Traced) and value.trace is self._trace)
        ):
            return tensor
        outside = tensor if self._outer_trace is None else self._outer_trace.live(tensor)
        if id(outside) not in self.captured:
            self.captured[id(outside)] = self._add_input(outside, outside._value.layout)
        return self.captured[id(outside)].stand_in

    # What passes down the stack

    def apply(self, op: Op, operands: Sequence[Tensor], params: dict[str, Hashable], overwrite: int) -> list[Tensor]:
        results = op.apply(operands, params)
        uses, slots = tuple(map(self._use, operands)), self._add_slots(results)
        self._events.append(_Call(op, uses, tuple(params.items()), slots, scope.recording, scope.layer))
        self._latest = list(zip(results, slots, strict=True))
        return results

    def differentiate(self, derivative: Derivative) -> None:
        def uses(items: Sequence[Any]) -> list[Any]:
            return [self._use(each) if isinstance(each, Tensor) else each for each in items]

        # An op's own result keeps what a rule for `vmap` may add to it in a replay.
        latest = {id(tensor): _Use(slot, slot) for tensor, slot in self._latest}
        outputs = tuple([latest.get(id(each)) or self._use(each) for each in derivative.results])
        noted = derivative._replace(results=(), operands=uses(derivative.operands), saved=uses(derivative.saved))
        join_tape(derivative)
        self._events.append(_Join(outputs, self._add_slots(derivative.results), noted))

    def track(self, x: Tensor) -> Tensor:
        result = tracked(x)
        if scope.recording and x._origin and result._origin and x._origin in self._origin_slots:
            self._origin_slots[result._origin] = self._origin_slots[x._origin]
        return result

    def draw(self, sample: Sample, proceed: Callable[[Sample], Tensor]) -> Tensor:
        """All the steps' numbers are drawn before the loop."""
        with scope.set(trace=self._outer_trace, interpreters=self._outer_stack):
            drawn = draw(sample.repeated(self._length))._live()
        return self.add_sliced(drawn)._detached()

    def _add_slots(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        first = len(self._nodes)
        for slot, tensor in enumerate(tensors, first):
            self._nodes.append(node := self._trace.node(tensor._value))
            self._value_slots[node] = slot
            if tensor._origin is not None:
                self._origin_slots[tensor._origin] = slot
        return tuple(range(first, len(self._nodes)))

    def _use(self, x: Tensor) -> _Use:
        value, origin = x._value, self._origin_slots.get(x._origin) if x._origin else None
        if isinstance(value, Literal):
            return _Use(_Number(value.number.tobytes(), value.dtype, value.device, value.layout.shape), origin)
        node = self._trace.node(value)
        return _Use(origin if origin is not None and self._nodes[origin] is node else self._value_slots[node], origin)


class _BodyTrace(Trace):
    """What the body reads of Python's state is the concern of the `outer` trace, if there is one."""

    def __init__(self, live: Callable[[Tensor], Tensor], outer: Trace | None) -> None:
        super().__init__("scan")
        self._live, self._outer = live, outer
        self._assigned: dict[tuple[int, str], tuple[object, Tensor | None]] = {}
        if outer is not None:
            self.outside = outer.outside

    def live(self, tensor: Tensor) -> Tensor:
        return self._live(tensor)

    def watch(self, key: Hashable, read: Callable[[], Any], label: str) -> None:
        if self._outer is not None:
            self._outer.watch(key, read, label)

    def read(self, owner: object, name: str) -> Tensor | None:
        if (id(owner), name) in self._assigned:
            return self._assigned[id(owner), name][1]
        is_from_outside = not isinstance(owner, Tensor) or self.live(owner) is not owner
        return self._outer.read(owner, name) if self._outer and is_from_outside else tensor_attribute(owner, name)

    def write(self, owner: object, name: str, content: Tensor | None) -> None:
        """An attribute may be set for a while, as `functional_call` does, if it is then put back."""
        self._assigned.pop((id(owner), name), None)
        if self.read(owner, name) is not content:
            self._assigned[id(owner), name] = owner, content

    def refuse_assignments(self) -> None:
        for (_, name), (owner, _) in self._assigned.items():
            action = f"setting the {name.lstrip('_')} of a {type(owner).__name__}"
            raise self.refusal(action, "put the tensor in the carry, or write into it with x[...] = value")

    def operand(self, *args: Any) -> NoReturn:
        raise self.refusal("an optimizer's step", "put the parameters in the carry, and update them with pn.grad")

    def host_call(self, *args: Any) -> NoReturn:
        raise self.refusal("an exchange between processes", "make it after the loop")

    def refusal(self, action: str, remedy: str) -> PortanetError:
        return TransformError(f"scan: the body is traced only once, so {action} is not allowed in it; {remedy}")
