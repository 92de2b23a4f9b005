"""The manual's examples of the device run, and so do its rows of `portanet bench`."""

import json
import re

import pytest
from op_coverage import PAGE

from portanet.cli import main


@pytest.mark.parametrize(
    "page", [PAGE.parents[1] / "README.md", PAGE.with_name("pytorch-device.md")], ids=["README", "manual"]
)
def test_the_example_runs(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    (example,) = [each for each in blocks if "portanet_torch" in each]
    exec(example, {})


def test_the_benchmark_agrees_with_pytorch(capsys):
    assert main(["bench", "torch-small-ops", "--engine", "cpu", "--seconds", "0.01", "--rounds", "3", "--json"]) == 0
    ((ours, _),) = [row["cases"] for row in json.loads(capsys.readouterr().out)["rows"]]
    assert (ours["problem"], ours["checked_by"]) == (None, "torch")
