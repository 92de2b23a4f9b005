"""PyTorch's own op tests. The page of coverage says what each entry does, so it cannot go stale."""

import os
import random

import pytest
import torch
from op_coverage import ENTRIES, PAGE, listed_outcomes, run

from portanet_torch.table import has_kernel, packet, packet_names

# On an engine that compiles, all of them take hours.
SLICE = int(os.environ.get("PORTANET_TORCH_ENTRIES", len(ENTRIES)))


@pytest.mark.parametrize("name", sorted(random.Random(0).sample(sorted(ENTRIES), SLICE)))
def test_an_entry_does_what_the_page_says(name):
    outcome = run(name)
    assert outcome.kind == listed_outcomes(PAGE.read_text(encoding="utf-8"))[name], outcome.detail


def test_most_entries_give_the_cpus_results_and_none_is_wrong():
    outcomes = listed_outcomes(PAGE.read_text(encoding="utf-8"))
    assert outcomes.keys() == ENTRIES.keys()
    assert set(outcomes.values()) == {"same", "random", "raises"}
    assert list(outcomes.values()).count("same") >= 0.8 * len(ENTRIES)


def test_core_aten_is_covered_but_for_its_ffts():
    def has_a_kernel(op):
        """One that the CPU has no kernel for is made of other ops, on any device."""
        return has_kernel(op, "PrivateUse1") or not has_kernel(op, "CPU")

    core = [op for name in packet_names() for op in packet(name) if torch.Tag.core in op.tags]
    assert len(core) > 150
    assert {op.name() for op in core if not has_a_kernel(op)} == {"aten::_fft_r2c", "aten::_fft_c2r"}
