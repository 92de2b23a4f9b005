"""PyTorch's own op tests. The page of coverage says what each entry does, so it cannot go stale."""

import os
import random

import pytest
from op_coverage import ENTRIES, PAGE, listed_outcomes, run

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
