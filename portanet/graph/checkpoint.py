"""Activation checkpointing (rematerialization): saves memory by recomputing activations in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from portanet.core.journal import Journal
from portanet.core.scope import scope
from portanet.core.symbol import Symbol, holds_symbol
from portanet.core.tape import Entry, Leaf, Origin, Saved, ancestry, identity_entry
from portanet.core.tape_template import TapeTemplate
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.core.values import Batched, Level, Value, unbatched
from portanet.dtypes import bool_
from portanet.errors import DTypeError
from portanet.graph.batching import Batching
from portanet.graph.step import Recorder
from portanet.graph.trees import leaves

R = TypeVar("R")
_Levels: TypeAlias = tuple[tuple[Level, bool], ...]  # those around a value, outermost vmap first


def checkpoint(fn: Callable[..., R], *args: Any, **kwargs: Any) -> R:
    """`fn(*args, **kwargs)`, keeping for the backward pass only what `fn` read from outside.

    The backward pass repeats the ops that made the rest, but not the Python code around them. So dropout masks are the
    same, and running statistics, hooks and any other effect happen once. Results may nest in containers.
    """
    if not callable(fn):
        raise DTypeError(
            f"checkpoint: expected a module or a function, not {type(fn).__name__}; write checkpoint(block, x)"
        )
    if Symbol.is_in_use and holds_symbol((*args, *kwargs.values())):
        return cast(R, Symbol(checkpoint, (fn, *args), kwargs))
    if not scope.recording or any(isinstance(each, Recorder) for each in scope.interpreters):  # scan recomputes anyway
        return fn(*args, **kwargs)
    journal, start, stack = Journal(), identity_entry(None).serial, scope.interpreters
    levels = [each for each in stack if isinstance(each, Batching)]
    # Under every vmap, so that it notes the ops that are really run.
    with scope.set(interpreters=(*stack[: len(stack) - len(levels)], journal, *levels), offload=None):
        result = fn(*args, **kwargs)

    def is_inside(origin: Origin | None) -> bool:
        return origin is not None and origin.entry.serial > start and not isinstance(origin.entry, Leaf)

    # Each level of vmap has a tape. The outermost that `fn` added to is replaced: it keeps the others' values too.
    handles, made = [each._live() for each in leaves(Tensor, result)], dict[int, Tensor]()
    for level in reversed(levels):
        made = {id(each): each for each in handles if level.owns(each) and is_inside(each._origin)} or made
        handles = [level.split(each)[0] for each in handles]
    made = {id(each): each for each in handles if is_inside(each._origin)} or made
    if not made:
        return result
    roots = [each._origin for each in made.values() if each._origin]
    entries = [each for each in ancestry([root.entry for root in roots], since=start) if not isinstance(each, Leaf)]
    sources = list(dict.fromkeys(each for entry in entries for each in entry.parents if each and not is_inside(each)))
    placeholder = literal(False, bool_, next(iter(made.values())).device)._value
    entry = _recomputing_entry(journal, roots, entries, sources, placeholder)
    for at, each in enumerate(made.values()):
        each._origin = Origin(entry, at)
    return result


def _recomputing_entry(
    journal: Journal, roots: Sequence[Origin], entries: Sequence[Entry], sources: Sequence[Origin], placeholder: Value
) -> Entry:
    """One tape entry in place of `entries`. Its pullback recomputes their saved values, then runs their pullbacks."""
    slots: dict[tuple[int, _Levels], int] = {}

    def slot(value: Value) -> int:
        return slots.setdefault((journal.number(unbatched(value)), _levels_of(value)), len(slots))

    template = TapeTemplate(roots, entries, sources, slot)
    recipe, given = journal.recipe([number for number, _ in slots])
    count = len(given)

    def pullback(cotangents: dict[int, Tensor], saved: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
        values = list(map(_batched, recipe.make([each._value for each in saved[:count]]), [each for _, each in slots]))
        return template.backward(values, [each._origin for each in saved[count:]], cotangents, wanted)

    # The sources are saved too, so that they are still right if this entry becomes part of another template.
    return Entry(
        pullback, sources, [*(Saved(each, None) for each in given), *(Saved(placeholder, each) for each in sources)]
    )


def _levels_of(value: Value) -> _Levels:
    return (*_levels_of(value.inner._value), (value.level, value.is_mapped)) if isinstance(value, Batched) else ()


def _batched(value: Value, levels: _Levels) -> Value:
    for level, is_mapped in levels:
        value = Batched(level, Tensor._of(value), is_mapped)
    return value
