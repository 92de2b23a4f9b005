"""`pn.jit`: caches a function's compiled traces, and picks the one whose key and guards match each call."""

import gc
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

from portanet import settings
from portanet.core.placement import current_choice
from portanet.core.scope import scope
from portanet.core.snapshot import snapshot
from portanet.core.symbol import Symbol, holds_symbol
from portanet.core.tensor import Tensor
from portanet.engines.specs import KernelSpec
from portanet.errors import DTypeError, PortanetWarning
from portanet.graph.recording import Recording

P = ParamSpec("P")
R = TypeVar("R")
_Entry: TypeAlias = tuple[tuple[Hashable, ...], Recording]  # with the key of its calls

_MOST_SPECIALIZED, _MOST_FOR_ANY_SIZE = 32, 256  # recordings
_REPLAYS_BEFORE_SPECIALIZING = 256  # a count, since a choice by the clock would keep results from repeating
_RECORDINGS_BEFORE_WARNING = 8
_MODES = (
    "pn.no_grad",
    "the default engine",
    "the precision",
    "the enclosing module's precision",
    "offload_activations",
)


def jit(fn: Callable[P, R], *, specialize: bool | None = None) -> Callable[P, R]:
    """`fn`, traced once for each kind of call and then replayed as fused kernels.

    The result is `fn`'s, within rounding, and is differentiable. Tensors that `fn` reads or writes are found and
    followed, as are optimizers' hyperparameters. If a global, a closure's variable or an attribute that it read has
    changed, it is traced again. So it is for a new size, but then with kernels that serve every size. docs/jit.md has
    the rules.

    Args:
        specialize: True builds kernels for each shape, and False only kernels for any size. Either makes a call's
            rounding independent of the calls before it. By default the first shape has its own kernels, as do those
            that recur for long.
    """
    if not callable(fn):
        raise DTypeError(f"jit: expected a function or a module, not {type(fn).__name__}")
    if not isinstance(specialize, bool | None):
        raise DTypeError(f"jit: specialize is True, False or None, not {specialize!r}")
    recordings = _Recordings(fn, specialize)

    def compiled(*args: P.args, **kwargs: P.kwargs) -> R:
        is_symbolic = Symbol.is_in_use and holds_symbol((*args, *kwargs.values()))
        if is_symbolic or runs_plainly():
            return fn(*args, **kwargs)
        recording, found = recordings.find(args, kwargs)
        return cast(R, recording.replay(found, jit if recording.is_specialized else _for_any_size))

    vars(compiled)["_recordings"] = recordings
    return update_wrapper(compiled, fn, updated=())


def recordings_of(compiled: Callable[..., Any]) -> "_Recordings":
    return cast(_Recordings, vars(compiled)["_recordings"])


def runs_plainly() -> bool:
    """Whether a compiled function is now to be called as it was written."""
    return bool(scope.interpreters or scope.detector or not settings.jit_enabled())


def modes() -> tuple[Hashable, ...]:
    """What a trace depends on besides what the function reads, in the order of `_MODES`."""
    return scope.recording, str(current_choice()), scope.precision, scope.slots, scope.offload is None


_for_any_size = partial(jit, specialize=False)


