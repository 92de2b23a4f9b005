"""Finds the Python values that a traced function reads from outside itself, so that jit can guard them.

A *chain* such as `config.model["dropout"]`, which starts at a global, a closure's variable or a method's `self`, is
followed to its end and guarded there. The value at its end is *explored* in turn, so the bytecode of the functions that
are called is searched too.

An object *escapes* when it is passed on, as in `block(x, config)`, and may then turn up under any local name. So it is
guarded on each of its attributes that any of the code reads from a local.
"""

import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

from portanet.core.bytecode import Access, Line, lines_run, reads_of
from portanet.core.containers import SelfGuarding, container_kind, items_of
from portanet.core.guards import BUILT_IN_CONTAINERS, Guard, parts_of
from portanet.core.locations import ABSENT, Location, attributes_of, content_of, is_stored
from portanet.core.scope import scope
from portanet.core.snapshot import MOST_ITEMS
from portanet.core.tensor import Tensor

R = TypeVar("R")

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, object})
_MOST_ITEMS_EXPLORED = 64 * MOST_ITEMS  # in all containers together, since a global may be a whole dataset
_CERTAIN: Line = "", None  # marks a read that counts whichever lines ran


class _Escaped(NamedTuple):
    owner: object
    label: str
    attributes: set[str]


class Pure:
    """A callable that depends on nothing but its arguments, so that its code need not be searched."""


