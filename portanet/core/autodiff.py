"""Reverse-mode autodiff: the one backward pass over the tape, behind `backward`, `grad` and `graph.gradient`."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ContextDecorator
from functools import partial
from typing import Any, Self

from portanet.core.scope import scope
from portanet.core.tape import Entry, Leaf, Origin, ancestry
from portanet.core.tensor import Tensor
from portanet.core.values import share
from portanet.errors import GradientError


class no_grad(ContextDecorator):  # noqa: N801
    """Record nothing for differentiation, in a `with` block or a decorated function."""

    def __init__(self) -> None:
        self._before: list[bool] = []

    def _recreate_cm(self) -> Self:  # a decorated function may run in several threads
        return type(self)()

    def __enter__(self) -> None:
        self._before.append(scope.recording)
        scope.recording = False

    def __exit__(self, *details: Any) -> None:
        scope.recording = self._before[-1]  # first, because Python may raise a pending Ctrl-C after any call
        self._before.pop()


def pull_back(
    seeds: Sequence[tuple[Origin, Tensor]], targets: Collection[Origin] | None = None, *, free: bool = False
) -> dict[Origin, Tensor]:
    """Backpropagate the seeds' cotangents to `targets`, by default every leaf. Targets not reached are left out.

    The rules run as ordinary ops: if recording is on, the results can be differentiated again.
    """
    since = min((target.entry.serial for target in targets), default=0) if targets is not None else 0
    entries = ancestry((origin.entry for origin, _ in seeds), since=since)
    if targets is None:
        targets = [Origin(entry) for entry in entries if isinstance(entry, Leaf)]
    targets = set(targets)
    leads_to_target: set[Entry] = set()

    def is_wanted(origin: Origin | None) -> bool:
        return origin is not None and (origin in targets or origin.entry in leads_to_target)

    for entry in entries:
        if entry.pullback is None and not isinstance(entry, Leaf):
            raise GradientError(
                "backward: an earlier backward() freed what this pass needs; "
                "compute the result again, or pass retain_graph=True to the earlier call"
            )
        if any(map(is_wanted, entry.parents)):
            leads_to_target.add(entry)

    pending: defaultdict[Entry, dict[int, Tensor]] = defaultdict(dict)

    def send(origin: Origin, cotangent: Tensor) -> None:
        arrived = pending[origin.entry]
        arrived[origin.output] = arrived[origin.output] + cotangent if origin.output in arrived else cotangent

    results: dict[Origin, Tensor] = {}
    with scope.set(slots=None, layer=scope.layer, phase=scope.phase + 1, offload=None):
        for origin, cotangent in seeds:
            send(origin, cotangent)
        for entry in reversed(entries):
            cotangents = pending.pop(entry, {})
            results |= {Origin(entry, at): each for at, each in cotangents.items() if Origin(entry, at) in targets}
            if entry not in leads_to_target:
                continue
            if cotangents:
                scope.layer = entry.layer
                wanted = [is_wanted(parent) for parent in entry.parents]
                for parent, sent in zip(entry.parents, _pull(entry, cotangents, wanted), strict=True):
                    if parent is not None and sent is not None and is_wanted(parent):
                        send(parent, sent)
            if free:
                entry.free()
    return results


def _pull(entry: Entry, cotangents: dict[int, Tensor], wanted: list[bool]) -> Sequence[Tensor | None]:
    assert entry.pullback is not None
    saved = [
        Tensor._of(share(value), Origin(entry, origin) if isinstance(origin, int) else origin)
        for value, origin in entry.saved
    ]
    if scope.detector is None:
        return entry.pullback(cotangents, saved, wanted)
    return scope.detector.backward(entry, partial(entry.pullback, cotangents, saved, wanted), cotangents)