class _Recordings:
    def __init__(self, fn: Callable[..., Any], specialize: bool | None) -> None:
        self._fn, self._specialize = fn, specialize
        self._latest_first: list[_Entry] = []
        self._has_overflowed = False  # whether there have been more sizes than are kept
        self._causes: Counter[str] = Counter()  # of each compilation after the first
        self._by_line = False  # whether to guard only the lines that ran: slow, so off until a guard fails
        self._dropped_models: WeakValueDictionary[int, object] = WeakValueDictionary()
        self._alternates = False  # whether a dropped model has come back: dropping recordings then frees nothing

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Recording, list[Any]]:
        """The recording for a call, which is made if need be, and what its probes find."""
        tensors: list[Tensor] = []
        given = [snapshot(arg, tensors.append) for arg in (*args, *kwargs.values())]
        key = (*modes(), *given, tuple(kwargs))
        for entry in self._latest_first:  # replaced, never changed, so that threads need no lock
            if entry[0] == key and (found := entry[1].match(tensors)) is not None:
                if entry[1].replays == _REPLAYS_BEFORE_SPECIALIZING and self._may_specialize(entry[1]):
                    self._latest_first = [other for other in self._latest_first if other is not entry]
                    entry, found = self._record(key, args, kwargs, built=None)
                break
        else:
            entry, found = self._record_new_kind(key, args, kwargs, tensors)
        if not self._latest_first or entry is not self._latest_first[0]:
            self._put_first(entry)
        return entry[1], found

    def _may_specialize(self, recording: Recording) -> bool:
        """Only while there is room: shapes that pushed one another out would compile for ever."""
        has_room = sum(each.is_specialized for _, each in self._latest_first) < _MOST_SPECIALIZED
        return self._specialize is None and not recording.is_specialized and has_room

    def _record_new_kind(
        self, key: tuple[Hashable, ...], args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> tuple[_Entry, list[Any]]:
        """Sizes that have changed may well change again, so the kernels that they reach take them as arguments."""
        known = self._latest_first
        alike = [] if self._specialize else [each for its_key, each in known if its_key == key]
        resized = next((each for each in alike if each.fits_other_sizes(tensors)), None)
        is_costly = known and (resized is None or self._has_overflowed)
        cause = self._what_changed(key, self._argument_names(len(args), kwargs), tensors) if is_costly else None
        self._by_line = self._by_line or any(each.has_outside_changed() for _, each in known)
        self._latest_first = [each for each in known if not self._should_drop(each[1])]
        is_for_any_size = resized is not None or self._specialize is False
        built = (resized.specialized_kernels() if resized else ()) if is_for_any_size else None
        entry, found = self._record(key, args, kwargs, built)
        self._alternates |= any(id(model) in self._dropped_models for model in entry[1].models())
        if cause is not None:
            self._note_recompilation(cause)
        return entry, found

    def _record(
        self,
        key: tuple[Hashable, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        built: Collection[KernelSpec] | None,
    ) -> tuple[_Entry, list[Any]]:
        names = self._argument_names(len(args), kwargs)
        with _without_garbage_collection():
            recording, found = Recording.make(self._fn, args, kwargs, names, by_line=self._by_line, built=built)
        return (key, recording), found

    def _put_first(self, entry: _Entry) -> None:
        """The recording that has gone unused the longest makes room, if there are too many of its sort."""
        entries = [entry, *[each for each in self._latest_first if each is not entry]]
        is_specialized = entry[1].is_specialized
        alike = [each for each in entries if each[1].is_specialized == is_specialized]
        if len(alike) > (_MOST_SPECIALIZED if is_specialized else _MOST_FOR_ANY_SIZE):
            entries.remove(alike[-1])
            self._has_overflowed |= not is_specialized
        self._latest_first = entries

    def _should_drop(self, recording: Recording) -> bool:
        if self._alternates or not recording.is_obsolete():
            return False
        self._dropped_models.update({id(model): model for model in recording.models(only_replaced=True)})
        return True

    def _what_changed(self, key: tuple[Hashable, ...], names: list[str], tensors: list[Tensor]) -> str:
        last_key, last = self._latest_first[0]
        changed = [name for name, now, before in zip((*_MODES, *names), key, last_key, strict=False) if now != before]
        if changed or key != last_key:
            return changed[0] if changed else "the list of arguments"
        return last.mismatch(tensors, []) or "a value that it reads"

    def _note_recompilation(self, cause: str) -> None:
        self._causes[cause] += 1
        if self._causes.total() + 1 == _RECORDINGS_BEFORE_WARNING:
            name = getattr(self._fn, "__name__", type(self._fn).__name__)
            warnings.warn(
                f"jit has now compiled {name} {_RECORDINGS_BEFORE_WARNING} times, most often because "
                f"{self._causes.most_common(1)[0][0]} changed; keep changing numbers in tensors, pass changing models "
                f"as arguments, and keep to {_MOST_FOR_ANY_SIZE} shapes",
                PortanetWarning,
                stacklevel=5,
            )

    def _argument_names(self, positional: int, kwargs: dict[str, Any]) -> list[str]:
        try:
            parameters = inspect.signature(getattr(self._fn, "forward", self._fn)).parameters.values()
        except (TypeError, ValueError):
            parameters = {}.values()
        named = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        names = [repr(named[at]) if at < len(named) else str(at) for at in range(positional)]
        return [f"the argument {name}" for name in (*names, *map(repr, kwargs))]


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A trace makes so many objects that the collector would spend a fifth of the time searching live ones."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
