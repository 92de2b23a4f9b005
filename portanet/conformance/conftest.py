"""The suite's options, the engines that it runs on, and the table that ends a run."""

import os
from collections.abc import Iterator
from typing import Any

import pytest

import portanet as pn
from portanet.conformance.known_failures import expect_failure_if_listed, note_names
from portanet.conformance.records import FAMILY_OF, RECORDS
from portanet.conformance.subject import Subject, poisoned
from portanet.conformance.summary import print_summary
from portanet.core.placement import as_device

_LONG_FAMILIES = ("convolution", "attention", "linalg", "losses", "norms", "ternary")
_TRANSFORMED = ("test_compiled_and_symbolic[", "test_jvp[", "test_vmap[", "test_gradients_under_vmap[")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("portanet", "portanet conformance")
    group.addoption("--engine", action="append", help="an engine to test; may be repeated (default: cpu and opencl)")
    group.addoption("--thorough", action="store_true", help="cross every dtype with every layout, from a new seed")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "subject" in metafunc.fixturenames:
        built_in = ["cpu", os.environ.get("PORTANET_TEST_OPENCL", "opencl")]
        metafunc.parametrize("subject", metafunc.config.getoption("engine", None) or built_in, indirect=True)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", 'long: compiles many kernels; leave these out with -m "not long"')


def pytest_itemcollected(item: pytest.Item) -> None:
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if given.get("subject", "cpu") != "cpu" and (_family(item) in _LONG_FAMILIES or "test_values[" not in item.name):
        item.add_marker("long")
    if family := given.get("family"):  # element-wise ops share their tests, which `-k NAME` must find too
        item.extra_keyword_matches.update(name for name in RECORDS if RECORDS[name].arity and FAMILY_OF[name] == family)


def _family(test: Any) -> Any:
    given = test.callspec.params
    return given.get("family") or FAMILY_OF.get(given.get("name")) or test.module.FAMILY


@pytest.hookimpl(tryfirst=True)  # before -k leaves any out
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    note_names(config, items)
    if not config.getoption("thorough", False) and (left_out := set(filter(_is_only_thorough, items))):
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def _is_only_thorough(item: pytest.Item) -> bool:
    """The transforms of a `brief` record follow the same rules on every engine, so `cpu` stands for the others."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    is_brief = given.get("name") in RECORDS and RECORDS[given["name"]].brief
    return is_brief and given.get("subject", "cpu") != "cpu" and item.name.startswith(_TRANSFORMED)


@pytest.fixture
def subject(request: pytest.FixtureRequest) -> Iterator[Subject]:
    """The engine under test, as the default device."""
    request.node.user_properties += [("engine", request.param), ("family", _family(request.node))]
    try:
        as_device(request.param)
    except pn.PortanetError as error:
        is_required = request.config.getoption("engine", None) or os.environ.get("CI")
        (pytest.fail if is_required else pytest.skip)(f"{request.param} is NOT being tested: {error}")
    with poisoned(request.param) as device:
        expect_failure_if_listed(request.node, device.engine)
        yield Subject(request.param, device, request.config.getoption("thorough", False))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    print_summary(terminalreporter)
