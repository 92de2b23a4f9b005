"""Fixtures for all tests. `engine` runs a test on each built-in engine, and `run` both eager and compiled."""

import os

import pytest

import portanet as pn

OPENCL = os.environ.get("PORTANET_TEST_OPENCL", "opencl")


def why_not(name):
    try:
        with pn.use_engine(name):
            return None
    except pn.PortanetError as error:
        return str(error)


def use(name):
    """Where no OpenCL device works, its tests fail in CI and are skipped, loudly, elsewhere."""
    if problem := why_not(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"OpenCL is NOT being tested: {problem}")
    with pn.use_engine(name):
        yield name


@pytest.fixture(params=["cpu", OPENCL])
def engine(request):
    yield from use(request.param)


@pytest.fixture
def cpu():
    """For behaviour of the core that no engine can change, where compiling kernels would prove nothing."""
    yield from use("cpu")


@pytest.fixture
def opencl():
    yield from use(OPENCL)


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Wraps a function in `pn.jit`, or leaves it as it is."""
    return pn.jit if request.param == "compiled" else lambda function: function


def pytest_terminal_summary(terminalreporter):
    if problem := why_not(OPENCL):
        terminalreporter.section("OpenCL WAS NOT TESTED", "!", red=True, bold=True)
        terminalreporter.line(problem)
