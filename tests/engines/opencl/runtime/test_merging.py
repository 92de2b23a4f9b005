"""Many small kernels in one persistent launch."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import portanet as pn
from portanet.engines.opencl.cpu.schedule import CpuSchedule
from portanet.engines.opencl.runtime import merging
from portanet.engines.opencl.runtime.queue import Runtime

pytestmark = pytest.mark.long


@pytest.fixture
def launches(opencl, monkeypatch):
    if not isinstance(pn.asarray(0).device.engine._schedule, CpuSchedule):
        pytest.skip("only a CPU merges launches")
    counted, launch = [], Runtime.launch
    monkeypatch.setattr(Runtime, "launch", lambda self, each, rest: counted.extend(each) or launch(self, each, rest))
    return counted


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_results_follow_buffers_offsets_scalars_and_faults(launches, monkeypatch, threads):
    """There are more weights than one launch takes, and each step needs all of the last, from several work-items."""
    init = merging._PersistentLaunch.__init__
    monkeypatch.setattr(merging._PersistentLaunch, "__init__", lambda self, *given: init(self, *given[:-1], threads))
    weights = [pn.asarray(np.float32(number)) for number in range(130)]
    optimizer = pn.optim.SGD([rate := pn.nn.Parameter(pn.zeros(()))], lr=1)

    @pn.jit
    def chain(x, index):
        rate.grad = pn.ones(())
        optimizer.step()
        x = x[index] + rate.detach()
        for weight in weights:
            x = (x + weight)[::-1]
        return x

    rows = np.random.default_rng(0).integers(0, 9, (9, 2, 70_000)).astype(np.float32)
    given, moved = pn.asarray(rows), 0
    for turn in range(8):
        optimizer.param_groups[0]["lr"], moved = float(turn), moved - turn
        launches.clear()
        assert_array_equal(chain(given[turn], pn.asarray(1)).numpy(), rows[turn, 1] + moved + sum(range(130)))
    assert len(launches) < 12
    with pytest.raises(IndexError, match="index 2 is out of range"):
        chain(given[0], pn.asarray(2)).numpy()
