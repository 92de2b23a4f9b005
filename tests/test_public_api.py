"""Code and commands that work today must keep working. Additions pass; a removal or an incompatible change fails.

To record additions, or a break that is meant: `python tests/test_public_api.py`.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import click
import pytest

from portanet import cli
from portanet.core.spellings import Absent

SNAPSHOT = Path(__file__).with_name("fixtures") / "public-api.json"
# Besides these, every module that one of them exports.
ROOTS = ["", ".cli", ".data", ".distributed", ".engines.codegen", ".engines.opencl", ".models", ".nn", ".optim"]
INCIDENTAL = re.compile(
    r"__(post_init|init_subclass|[sg]etattr|getattribute|delattr|del|repr|hash|getnewargs|replace)__"
)
NEEDS = " needs "  # marks what a caller or a subclass must supply, so that here it is an addition that breaks


def exports(module):
    """Each name in `__all__`, and those of the modules among them."""
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from exports(value)


def parameters(function):
    """As Python writes them, without annotations: `["x", "/", "*", "axis=None"]`."""
    signature, words = inspect.signature(function), []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(re.sub(r" at 0x\w+", "", str(each.replace(annotation=each.empty))))
    if count := sum(each.kind is each.POSITIONAL_ONLY for each in signature.parameters.values()):
        words.insert(count, "/")
    return words


def describe_class(path, kind, public_classes):
    yield path, None
    if inspect.isfunction(kind.__init__):  # even if inherited, since a class often gains its own
        yield f"{path}.__init__", parameters(kind.__init__)
    yield from ((f"{path}{NEEDS}{name}", None) for name in getattr(kind, "__abstractmethods__", ()))
    for base in reversed(kind.__mro__[:-1]):
        if base is not kind and (base in public_classes or base.__module__ == "builtins"):
            yield f"{path} is a {base.__name__}", None


def members(path, kind, owners):
    """What the classes in `owners` give `kind`."""
    for owner in reversed(owners):
        for name in {*vars(owner), *inspect.get_annotations(owner)} if owner.__module__.startswith("portanet") else ():
            if isinstance(vars(owner).get(name), Absent):
                continue
            is_method = inspect.isfunction(value := getattr(kind, name, None)) or inspect.ismethod(value)
            if not name.startswith("_") or (name.endswith("__") and is_method and not INCIDENTAL.match(name)):
                yield f"{path}.{name}", parameters(value) if is_method else None


def describe_command(path, command):
    yield path, [each.name + "=" * (not each.required) for each in command.params if isinstance(each, click.Argument)]
    for option in (each for each in command.params if isinstance(each, click.Option)):
        for flag in option.opts + option.secondary_opts:
            yield f"{path} {flag}" + " VALUE" * (not option.is_flag), None
            yield from ((f"{path} {flag} {choice}", None) for choice in getattr(option.type, "choices", ()))
        if option.required:
            yield f"{path}{NEEDS}{option.opts[0]}", None
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{path} {name}", subcommand)


def describe(*, with_inherited):
    """A dict from each public name to its parameters, or to None if it has none."""
    values = {path: value for root in ROOTS for path, value in exports(importlib.import_module(f"portanet{root}"))}
    classes = {value for value in values.values() if inspect.isclass(value)}
    api = {path: words and [*words, "/"] for path, words in describe_command("portanet", cli._portanet)}
    for path, value in values.items():
        if not inspect.isclass(value):
            api[path] = parameters(value) if callable(value) and not hasattr(value, "__origin__") else None
            continue
        recorded = {owner for base in value.__mro__[1:] if base in classes for owner in base.__mro__}
        api.update(describe_class(path, value, classes))
        api.update(members(path, value, [each for each in value.__mro__ if with_inherited or each not in recorded]))
    return api


def split(words):
    """The defaults of the parameters that can be passed by position, of those that can by name, and the stars."""
    positional, named, stars = {}, {}, set()
    for word in words:
        name, equals, default = word.partition("=")
        if word == "/":
            named.clear()
        elif word.startswith("*"):
            stars.add(re.sub(r"\w+", "name", word))
        else:
            named[name] = equals + default
            positional |= {} if stars else {name: equals + default}
    return positional, named, stars - {"*"}


def is_compatible(old, new):
    """Whether every call that fits `old` fits `new`, and means the same."""
    (old_positional, old_named, old_stars), (positional, named, stars) = split(old), split(new)
    if len(positional) < len(old_positional) or old_stars - stars:
        return False
    if "*name" in old_stars and len(positional) > len(old_positional):
        return False
    successors = {name: name for name in old_named} | dict(zip(old_positional, positional, strict=False))
    old_defaults, defaults = old_positional | old_named, positional | named
    return (
        all(successors[name] == name and name in named for name in old_named)
        and all(default in ("", defaults[successors[name]]) for name, default in old_defaults.items())
        and all(default or name in successors.values() for name, default in defaults.items())
    )


def breaks(old, new):
    for path, words in old.items():
        if path not in new and NEEDS not in path:
            yield f"gone: {path}"
        elif words is not None and (new[path] is None or not is_compatible(words, new[path])):
            yield f"changed: {path}, from {words} to {new[path]}"
    yield from (f"new: {path}" for path in new if path not in old and NEEDS in path and path.split(NEEDS)[0] in old)


def test_nothing_public_is_removed_or_changed_incompatibly():
    assert list(breaks(json.loads(SNAPSHOT.read_text(encoding="utf-8")), describe(with_inherited=True))) == []


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("x", "x y=1 * z=2 **more", True),
        ("x /", "input", True),
        ("x * axis", "x axis=0", True),
        ("* a=1 b=2", "* b=2 a=1", True),
        ("*shape", "*sizes dtype=None", True),
        ("x", "x y", False),
        ("x", "x * y", False),
        ("x", "input", False),
        ("x", "x /", False),
        ("x y=1", "x", False),
        ("x y=1", "x y=2", False),
        ("x y=1", "x y", False),
        ("x y=1", "x * y=1", False),
        ("x y=1", "x z=0 y=1", False),
        ("* a=1", "* b=1", False),
        ("x **more", "x", False),
        ("*shape", "first=1 *shape", False),
    ],
)
def test_which_signatures_are_compatible(old, new, is_kept):
    assert is_compatible(old.split(), new.split()) == is_kept


def test_a_removal_or_a_new_demand_is_a_break():
    old = {"f": ["x"], "g": [], "Engine": None, "Engine needs run": None}
    new = {"f": None, "h": ["x"], "Engine": None, "Engine needs tune": None, "Other": None, "Other needs run": None}
    assert list(breaks(old, new)) == ["changed: f, from ['x'] to None", "gone: g", "new: Engine needs tune"]


if __name__ == "__main__":
    lines = [
        f"{json.dumps(path)}: {json.dumps(words)}" for path, words in sorted(describe(with_inherited=False).items())
    ]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
