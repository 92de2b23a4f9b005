"""Makes further objects for one kernel cheap.

pyopencl gives each kernel object an *invoker*, generated Python that sets its arguments. It keeps those only on disk,
and loading one takes as long as a hundred launches. It has no way to copy a kernel object together with its invoker.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import Any

from portanet.lru import LruCache

_GENERATOR = "generate_enqueue_and_set_args"

_invokers: LruCache[Hashable, Any] = LruCache(1024)
_replacing = Lock()


@contextmanager
def sharing_invokers() -> Iterator[None]:
    """In this block, pyopencl's generator is memoized. If a release of pyopencl renames it, that only costs time."""
    from pyopencl import invoker  # importing it opens a cache, whose folder is chosen when a device is opened

    with _replacing:
        generate = getattr(invoker, _GENERATOR, None)
        try:
            setattr(invoker, _GENERATOR, generate and partial(_memoized, generate))
            yield
        finally:
            setattr(invoker, _GENERATOR, generate)


def _memoized(generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    key = tuple([tuple(each) if isinstance(each, list) else each for each in (*args, *kwargs.values())])
    return _invokers.get(key) or _invokers.put(key, generate(*args, **kwargs))
