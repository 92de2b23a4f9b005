"""The tests that an engine says it fails. The list is strict, so that it cannot outlive the faults."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pytest

from portanet.engines import ComputeEngine

SUITE = pytest.StashKey[set[str]]()
"""The name of every test, if the whole suite was collected."""

_FOLDER = Path(__file__).parent


def name_of(test: pytest.Function) -> str:
    """The test's name without its engine, which is its first parameter: `test_values[cbrt]`."""
    rest = test.callspec.id.removeprefix(str(test.callspec.params["subject"])).removeprefix("-")
    return f"{test.originalname}[{rest}]" if rest else test.originalname


def note_names(config: pytest.Config, items: Sequence[pytest.Item]) -> None:
    tests = [item for item in items if isinstance(item, pytest.Function) and "subject" in item.fixturenames]
    has_every_file = {test.path.name for test in tests} >= {path.name for path in _FOLDER.glob("test_*.py")}
    if has_every_file and not any("::" in argument for argument in config.args):
        config.stash[SUITE] = set(map(name_of, tests))


def expect_failure_if_listed(test: pytest.Function, engine: ComputeEngine) -> None:
    for pattern, reason in engine.known_failures().items():
        if fitting(pattern, [name_of(test)]):
            test.add_marker(pytest.mark.xfail(reason=reason, strict=True))
            return


def fitting(pattern: str, names: Iterable[str]) -> list[str]:
    """Only `*` is special, because names are full of brackets."""
    expression = re.compile(".*".join(map(re.escape, pattern.split("*"))))
    return [name for name in names if expression.fullmatch(name)]
