"""Takes values from a model's JSON, checking each, and refuses by name what portanet does not compute."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar, get_type_hints

from portanet.errors import ArgumentError

C = TypeVar("C")

_LONGEST_SHOWN = 60


class Kind(NamedTuple):
    """The values that a setting may have."""

    description: str
    fits: Callable[[Any], bool]


def _is_a_number(value: Any) -> bool:
    """Finite, and small enough for NumPy's integers."""
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and bool(abs(value) < 2**63)


FLAG = Kind("true or false", lambda value: isinstance(value, bool))
TEXT = Kind("a string", lambda value: isinstance(value, str))
OBJECT = Kind("an object", lambda value: isinstance(value, dict))
LIST = Kind("a list", lambda value: isinstance(value, list | tuple | range))
NUMBER = Kind("a number", _is_a_number)
POSITIVE = Kind("a positive number", lambda value: NUMBER.fits(value) and value > 0)
INTEGER = Kind("an integer", lambda value: NUMBER.fits(value) and isinstance(value, Integral))
WHOLE = Kind("an integer from 0 up", lambda value: INTEGER.fits(value) and value >= 0)
SIZE = Kind("a positive integer", lambda value: INTEGER.fits(value) and value > 0)
_KINDS: dict[Any, Kind] = {int: SIZE, int | None: SIZE, float: NUMBER, bool: FLAG, str: TEXT}


def list_of(kind: Kind) -> Kind:
    return Kind(
        f"a list in which each is {kind.description}", lambda value: LIST.fits(value) and all(map(kind.fits, value))
    )


def row_of(description: str, *kinds: Kind) -> Kind:
    """A list with one item of each kind."""

    def fits(value: Any) -> bool:
        return LIST.fits(value) and len(value) == len(kinds) and all(kinds[at].fits(x) for at, x in enumerate(value))

    return Kind(description, fits)


@dataclass(frozen=True)
class Settings:
    """A JSON object. As in transformers and timm, a null is the same as no value."""

    values: Mapping[str, Any]
    path: str = ""
    """What comes before a name in a message, such as `rope_scaling.`."""

    def get(self, name: str, kind: Kind, default: Any = None) -> Any:
        if (value := self.values.get(name)) is None:
            return default
        if not kind.fits(value):
            raise ArgumentError(f"{self.path}{name} cannot be {_shown(value)}; it must be {kind.description}")
        return value

    def need(self, name: str, kind: Kind) -> Any:
        if (value := self.get(name, kind)) is None:
            raise ArgumentError(f"{self.path}{name} is missing; it must be {kind.description}")
        return value

    def section(self, name: str) -> "Settings":
        return Settings(self.get(name, OBJECT, {}), f"{self.path}{name}.")

    def refuse_other_than(self, supported: Mapping[str, Any], remedy: str = "use a model without it") -> None:
        """Each name in `supported` must have the value that it has there, or none. `remedy` may mention `{name}`."""
        for name, usual in supported.items():
            if (value := self.values.get(name)) is not None and value != usual:
                raise ArgumentError(
                    f"the option {self.path}{name}={_shown(value)} is not supported; {remedy.format(name=name)}"
                )


def filled(kind: type[C], settings: Settings, names: Collection[str], overrides: Mapping[str, Any]) -> C:
    """A config whose fields of these `names` come from the settings, checked by their types, unless overridden."""
    types = get_type_hints(kind)
    given = {name: settings.get(name, _KINDS[types[name]]) for name in names if overrides.get(name) is None}
    return kind(**{name: value for name, value in {**overrides, **given}.items() if value is not None})


def _shown(value: Any) -> str:
    text = json.dumps(value, default=repr, skipkeys=True)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
