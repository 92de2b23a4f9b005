"""Modules that hold other modules."""

from collections.abc import Iterator, Mapping
from typing import Any, Self, overload

from portanet.errors import DTypeError, IndexingError
from portanet.nn.module import Module

__all__ = ["Sequential"]


class Sequential(Module):
    """Calls its modules in turn, each on the last one's result.

    They are named 0, 1, ..., or by the keys of one dict.
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        is_named = len(modules) == 1 and isinstance(modules[0], Mapping)
        for name, module in modules[0].items() if is_named else enumerate(modules):  # type: ignore[union-attr]
            self._set(str(name), module)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x

    def append(self, module: Module) -> Self:
        taken = [int(name) for name, _ in self._submodules() if name.isdecimal()]
        self._set(str(max(len(self), max(taken, default=-1) + 1)), module)
        return self

    def __len__(self) -> int:
        return len(self._submodules())

    def __iter__(self) -> Iterator[Module]:
        return (module for _, module in self._submodules())

    @overload
    def __getitem__(self, position: int) -> Module: ...
    @overload
    def __getitem__(self, position: slice) -> "Sequential": ...
    def __getitem__(self, position: int | slice) -> Module:
        if isinstance(position, slice):
            return Sequential(dict(self._submodules()[position]))
        return self._at(position)[1]

    def __setitem__(self, position: int, module: Module) -> None:
        self._set(self._at(position)[0], module)

    def _at(self, position: int) -> tuple[str, Module]:
        if not -len(self) <= position < len(self):
            raise IndexingError(f"Sequential: there is no module {position} among its {len(self)}")
        return self._submodules()[position]

    def _set(self, name: str, module: object) -> None:
        if not isinstance(module, Module):
            raise DTypeError(
                f"Sequential: {module!r} is not a module; pass instances as separate arguments, "
                "as in Sequential(*layers) or Sequential(nn.ReLU())"
            )
        setattr(self, name, module)
