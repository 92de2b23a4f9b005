"""Giving each pass of a sequence a kernel object of its own."""

import numpy as np
from numpy.testing import assert_array_equal
from pyopencl import invoker

import portanet as pn
from portanet.engines.opencl.runtime import launching, queue


def test_a_long_sequence_is_bound_over_several_runs_and_its_passes_share_an_invoker(opencl, monkeypatch):
    @pn.jit
    def flipped(x):
        for _ in range(20):
            x = pn.flip(x) + 1
        return x

    def record(owner, name):
        calls, original = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(None) or original(*args, **kwargs))
        return calls

    given = np.arange(2000, dtype=np.float32)
    flipped(pn.asarray(given))
    monkeypatch.setattr(launching, "_MOST_BOUND_IN_A_RUN", 8)
    objects, invokers = record(queue, "create_kernel"), record(invoker, "generate_enqueue_and_set_args")
    generate, totals = invoker.generate_enqueue_and_set_args, []
    for run in range(6):
        assert_array_equal(flipped(pn.asarray(given + run)).numpy(), given + run + 20)
        totals.append(len(objects))
    assert totals == [0, 8, 16, 20, 20, 20]
    assert len(invokers) <= 2  # one as the object is made, and one for its arguments' types
    assert invoker.generate_enqueue_and_set_args is generate
