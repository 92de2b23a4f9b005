"""The interpreter behind `vmap`: it turns each op on one example into ops on all of them."""

import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from portanet.core.dispatch import Op, Primitive
from portanet.core.interpreter import Derivative, Interpreter, Sample, add_entry, join_tape, with_own_entry
from portanet.core.scope import scope
from portanet.core.tape import Pullback
from portanet.core.tensor import Tensor
from portanet.core.values import Batched
from portanet.errors import TransformError
from portanet.ops.primitives import broadcast, total

R = TypeVar("R")


class Batching(Interpreter):
    """One level of `vmap`, over `size` examples."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._overwritten: list[tuple[weakref.ref[Tensor], Tensor]] = []  # each with what it held before

    def run(self, function: Callable[..., R], *args: Any, **kwargs: Any) -> R:
        with scope.set(interpreters=(*scope.interpreters, self)):
            return function(*args, **kwargs)

    # Between one example and all of them

    def example_of(self, inner: Tensor, is_mapped: bool = True) -> Tensor:
        """Nothing may write to `inner` afterwards."""
        return Tensor._of(Batched(self, inner, is_mapped))

    def owns(self, x: Tensor) -> bool:
        return type(x._value) is Batched and x._value.level is self

    def split(self, x: Tensor) -> tuple[Tensor, bool]:
        """`x` as the interpreters below see it, and whether that has an axis of examples."""
        value = x._value
        return (value.inner, value.is_mapped) if type(value) is Batched and value.level is self else (x, False)

    def stacked(self, x: Tensor) -> Tensor:
        """Every example's `x`, along the first axis."""
        inner, is_mapped = self.split(x)
        return inner if is_mapped else broadcast(inner, (self.size, *inner.shape))

    def _lifted(self, x: Tensor) -> Tensor:
        return x if self.owns(x) else self.example_of(x._alias(), is_mapped=False)

    # What passes down the stack

    def apply(self, op: Op, operands: Sequence[Tensor], params: dict[str, Hashable], overwrite: int) -> list[Tensor]:
        if not any(map(self.owns, operands)):
            return op.apply(operands, params, overwrite)
        inners, mapped = zip(*map(self.split, operands), strict=True)
        results = self._by_rule(op, operands, mapped, params) if any(mapped) else None
        if results is None:
            with scope.set(recording=False):  # `differentiate` comes next
                if any(mapped):
                    results = _mapped.apply(inners, {"op": op, "mapped": mapped, "params": tuple(params.items())})
                else:
                    results = op.apply(inners, params)
        return [self.example_of(each, any(mapped)) for each in results]

    def _by_rule(
        self, op: Op, operands: Sequence[Tensor], mapped: tuple[bool, ...], params: dict[str, Hashable]
    ) -> list[Tensor] | None:
        """A rule's ops join the tape outside this level by themselves."""
        if op.batch_rule is None:
            if isinstance(op, Primitive):
                raise TransformError(f"vmap: {op.name} cannot be batched; call it outside the function")
            return None
        with scope.set(slots=None):
            if op.takes_shared_operands:
                results = op.batch_rule(*[self.split(each)[0] for each in operands], mapped=mapped, **params)
            else:
                results = op.batch_rule(*map(self.stacked, operands), **params)
        return None if results is None else [results] if isinstance(results, Tensor) else list(results)

    def differentiate(self, derivative: Derivative) -> None:
        results, operands, pullback, saved, _ = derivative
        involved = [each for each in (*results, *operands, *saved) if isinstance(each, Tensor)]
        if not any(map(self.owns, involved)):
            return join_tape(derivative)
        is_mapped = any(self.split(each)[1] for each in involved)
        for result in results:  # if examples differ in anything, so may their cotangents
            lifted = self._lifted(result)
            result._value = Batched(self, self.stacked(lifted), True) if is_mapped else lifted._value
        add_entry(derivative._replace(operands=_each(self._lifted, operands), saved=_each(self._lifted, saved)))

        def inner(x: Tensor) -> Tensor:
            return self.split(x)[0]

        if _any_taped(_each(inner, operands)) and not _any_taped(_each(inner, results)):
            if is_mapped:
                flags = [[not isinstance(x, Tensor) or self.split(x)[1] for x in each] for each in (operands, saved)]
                pullback = _mapped_pullback(pullback, self.size, *flags)
            lowered = _each(inner, results), _each(inner, operands), pullback, _each(inner, saved)
            join_tape(Derivative(*lowered, derivative.kind))
        return None

    def track(self, x: Tensor) -> Tensor:
        """Even an `x` that the examples share has a gradient for each, so its entry is on this level's tape."""
        return with_own_entry(self._lifted(x))

    def draw(self, sample: Sample, proceed: Callable[[Sample], Tensor]) -> Tensor:
        return self.example_of(proceed(sample.repeated(self.size))._live())

    # Writes

    def note_write(self, target: Tensor) -> None:
        if not self.owns(target):
            self._overwritten.append((weakref.ref(target), target._alias()))
            target._origin = None  # it belongs to the tape outside

    def undo_escaping_writes(self) -> list[Tensor]:
        """Restore and return the tensors that were given examples, and have outlived the function."""
        if any(reference() is not None for reference, _ in self._overwritten):
            gc.collect()  # a local tensor may be held by a cycle alone
        escaped = [(target, before) for reference, before in self._overwritten if (target := reference()) is not None]
        self._overwritten = []
        for target, before in escaped:
            target._value, target._origin = before._value, before._origin
        return [target for target, _ in escaped]


@Op
def _mapped(
    *operands: Tensor, op: Op, mapped: tuple[bool, ...], params: tuple[tuple[str, Hashable], ...]
) -> list[Tensor]:
    """`op` for every example, still as one fused program."""
    level = Batching(operands[mapped.index(True)].shape[0])
    examples = [level.example_of(x) if is_mapped else x for x, is_mapped in zip(operands, mapped, strict=True)]
    return list(map(level.stacked, level.run(op.decompose, examples, dict(params))))


def _mapped_pullback(pullback: Pullback, size: int, mapped_operands: list[bool], mapped_saved: list[bool]) -> Pullback:
    """An operand that the examples share gets the sum of their cotangents."""

    def mapped(cotangents: dict[int, Tensor], saved: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
        level = Batching(size)
        given = {at: level.example_of(each) for at, each in cotangents.items()}
        kept = [level.example_of(x) if is_mapped else x for x, is_mapped in zip(saved, mapped_saved, strict=True)]
        results: list[Tensor | None] = []
        for each, is_mapped, is_wanted in zip(
            level.run(pullback, given, kept, wanted), mapped_operands, wanted, strict=True
        ):
            gradient = level.stacked(each) if each is not None and is_wanted else None
            results.append(gradient if gradient is None or is_mapped else total(gradient, axes=(0,)))
        return results

    return mapped


def _each(function: Callable[[Tensor], Tensor], items: Sequence[Any]) -> list[Any]:
    return [function(item) if isinstance(item, Tensor) else item for item in items]


def _any_taped(tensors: Sequence[Tensor | None]) -> bool:
    return any(each is not None and each._is_taped() for each in tensors)
