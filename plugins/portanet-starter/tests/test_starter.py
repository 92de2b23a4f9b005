"""What is particular to this engine. `portanet conform starter` checks every op on it."""

import json
import os
import subprocess
import sys

import pytest

import portanet as pn
from portanet_starter import Memory

ENGINE = "starter"


def portanet(*arguments, **variables):
    command = [sys.executable, "-m", "portanet", *arguments]
    return subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_use_engine_selects_it():
    with pn.use_engine(ENGINE):
        x = pn.arange(4) * 2
    assert (str(x.device), x.tolist()) == (f"{ENGINE}:0", [0, 2, 4, 6])


def test_the_environment_selects_it():
    rows = [line.split()[:2] for line in portanet("devices", PORTANET_ENGINE=ENGINE).splitlines()]
    assert [f"{ENGINE}:0", "default"] in rows


def test_it_trains_mnist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With no download in the cache folder, the bundled sample is used.
    output = portanet("train", "mnist", "--engine", ENGINE, "--epochs", "2", "--json", PORTANET_CACHE_DIR=str(tmp_path))
    result = json.loads(output.splitlines()[-1])
    assert result["engine"] == ENGINE
    assert result["accuracy"] > 0.88


def test_its_buffers_are_its_own():
    assert isinstance(pn.zeros(1, device=ENGINE).device.engine.allocate(64), Memory)


@pytest.mark.parametrize("length", [2**58, 2**62])
def test_running_out_of_memory_leaves_it_usable(length):
    with pytest.raises(MemoryError):
        pn.zeros(length, device=ENGINE)
    assert pn.ones(2, device=ENGINE).tolist() == [1, 1]
