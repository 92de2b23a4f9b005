"""Names the nest of running modules for the profiler, as in `Net/blocks.0:Block/up:Linear`."""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import TYPE_CHECKING

from portanet.core.profiler import LAYER_SEPARATOR
from portanet.core.scope import scope

if TYPE_CHECKING:
    from portanet.nn.module import Module


class _LayerPath(str):
    """A path that knows its module. So `scope.layer` alone is enough to name the layers inside it."""

    module: weakref.ref[Module]
    inner: dict[int, _LayerPath]

    @cached_property
    def names(self) -> dict[int, str]:
        """The shortest name of each module in this one, by id. It leads through containers, which are not called."""
        module = self.module()
        with scope.tracing(None):  # a compiled function does not depend on these reads
            named = [] if module is None else sorted(module._walk(), key=lambda item: item[0].count("."))
        _searched.update(id(each) for _, each in named)
        return {id(each): name for name, each in reversed(named)}


_outermost: dict[int, _LayerPath] = {}
_searched: set[int] = set()


def inside(outer: str, module: Module) -> str:
    """The path of `module` when it is called from the layer `outer`. Only the first call has to work it out."""
    known = outer.inner if isinstance(outer, _LayerPath) else {} if outer else _outermost
    key = id(module)
    path = known.get(key)
    if path is None:
        name = outer.names.get(key) if isinstance(outer, _LayerPath) else None
        step = ":".join(filter(None, [name, type(module).__name__])).replace(LAYER_SEPARATOR, "_")
        path = _LayerPath(LAYER_SEPARATOR.join(filter(None, [outer, step])))
        path.module, path.inner = weakref.ref(module, lambda _: known.pop(key, None)), {}
        known[key] = path
    return path


def members_changed(module: Module) -> None:
    if id(module) in _searched:
        _searched.clear()
        _outermost.clear()
