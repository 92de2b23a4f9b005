"""Modules that hold parameters by position or by name."""

from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Self, TypeAlias, overload

from portanet.core.foreign import refuse_pytorch
from portanet.core.parameter import Parameter
from portanet.core.tensor import Tensor
from portanet.errors import DTypeError, IndexingError
from portanet.nn.containers import MissingKeyError
from portanet.nn.module import Module
from portanet.ops.operands import as_integer

__all__ = ["ParameterDict", "ParameterList"]

_Named: TypeAlias = "Mapping[str, Tensor] | ParameterDict | Iterable[tuple[str, Tensor]]"


class _Parameters(Module):
    def __len__(self) -> int:
        return len(self._direct_parameters())

    def _as_parameter(self, value: object) -> Parameter:
        if not isinstance(value, Tensor):
            refuse_pytorch(type(self).__name__, value)
            raise DTypeError(
                f"{type(self).__name__}: expected a tensor or an nn.Parameter, not {type(value).__name__}; modules go "
                "in nn.ModuleList or nn.ModuleDict"
            )
        return value if isinstance(value, Parameter) else Parameter(value)

    def extra_repr(self) -> str:
        return "\n".join(f"({name}): {each.dtype} of shape {each.shape}" for name, each in self._direct_parameters())


class ParameterList(_Parameters):
    """A list of parameters, named 0, 1, ..., that are trained, moved and saved. A plain tensor becomes one."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)

    def append(self, value: Tensor) -> Self:
        self.register_parameter(str(len(self)), self._as_parameter(value))
        return self

    def extend(self, values: Iterable[Tensor]) -> Self:
        if isinstance(values, Tensor) or not isinstance(values, Iterable):
            raise DTypeError(f"ParameterList: expected several tensors, not a {type(values).__name__}; pass a list")
        for parameter in list(map(self._as_parameter, values)):
            self.append(parameter)
        return self

    __iadd__ = extend

    def __iter__(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self._direct_parameters())

    @overload
    def __getitem__(self, position: int) -> Parameter: ...
    @overload
    def __getitem__(self, position: slice) -> "ParameterList": ...
    def __getitem__(self, position: int | slice) -> "Parameter | ParameterList":
        return ParameterList(list(self)[position]) if isinstance(position, slice) else self._at(position)[1]

    def __setitem__(self, position: int, value: Tensor) -> None:
        self.register_parameter(self._at(position)[0], self._as_parameter(value))

    def _at(self, position: int) -> tuple[str, Parameter]:
        named = self._direct_parameters()
        if not -len(named) <= as_integer("ParameterList", "a position", position) < len(named):
            raise IndexingError(f"ParameterList: there is no parameter {position} among its {len(named)}")
        return named[position]


class ParameterDict(_Parameters):
    """Parameters by name, that are trained, moved and saved. A plain tensor becomes one.

    As in PyTorch, those of a plain dict are added in the order of their names, and any others in the order given.
    """

    def __init__(self, parameters: "_Named | None" = None) -> None:
        self.update(() if parameters is None else parameters)

    def update(self, parameters: _Named) -> None:
        try:
            named = dict(parameters)
        except (TypeError, ValueError):
            raise DTypeError(
                f"ParameterDict: this {type(parameters).__name__} does not name its tensors; pass them in a dict"
            ) from None
        is_sorted = isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict)
        for key in sorted(named, key=str) if is_sorted else named:
            self[key] = named[key]

    def keys(self) -> KeysView[str]:
        return self._by_name().keys()

    def values(self) -> ValuesView[Parameter]:
        return self._by_name().values()

    def items(self) -> ItemsView[str, Parameter]:
        return self._by_name().items()

    def get(self, key: str, default: Tensor | None = None) -> Tensor | None:
        return self._by_name().get(key, default)

    def pop(self, key: str) -> Parameter:
        parameter = self[key]
        delattr(self, key)
        return parameter

    def clear(self) -> None:
        for key in self._by_name():
            self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name())

    def __getitem__(self, key: str) -> Parameter:
        if key not in (named := self._by_name()):
            raise MissingKeyError(f"ParameterDict: there is no parameter {key!r}; it has {list(named)}")
        return named[key]

    def __setitem__(self, key: str, value: Tensor) -> None:
        self._add("ParameterDict", key, self._as_parameter(value), Parameter, "an nn.Parameter")

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def _by_name(self) -> dict[str, Parameter]:
        return dict(self._direct_parameters())
