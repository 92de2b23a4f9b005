"""The suite covers every op, describes them in the docs, and runs from anywhere."""

import os
import re
import subprocess
import sys

import pytest

import portanet as pn
from portanet.conformance import op_table
from portanet.conformance.layer_cases import CASES
from portanet.conformance.records import DESCRIBED, FAMILIES
from tests.helpers.paths import ROOT

SUITE = ["--pyargs", "portanet.conformance"]
ONE_TEST = "test_bad_arguments_are_refused and bitwise_or"


def run_pytest(folder, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "CI"} | variables
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_every_public_op_has_a_record():
    public = {
        f"{module.__name__}.{name}": op
        for module in (pn, pn.linalg, pn.nn.functional)
        for name in module.__all__
        if getattr(op := getattr(module, name), "is_op", False)
    }
    assert "portanet.add" in public
    recorded = [record.op for record in DESCRIBED.values()]
    missing = [
        name for name, op in public.items() if op not in recorded and name.removeprefix("portanet.") not in DESCRIBED
    ]
    assert not missing, "add records for these to portanet/conformance/records"


def test_every_layer_has_a_case():
    containers = {"Module", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"}
    containers.add("QuantizedWeight")  # it has no forward, and test_quantized.py checks its products
    classes = [each for name in pn.nn.__all__ if isinstance(each := getattr(pn.nn, name), type)]
    assert {each.__name__ for each in classes if issubclass(each, pn.nn.Module)} - containers == set(CASES)


def test_no_two_records_share_a_name():
    assert len(DESCRIBED) == sum(map(len, FAMILIES.values()))


def test_the_page_of_ops_is_current():
    page = ROOT / "docs" / "ops.md"
    assert page.read_text(encoding="utf-8") == op_table.page(), f"docs/ops.md is stale; run `{op_table.COMMAND}`"


def test_it_runs_from_any_folder_and_ends_with_a_table(tmp_path):
    finished = run_pytest(tmp_path, *SUITE, "--engine", "cpu", "--thorough", "-k", ONE_TEST)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert re.search(r"conformance of cpu =+\nfamily +passed +failed +skipped\nbits +1 +0 +0\n", finished.stdout)


def test_the_name_of_an_elementwise_op_selects_the_tests_that_it_shares_with_its_family(tmp_path):
    listed = run_pytest(tmp_path, *SUITE, "--engine", "cpu", "--collect-only", "-k", "cbrt").stdout
    assert "test_values[cpu-cbrt]" in listed
    assert "test_gradients[cpu-2-functions]" in listed
    assert "test_edge_values_and_noise[cpu-functions-float16]" in listed
    assert "comparisons" not in listed


@pytest.mark.parametrize(("variables", "status", "row"), [({}, 0, "0 +0 +1"), ({"CI": "1"}, 1, "0 +1 +0")])
def test_a_default_engine_that_cannot_run_is_skipped_loudly_except_in_ci(tmp_path, variables, status, row):
    finished = run_pytest(tmp_path, *SUITE, "-k", ONE_TEST, PORTANET_TEST_OPENCL="absent", **variables)
    assert finished.returncode == status
    assert "absent is NOT being tested" in finished.stdout
    assert re.search(rf"conformance of absent =+\n.*\nbits +{row}\n", finished.stdout)


def test_another_project_may_have_its_own_engine_option(tmp_path):
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--engine')\n")
    (tmp_path / "test_theirs.py").write_text(
        "def test_it(pytestconfig):\n    assert pytestconfig.getoption('engine') == 'diesel'\n"
    )
    finished = run_pytest(tmp_path, "--engine=diesel")
    assert finished.returncode == 0, finished.stdout + finished.stderr