class OutsideReads:
    def __init__(self) -> None:
        self.held: set[int] = set()
        """The ids of the tensors that the code can reach other than at the end of a chain."""
        self._guards: dict[Hashable, Guard] = {}
        self._readers: defaultdict[Hashable, list[set[Line]]] = defaultdict(list)
        self._explored: dict[Hashable, object] = {}  # the values keep their ids from being used again
        self._pending: deque[tuple[Any, str]] = deque()  # in place of recursion, since objects may form a long chain
        self._items_left = _MOST_ITEMS_EXPLORED
        self._escaped: list[_Escaped] = []
        self._local_accesses: dict[Access, set[Line]] = {Access("method", "__call__"): {_CERTAIN}}
        self._packages = {"__main__"}  # those whose code is being compiled, which may be installed
        self._imports: set[str] = set()
        self._files: set[str] = set()

    def run(
        self, function: Callable[..., R], args: Sequence[Any], kwargs: dict[str, Any], *, by_line: bool
    ) -> tuple[R, list[Guard]]:
        """Call `function`, and guard what it read. What it changed itself gets no guard, or no call would match.

        `by_line` leaves out the reads in branches that were not taken, but slows the function by half.
        """
        inner = function.func if isinstance(function, partial) else function
        self._packages.add(_package(getattr(inspect.unwrap(inner), "__module__", None)))
        self.add(function, "the function")
        call = partial(function, *args, **kwargs)
        result, lines = lines_run(call, self._files) if by_line else (call(), None)
        for name in list(self._imports):  # the call may have been the first to import it
            self.add(sys.modules.get(name), name)
        for key, guard in list(self._guards.items()):
            if guard.expected is None or guard.expected is ABSENT:  # filled in on first use, and read from then on
                self._guards[key] = Guard(guard.read, guard.label, is_outside=True)

        def was_read(key: Hashable) -> bool:
            return lines is None or any(_CERTAIN in each or not each.isdisjoint(lines) for each in self._readers[key])

        with scope.tracing(None):
            return result, [guard for key, guard in self._guards.items() if was_read(key) and guard.holds()]

    def add(self, value: Any, label: str) -> None:
        """Explore a value that the traced code can reach, and may use in any way."""
        if type(value) not in _ATOMS and id(value) not in self._explored:
            self._pending.append((value, label))
            self._explore_pending()

    def add_argument(self, value: Any, label: str) -> None:
        """As `add`, but skipping tensors and containers, which are already part of jit's cache key."""
        if container_kind(value):
            self.add(type(value), label)
            for _, item in items_of(value):
                self.add_argument(item, label)
        elif not isinstance(value, Tensor):
            self.add(value, label)

    def add_class_attribute(self, kind: type, name: str) -> None:
        if (key := (id(kind), name)) not in self._explored:
            self._explored[key] = kind
            self.add(kind, kind.__name__)
            self._follow_attribute(kind, kind.__name__, name, (), {_CERTAIN})
            self._explore_pending()

    # Exploring values. Each method returns the values that it leads to.

    def _explore_pending(self) -> None:
        with scope.tracing(None):
            while self._pending:
                value, label = self._pending.popleft()
                if type(value) not in _ATOMS and id(value) not in self._explored:
                    self._explored[id(value)] = value
                    self._pending += [(each, label) for each in self._explore(value, label) if type(each) not in _ATOMS]

    def _explore(self, value: Any, label: str) -> Iterable[Any]:
        if isinstance(value, Tensor):
            self.held.add(id(value))
            return []
        if isinstance(value, Pure):
            return []
        if isinstance(value, FunctionType | MethodType):
            return self._explore_function(value)
        if isinstance(value, type):
            return self._explore_class(value)
        if isinstance(value, SelfGuarding):
            return [type(value)]
        if isinstance(value, ModuleType):
            if self._is_users(vars(value)):
                self._escape(value, label, vars(value))
            return []
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if isinstance(value, partial):
            self._guard_bound_arguments([*value.args, *value.keywords.values()], label)
            return [value.func, value.args, value.keywords]
        return self._explore_object(value, label)

    def _explore_object(self, value: Any, label: str) -> list[Any]:
        attributes, items = attributes_of(value), []
        if isinstance(value, (*BUILT_IN_CONTAINERS, deque)):
            if len(value) <= self._items_left:
                self._items_left -= len(value)
                items = parts_of(value)
        elif container_kind(value) in ("mapping", "sequence"):  # reading its items might load them all
            for name, storage in attributes.items():
                if isinstance(storage, dict | list):
                    self._follow(Location.of_attribute(value, label, name), (), {_CERTAIN})
        users_classes = [kind for kind in type(value).__mro__ if self._is_users_class(kind)]
        self._escape(value, label, [*attributes, *[name for kind in users_classes for name in vars(kind)]])
        functions = [each for each in attributes.values() if callable(each)]  # such as a hook's function
        return [type(value), *items, *functions]

    def _explore_class(self, kind: type) -> list[Any]:
        if issubclass(kind, SelfGuarding):
            self._packages.add(_package(kind.__module__))
        if not self._is_users_class(kind):
            return list(kind.__bases__)
        self._escape(kind, kind.__name__, vars(kind))
        special_methods = [each for name, each in vars(kind).items() if name.startswith("__") and callable(each)]
        return [*kind.__bases__, *special_methods]

    def _explore_function(self, method: Any) -> list[Any]:
        function, owner = (method.__func__, method.__self__) if isinstance(method, MethodType) else (method, None)
        if not isinstance(function, FunctionType):
            return [function, owner]
        if not self._is_users(function.__globals__):  # a decorator, such as `pn.grad`, holds a function of the user's
            contents = map(content_of, function.__closure__ or ())
            return [owner, vars(function), *[each for each in contents if callable(each) or isinstance(each, Tensor)]]
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if (key := (id(function), id(owner))) not in self._explored:
            self._explored[key] = method
            self._guard_bound_arguments(defaults, f"a default of {function.__name__}")
            self._follow_chains_in(function, owner)
        return [*defaults, owner if isinstance(owner, type) else type(owner)]

    def _is_users_class(self, kind: type) -> bool:
        return self._is_users(attributes_of(sys.modules.get(kind.__module__)))

    def _is_users(self, module: dict[str, Any]) -> bool:
        """Whether the module with these globals is the user's. Only then is its bytecode searched."""
        package = _package(module.get("__name__"))
        if package == "portanet" or package in sys.stdlib_module_names:
            return False
        path = str(module.get("__file__"))
        return package in self._packages or not ("site-packages" in path or "dist-packages" in path)

    # Following chains

    def _follow_chains_in(self, function: Any, owner: Any) -> None:
        code, names = function.__code__, function.__globals__
        self._files.add(code.co_filename)
        self._follow_attribute(function, function.__name__, "__code__", (), {_CERTAIN})  # a notebook's reload swaps it
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self_name = code.co_varnames[0] if code.co_varnames and owner is not None else None
        for kind, name, path, line in reads_of(code):
            if kind == "closure":
                self._follow(Location.of_cell(cells[name], name), path, {line})
            elif kind == "global" and (name in names or name not in function.__builtins__):
                self._follow(Location.of_name(names, name, name), path, {line})
            elif kind == "import":
                self._imports |= {name, f"{names.get('__package__')}.{name}"}
                self._pending += [(sys.modules.get(each), each) for each in self._imports]
            elif name == self_name and path and path[0].kind in ("attribute", "method"):
                self._follow_attribute(owner, name, path[0].key, path[1:], {line})
            else:
                self._leave_chain(owner if name in (self_name, "super") else None, name, path, {line})

    def _follow_attribute(self, owner: Any, label: str, name: str, path: Sequence[Access], readers: set[Line]) -> None:
        if name == "__code__" or is_stored(owner, name):
            self._follow(Location.of_attribute(owner, label, name), path, readers)
        else:
            self._leave_chain(owner, label, [Access("attribute", name), *path], readers)

    def _follow(self, location: Location, path: Sequence[Access], readers: set[Line]) -> None:
        value = location.read()
        is_library = isinstance(value, ModuleType) and not self._is_users(vars(value))
        if path and not is_library and (inner := location.then(path[0])):
            self._follow(inner, path[1:], readers)
            return
        if location.key not in self._guards:
            self._guards[location.key] = Guard(location.read, location.label, is_outside=True)
        self._readers[location.key].append(readers)
        if not is_library and not isinstance(value, Tensor):
            self._leave_chain(value, location.label, path, readers)

    def _guard_bound_arguments(self, values: Iterable[Any], label: str) -> None:
        for value in values:
            if isinstance(value, dict | list | set):
                self._follow(Location.of_object(value, label), (), {_CERTAIN})

    # Objects that escape

    def _leave_chain(self, value: Any, label: str, path: Sequence[Access], readers: set[Line]) -> None:
        """Stop following a chain. Its remaining accesses may then apply to any object that has escaped."""
        self._pending.append((value, label))
        for access in [Access("method", "get") if each.kind == "get" else each for each in path]:
            if access.kind in ("attribute", "method", "getattr"):
                is_new = access not in self._local_accesses
                self._local_accesses.setdefault(access, set()).update(readers)
                for escaped in list(self._escaped) if is_new else ():
                    self._try_access(escaped, access)

    def _escape(self, owner: object, label: str, attributes: Iterable[str]) -> None:
        if (names := set(attributes)) or type(owner).__dictoffset__:
            self._escaped.append(escaped := _Escaped(owner, label, names))
            for access in list(self._local_accesses):
                self._try_access(escaped, access)

    def _try_access(self, escaped: _Escaped, access: Access) -> None:
        (owner, label, attributes), name, readers = escaped, access.key, self._local_accesses[access]
        if name not in attributes:
            if access.kind == "getattr" and not isinstance(owner, type):  # it may be given one later
                self._follow(Location.of_name(attributes_of(owner), name, f"{label}.{name}"), (), readers)
        elif not is_stored(owner, name):
            self._pending.append((inspect.getattr_static(owner, name, None), label))
        elif access.kind != "method" or callable(getattr(owner, name, None)):  # `opt.step()` reads no step count
            self._follow(Location.of_attribute(owner, label, name), (), readers)


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]
