"""Modules that hold other modules."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from itertools import groupby
from textwrap import indent
from typing import Any, Self, overload

from portanet.core.foreign import refuse_pytorch
from portanet.errors import ArgumentError, DTypeError, IndexingError, PortanetError
from portanet.nn.module import Module
from portanet.ops.operands import as_integer

__all__ = ["ModuleDict", "ModuleList", "Sequential"]


class MissingKeyError(PortanetError, KeyError):
    """A `ModuleDict` or a `ParameterDict` has no such key."""


class _Container(Module):
    _usage: str

    def __len__(self) -> int:
        return len(self._submodules())

    def _checked(self, module: object) -> Module:
        if not isinstance(module, Module):
            refuse_pytorch(type(self).__name__, module)
            raise DTypeError(f"{type(self).__name__}: {module!r} is not a module; pass instances {self._usage}")
        return module

    def _set(self, name: str, module: object) -> None:
        if not isinstance(name, str) or not name or "." in name or not isinstance(getattr(self, name, self), Module):
            raise ArgumentError(
                f"{type(self).__name__}: {name!r} cannot name a module; use a string without dots that is not "
                "already a method or an attribute"
            )
        setattr(self, name, self._checked(module))


class _Ordered(_Container):
    """A container whose modules have positions."""

    def append(self, module: Module) -> Self:
        taken = [int(name) for name, _ in self._submodules() if name.isdecimal()]
        self._set(str(max(len(self), max(taken, default=-1) + 1)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        if not isinstance(modules, Iterable):
            raise DTypeError(f"{type(self).__name__}: expected several modules, not {modules!r}; put them in a list")
        for module in list(map(self._checked, modules)):
            self.append(module)
        return self

    __iadd__ = extend

    def insert(self, index: int, module: Module) -> Self:
        """Put `module` before position `index`, and name them all 0, 1, ... again."""
        modules = list(self)
        modules.insert(index, self._checked(module))
        return self._renumbered(modules)

    def pop(self, key: int = -1) -> Module:
        module = self._at(key)[1]
        del self[key]
        return module

    def __iter__(self) -> Iterator[Module]:
        return (module for _, module in self._submodules())

    def __setitem__(self, position: int, module: Module) -> None:
        self._set(self._at(position)[0], module)

    def __delitem__(self, position: int | slice) -> None:
        gone = dict(self._submodules()[position] if isinstance(position, slice) else [self._at(position)])
        self._renumbered([module for name, module in self._submodules() if name not in gone])

    def _at(self, position: int) -> tuple[str, Module]:
        name = type(self).__name__
        if not -len(self) <= as_integer(name, "a position", position) < len(self):
            raise IndexingError(f"{name}: there is no module {position} among its {len(self)}")
        return self._submodules()[position]

    def _renumbered(self, modules: list[Module]) -> Self:
        for name, _ in self._submodules():
            delattr(self, name)
        return self.extend(modules)


class Sequential(_Ordered):
    """Calls its modules in turn, each on the last one's result.

    They are named 0, 1, ..., or by the keys of one dict.
    """

    _usage = "as separate arguments, as in Sequential(*layers) or Sequential(nn.ReLU())"

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        is_named = len(modules) == 1 and isinstance(modules[0], Mapping)
        for name, module in modules[0].items() if is_named else enumerate(modules):  # type: ignore[union-attr]
            self._set(str(name), module)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x

    @overload
    def __getitem__(self, position: int) -> Module: ...
    @overload
    def __getitem__(self, position: slice) -> "Sequential": ...
    def __getitem__(self, position: int | slice) -> Module:
        if isinstance(position, slice):
            return Sequential(dict(self._submodules()[position]))
        return self._at(position)[1]


class ModuleList(_Ordered):
    """A list of modules, named 0, 1, .... Unlike those in a plain list, they are trained, moved and saved."""

    _usage = "in a list, as in ModuleList([nn.ReLU()])"

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    @overload
    def __getitem__(self, position: int) -> Module: ...
    @overload
    def __getitem__(self, position: slice) -> "ModuleList": ...
    def __getitem__(self, position: int | slice) -> Module:
        return ModuleList(list(self)[position]) if isinstance(position, slice) else self._at(position)[1]

    def __add__(self, others: Iterable[Module]) -> "ModuleList":
        return ModuleList(self).extend(others)

    def __repr__(self) -> str:
        """A run of modules that read the same is shown once."""
        lines, first = [], 0
        for text, run in groupby(map(repr, self)):
            count = len(list(run))
            lines.append(f"({first}): {text}" if count == 1 else f"({first}-{first + count - 1}): {count} x {text}")
            first += count
        inside = "\n" + indent("\n".join(lines), "  ") + "\n" if lines else ""
        return f"{type(self).__name__}({inside})"


class ModuleDict(_Container):
    """Modules by name, in the order that they came. Unlike those in a plain dict, they are trained, moved and saved."""

    _usage = "in a dict, as in ModuleDict({'act': nn.ReLU()})"

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(() if modules is None else modules)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        try:
            named = dict(modules)
        except (TypeError, ValueError):
            raise DTypeError(f"ModuleDict: {modules!r} does not name its modules; pass them {self._usage}") from None
        for key, module in named.items():
            self._set(key, module)

    def keys(self) -> KeysView[str]:
        return dict(self._submodules()).keys()

    def values(self) -> ValuesView[Module]:
        return dict(self._submodules()).values()

    def items(self) -> ItemsView[str, Module]:
        return dict(self._submodules()).items()

    def pop(self, key: str) -> Module:
        module = self[key]
        delattr(self, key)
        return module

    def clear(self) -> None:
        for key in self:
            delattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> Module:
        modules = dict(self._submodules())
        if key not in modules:
            raise MissingKeyError(f"ModuleDict: there is no module {key!r}; it has {list(modules)}")
        return modules[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self._set(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)
