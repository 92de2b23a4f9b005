"""One trace of a function under jit: when it applies, and how to replay it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import count
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from portanet.core.containers import SelfGuarding, items_of
from portanet.core.guards import ATTRIBUTE_CHANGES, BUILT_IN_CONTAINERS, Guard, Guards, parts_of
from portanet.core.locations import attributes_of
from portanet.core.scope import scope
from portanet.core.snapshot import snapshot
from portanet.core.tape import Leaf, Origin
from portanet.core.tensor import Tensor
from portanet.core.trace import Locator, Trace, describe, without_sizes
from portanet.core.transfer import as_number
from portanet.core.values import Stored, Value
from portanet.engines.interrupts import CriticalSection
from portanet.engines.specs import KernelSpec
from portanet.errors import TraceError
from portanet.graph.jit_tape import Compiler, SavedTape
from portanet.graph.trees import map_leaves


@dataclass(frozen=True, slots=True)
class _Handle:
    """Stands for a tensor in a replay. The probed tensors are numbered first, then those that the replay creates."""

    number: int


class _Change(NamedTuple):
    """What a replay does to a tensor: gives it one of the program's outputs, another origin, or both."""

    handle: int
    output: int | None
    has_new_origin: bool


class Recording:
    @classmethod
    def make(
        cls,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        names: Sequence[str],
        *,
        by_line: bool,
        built: Collection[KernelSpec] | None,
    ) -> tuple[Self, list[Any]]:
        """Trace and compile one call. Returns the recording, and what `match` would find for that call.

        Given the specialized kernels that are `built` already, it specializes no others.
        """
        trace = Trace(getattr(fn, "__name__", type(fn).__name__))
        positions = count()

        def shadowed(argument: Any, name: str) -> Any:
            if _is_array_data(argument):
                raise TraceError(f"jit: {name} holds a NumPy array, which a replay cannot follow; pass pn.asarray(...)")
            trace.outside.add_argument(argument, name)

            def shadow(tensor: Tensor) -> Tensor | None:
                position = next(positions)
                return trace.probe(
                    tensor, lambda arguments, found: arguments[position], f"the shape or layout of {name}"
                )

            return map_leaves(Tensor, shadow, argument)

        given = [shadowed(each, name) for each, name in zip((*args, *kwargs.values()), names, strict=True)]
        with scope.tracing(None), scope.tracing(trace):  # twice, since Ctrl-C can skip one block's exit
            before = [snapshot(each) for each in given]
            named = dict(zip(kwargs, given[len(args) :], strict=True))
            result, outside = trace.outside.run(fn, given[: len(args)], named, by_line=by_line)
            for each, name, was in zip(given, names, before, strict=True):
                if snapshot(each) != was:
                    raise TraceError(
                        f"jit: the function changed what {name} holds, which a replay cannot repeat; "
                        "return the new contents, or write into the tensors with x[...] = value"
                    )
            result = map_leaves(Tensor, trace.live, result)
        for guard in trace.guards.values():
            if not guard.holds():
                raise TraceError(
                    f"jit: the function changed what {guard.label} holds, which a replay cannot repeat; "
                    "fill it before the call, and write into its tensors with x[...] = value"
                )
        for guard in outside:
            trace.adopt(guard)
        return cls(trace, result, outside, built), trace.release()

    def __init__(
        self, trace: Trace, result: Any, outside: Sequence[Guard], built: Collection[KernelSpec] | None
    ) -> None:
        self.is_specialized, self.replays = built is None, 0
        self._outside = [guard for guard in outside if guard in trace.guards]
        self._owners = [guard for guard in self._outside if guard.is_large or _holds_memory(guard.read())]
        self._probes, self._guards = trace.probes, Guards(trace.guards.values())
        self._follows_variables = trace.follows_variables
        self._shapes = [None if each is None else each.shape for each in trace.found]
        self._operands = trace.operands
        self._inputs = list(trace.shadows)
        made: dict[int, tuple[int, Tensor]] = {}

        def handle(tensor: Tensor) -> _Handle:
            number = trace.probe_behind(tensor)
            if number is None:
                number = made.setdefault(id(tensor), (len(trace.probes) + len(made), tensor))[0]
            return _Handle(number)

        self._result = map_leaves(Tensor, handle, result)
        self._cells: list[tuple[Locator, str, _Handle | None]] = [
            (cell.owner, cell.name, None if cell.content is None else handle(cell.content))
            for cell in trace.cells.values()
            if cell.is_written
        ]
        self._discarded_gradients = [
            cell.owner for cell in trace.cells.values() if cell.name == "_grad" and not cell.was_read
        ]
        # A leaf that the function made and returns keeps its gradient.
        self._gradients = [
            (number, handle(tensor._grad)) for number, tensor in list(made.values()) if tensor._grad is not None
        ]
        self._made = len(made)

        outputs: list[Value] = []
        origins: list[Origin | None] = []
        donors: dict[int, int] = {}
        self._changes: list[_Change] = []

        def change(number: int, tensor: Tensor, *, has_new_value: bool, has_new_origin: bool) -> None:
            if has_new_value or has_new_origin:
                self._changes.append(_Change(number, len(outputs) if has_new_value else None, has_new_origin))
            outputs.extend([tensor._value] if has_new_value else [])
            origins.extend([tensor._origin] if has_new_origin else [])

        for position, (number, shadow) in enumerate(trace.shadows.items()):
            is_written = shadow.tensor._value is not shadow.value
            donors |= {len(outputs): position} if is_written else {}
            is_rerouted = shadow.tensor._origin is not shadow.origin
            change(number, shadow.tensor, has_new_value=is_written, has_new_origin=is_rerouted)
        for number, tensor in made.values():
            change(number, tensor, has_new_value=True, has_new_origin=tensor._origin is not None)

        sources = {shadow.origin: number for number, shadow in trace.shadows.items() if shadow.origin is not None}
        self._tape = SavedTape(origins, sources)
        self._first_residual = len(outputs)
        self._has_writes = bool(self._cells) or any(each.handle < len(self._probes) for each in self._changes)
        outputs += self._tape.residuals
        self._program = trace.compile(outputs, donors, specialize=self.is_specialized, built=built)

    def match(self, arguments: Sequence[Tensor]) -> list[Any] | None:
        """What the probes find for a call, or None if this recording does not apply to it."""
        found: list[Any] = []
        return None if self.mismatch(arguments, found) else found

    def fits_other_sizes(self, arguments: Sequence[Tensor]) -> bool:
        """Whether a call differs from this one's in the lengths of some axes, and in nothing else."""
        found: list[Any] = []
        seen: dict[int, int] = {}
        is_resized = False
        for number, probe in enumerate(self._probes):
            found.append(probe.locate(arguments, found))
            if without_sizes(describe(found[number], seen, number)) != without_sizes(probe.expected):
                return False
            is_resized |= found[number] is not None and found[number].shape != self._shapes[number]
        return is_resized and self._guards.first_broken() is None

    def specialized_kernels(self) -> set[KernelSpec]:
        return {spec for spec in self._program.plan.specs() if spec.specialize} if self._program else set()

    def holds_apart_from_attributes(self) -> bool:
        """Whether a replay would find what the last did, provided that no module's attribute has been set."""
        return self._guards.hold_apart_from_attributes() and not self._follows_variables

    def has_outside_changed(self) -> bool:
        return not all(guard.holds() for guard in self._outside)

    def is_obsolete(self) -> bool:
        """Whether a variable that held a model or a tensor has changed. This recording would keep the old one alive."""
        return not all(guard.holds() for guard in self._owners)

    def models(self, *, only_replaced: bool = False) -> list[SelfGuarding]:
        """The modules and optimizers that it found under names outside the function."""
        guards = [guard for guard in self._owners if not (only_replaced and guard.holds())]
        return [guard.expected for guard in guards if isinstance(guard.expected, SelfGuarding)]

    def mismatch(self, arguments: Sequence[Tensor], found: list[Any]) -> str | None:
        """The label of the first probe or guard that fails, if any. What the probes find is appended to `found`."""
        seen: dict[int, int] = {}
        for number, probe in enumerate(self._probes):
            found.append(probe.locate(arguments, found))
            if describe(found[number], seen, number) != probe.expected:
                return probe.label
        return self._guards.first_broken()

    def replay(self, found: list[Any], compile_backward: Compiler) -> Any:
        """Run the recording. Ctrl-C cancels it before its first write, and after that is deferred until its last."""
        self.replays += 1
        if not self._has_writes:
            return self._apply(self._run(found), found, compile_backward)
        writing = CriticalSection()
        try:
            outputs = self._run(found, writing.begin)
            writing.begin()
            return self._apply(outputs, found, compile_backward)
        finally:
            writing.end()

    def _run(self, found: list[Any], before_overwriting: Callable[[], None] | None = None) -> list[Stored]:
        if self._program is None:
            return []
        numbers = [as_number(read(), dtype) for read, dtype in self._operands]
        for owner in self._discarded_gradients:  # last step's gradients free their buffers for this step's
            owner((), found)._grad = None
        return self._program.run([found[number]._value for number in self._inputs], numbers, before_overwriting)

    def _apply(self, outputs: list[Stored], found: list[Any], compile_backward: Compiler) -> Any:
        origins = iter(self._tape.attach(outputs[self._first_residual :], found, compile_backward))
        handles: list[Any] = found + [None] * self._made
        for number, output, has_new_origin in self._changes:
            if handles[number] is None:
                assert output is not None
                handles[number] = Tensor._of(outputs[output])
            elif output is not None:
                handles[number]._value = outputs[output]
            if has_new_origin:
                origin = next(origins)
                handles[number]._origin = Origin(Leaf(handles[number])) if origin is Leaf else origin
        ATTRIBUTE_CHANGES.count += len(self._cells)
        for owner, name, content in self._cells:
            object.__setattr__(owner((), found), name, None if content is None else handles[content.number])
        for number, gradient in self._gradients:
            handles[number]._grad = handles[gradient.number]
        return map_leaves(_Handle, lambda handle: handles[handle.number], self._result)


def _is_array_data(argument: Any) -> bool:
    """An array in a container of any other class, such as a dataclass, counts as one of its settings."""
    if isinstance(argument, list | tuple | dict):
        return any(_is_array_data(item) for _, item in items_of(argument))
    return isinstance(argument, np.ndarray)


def _holds_memory(value: Any, depth: int = 3) -> bool:
    if isinstance(value, Tensor | SelfGuarding | np.ndarray):
        return True
    if not depth or isinstance(value, type | ModuleType | FunctionType):
        return False
    inside = parts_of(value) if isinstance(value, BUILT_IN_CONTAINERS) else attributes_of(value).values()
    return any(_holds_memory(each, depth - 1) for each in ([value.__self__] if type(value) is MethodType else inside))
