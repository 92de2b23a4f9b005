"""Op dispatch: every op and its derivative enter the stack of interpreters here, and under it the op is launched.

An eager op is a small trace too. It is compiled once for each signature of its operands, so a decomposition runs fused.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial, update_wrapper
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, Self, cast

from portanet.compiler.nodes import Node, arranged, copy
from portanet.core.interpreter import Derivative, join_tape
from portanet.core.program import Program
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.trace import Trace
from portanet.core.values import Batched, Literal, Stored, Value, escaped_vmap, share
from portanet.dtypes import DType
from portanet.errors import EngineError, TraceError
from portanet.layout import Layout
from portanet.lru import LruCache

_programs: LruCache[Hashable, Program] = LruCache(4096)
_value_of: Callable[[Tensor], Value] = attrgetter("_value")
_signature_of = methodcaller("signature")


class Like(NamedTuple):
    """What a derivative rule may know of its operand without keeping it in memory."""

    dtype: DType
    layout: Layout


class Op:
    """`body(*operands, **params)` computes one tensor from tensors and hashable parameters, out of other ops.

    An op with derivative rules always runs as one fused program. One with none does too, until a gradient is wanted:
    then its body runs op by op, and is differentiated as any other code.
    """

    def __init__(self, body: Callable[..., Any], name: str | None = None) -> None:
        update_wrapper(self, body)
        self.name = name or body.__name__.lstrip("_")
        self._body = body
        self._rules: list[tuple[Callable[..., Tensor], tuple[str, ...]] | None] | None = None
        self._operand_names: list[str] = []
        self._is_variadic = False
        self.batch_rule: Callable[..., Any] | None = None
        self.takes_shared_operands = False

    def derivatives(self, **rules: Callable[..., Tensor] | None) -> Op:
        """Give a VJP rule for each operand, by name and in order, or None for an operand that has no gradient.

        A rule asks for what it needs by naming its arguments: `grad` (the result's cotangent), `out` (the result),
        `like` (its own operand's dtype and layout), any operand, any parameter. Only what a needed rule names is kept.
        """
        self._operand_names, self._is_variadic = list(rules), False
        self._rules = [rule and (rule, tuple(inspect.signature(rule).parameters)) for rule in rules.values()]
        return self

    def derivative_of_each(self, rule: Callable[..., Tensor]) -> Op:
        """One rule for any number of operands. It may also ask for `position`, its own operand's."""
        self.derivatives(each=rule)
        self._is_variadic = True
        return self

    def batching(self, rule: Callable[..., Tensor | Sequence[Tensor] | None]) -> Self:
        """Give the rule for `vmap`. An op that has none, or whose rule returns None, has its body mapped instead.

        `rule(*operands, **params)` gets and returns tensors that have the examples along a new first axis. If it names
        `mapped`, it gets that flag for each operand, and an operand that all examples share comes as it is.
        """
        self.batch_rule, self.takes_shared_operands = rule, "mapped" in inspect.signature(rule).parameters
        return self

    def batched_as_it_is(self) -> Self:
        """For an op that treats any leading axes alike."""
        return self.batching(lambda *operands, **params: self._one_or_several(operands, params))

    def batched_along_axis(self) -> Self:
        """For an op that treats all axes alike but its `axis`."""
        return self.batching(
            lambda *operands, axis, **params: self._one_or_several(operands, {"axis": axis + 1, **params})
        )

    def _one_or_several(self, operands: Sequence[Tensor], params: dict[str, Hashable]) -> list[Tensor]:
        return [self(*operands, **params)] if needs_gradient(operands) else self.apply(operands, params)

    def __call__(self, *operands: Tensor, **params: Hashable) -> Tensor:
        if scope.trace is not None:
            operands = tuple(map(scope.trace.live, operands))
        if not needs_gradient(operands):
            return self.apply(operands, params)[0]
        if self._rules is None:
            with scope.set(slots=None):
                return cast(Tensor, self._body(*operands, **params))
        (out,) = self.apply(operands, params)
        if out.dtype.is_float:
            self._join_tape(out, operands, params)
        return out

    def several(self, *operands: Tensor, **params: Hashable) -> list[Tensor]:
        """Call a body that returns several tensors. Nothing joins the tape."""
        return self._apply_untaped([operand._live() for operand in operands], params, 0)

    def update(self, targets: Sequence[Tensor], *operands: Tensor, **params: Hashable) -> list[Tensor]:
        """Call `body(*targets, *operands)` and make its results the targets' values, in place unless they are shared.

        Any further results are returned. Nothing joins the tape.
        """
        targets = [target._live() for target in targets]
        # An operand that is also a target must not be overwritten: `share` counts it as another holder.
        given = targets + [Tensor._of(share(operand._live()._value)) for operand in operands]
        if scope.detector is None:
            results = self._apply_untaped(given, params, len(targets))
        else:  # not in place, so that an anomaly leaves the targets as they were
            results = scope.detector.forward("an update", partial(self._apply_untaped, given, params, 0), given)
        for target, result in zip(targets, results, strict=False):
            target._assign(result._value)
        return results[len(targets) :]

    def _apply_untaped(self, operands: Sequence[Tensor], params: dict[str, Hashable], overwrite: int) -> list[Tensor]:
        if not scope.interpreters:
            return self._launch(operands, params, overwrite)
        with scope.set(recording=False):
            return self.apply(operands, params, overwrite)

    def apply(self, operands: Sequence[Tensor], params: dict[str, Hashable], overwrite: int = 0) -> list[Tensor]:
        """Hand the op to the top interpreter. The results may take the buffers of the first `overwrite` operands."""
        if stack := scope.interpreters:
            with scope.set(interpreters=stack[:-1]):
                return stack[-1].apply(self, operands, params, overwrite)
        return self._launch(operands, params, overwrite)

    def _launch(self, operands: Sequence[Tensor], params: dict[str, Hashable], overwrite: int) -> list[Tensor]:
        values = list(map(_value_of, operands))
        key = (self, overwrite, *params.items(), *map(_signature_of, values))
        program = _programs.get(key) or _programs.put(key, self._compile(values, params, overwrite))
        stored = [value for value in values if isinstance(value, Stored)]
        numbers = [value.number for value in values if type(value) is Literal]
        return list(map(Tensor._of, program.run(stored, numbers)))

    def _compile(self, values: Sequence[Value], params: dict[str, Hashable], overwrite: int) -> Program:
        self._check_operands(values)
        trace = Trace(self.name)
        with scope.tracing(trace), scope.set(layer=""):
            outputs = self.trace_into(trace, [trace.placeholder(value) for value in values], params, overwrite)
        if trace.probes:
            raise TraceError(f"{self.name}: an op cannot read or upload a tensor of its own; pass it as an operand")
        program = trace.compile(outputs, {at: at for at in range(overwrite)}, specialize=False)
        assert program is not None
        return program

    def trace_into(
        self, trace: Trace, values: Sequence[Value], params: dict[str, Hashable], overwrite: int
    ) -> Sequence[Value]:
        self._check_operands(values)
        return _as_replacements(trace, self._record(trace, values, params), values[:overwrite])

    def _record(self, trace: Trace, values: Sequence[Value], params: dict[str, Hashable]) -> Sequence[Value]:
        with scope.set(recording=False, slots=None, interpreters=(trace,)):
            return [result._value for result in self.decompose(list(map(Tensor._of, values)), params)]

    def decompose(self, operands: Sequence[Tensor], params: dict[str, Hashable]) -> list[Tensor]:
        """Run the body, op by op."""
        results = self._body(*operands, **params)
        return [result._live() for result in ([results] if isinstance(results, Tensor) else results)]

    def _check_operands(self, values: Sequence[Value]) -> None:
        for value in values:
            if type(value) is Batched:
                raise escaped_vmap()
            if value.device is not values[0].device:
                raise mixed_devices(self.name, values[0], value)

    def _join_tape(self, out: Tensor, operands: Sequence[Tensor], params: dict[str, Hashable]) -> None:
        assert self._rules is not None
        rules = self._rules * len(operands) if self._is_variadic else self._rules
        asked = {
            name
            for rule, operand in zip(rules, operands, strict=True)
            if rule and operand._is_taped()
            for name in rule[1]
        }
        if not asked:
            return
        kept: dict[str, Tensor | int] = {
            name: operand for name, operand in zip(self._operand_names, operands, strict=False) if name in asked
        }
        if "out" in asked:
            kept["out"] = 0
        names = list(kept)
        likes = [Like(operand._value.dtype, operand._value.layout) for operand in operands]

        def pullback(cotangents: dict[int, Tensor], saved: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
            offered: dict[str, Any] = {"grad": cotangents[0], **params, **dict(zip(names, saved, strict=True))}
            results: list[Tensor | None] = []
            for position, (rule, like, is_wanted) in enumerate(zip(rules, likes, wanted, strict=True)):
                offered.update(like=like, position=position)
                results.append(rule[0](*[offered[name] for name in rule[1]]) if rule and is_wanted else None)
            return results

        sources = [operand if rule else None for rule, operand in zip(rules, operands, strict=True)]
        join_tape(Derivative([out], sources, pullback, list(kept.values())))


class Primitive(Op):
    """An op whose body maps the compiler's nodes to a node, or to several."""

    def __init__(self, body: Callable[..., Node | list[Node]], name: str | None = None) -> None:
        super().__init__(body, name)
        self._rules, self._is_variadic = [None], True  # until it is given rules, no gradient flows through it

    def _record(self, trace: Trace, values: Sequence[Value], params: dict[str, Hashable]) -> Sequence[Value]:
        results = self._body(*map(trace.node, values), **params)
        return [trace.value(node, values[0].device) for node in ([results] if isinstance(results, Node) else results)]


class View(Op):
    """An op whose body maps its operand's layout to another. It launches nothing.

    If the body returns None, the operand is copied to row-major order and the body is called again. That is decided
    here and not by the caller, since a checkpoint replays the op on a value whose strides may differ.
    """

    def __init__(self, body: Callable[..., Layout | None]) -> None:
        super().__init__(body)

    def _launch(self, operands: Sequence[Tensor], params: dict[str, Hashable], overwrite: int) -> list[Tensor]:
        value = operands[0]._value
        if type(value) is Batched:
            raise escaped_vmap()
        if (layout := self._body(value.layout, **params)) is None:
            return self._launch(_row_major._launch(operands, {}, 0), params, 0)
        return [Tensor._of(value.view(layout))]

    def _record(self, trace: Trace, values: Sequence[Value], params: dict[str, Hashable]) -> Sequence[Value]:
        if (layout := self._body(values[0].layout, **params)) is None:
            return self._record(trace, _row_major._record(trace, values, {}), params)
        return [values[0].view(layout)]


_row_major = Primitive(copy)


def _as_replacements(trace: Trace, results: Sequence[Value], targets: Sequence[Value]) -> Sequence[Value]:
    """Results that replace targets keep those targets' order in memory, so that the same program serves again."""
    replacements = [
        new if isinstance(new, Literal) else trace.value(arranged(trace.node(new), old.layout.order), new.device)
        for new, old in zip(results, targets, strict=False)
    ]
    return [*replacements, *results[len(targets) :]]


def needs_gradient(operands: Sequence[Tensor]) -> bool:
    """Whether an op on these live tensors joins the tape."""
    if scope.recording:
        for operand in operands:
            if operand._origin is not None or (type(operand._value) is Batched and operand._is_taped()):
                return True
    return False


def mixed_devices(name: str, first: Value, second: Value) -> EngineError:
    return EngineError(
        f"{name}: one tensor is on {first.device} and another on {second.device}; move one with to_device, "
        "or a module with to"
    )
