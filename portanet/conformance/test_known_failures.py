"""An engine's list of known failures is in order."""

import pytest

from portanet.conformance.known_failures import SUITE, fitting
from portanet.conformance.subject import Subject

FAMILY = "known failures"


def test_each_has_a_reason_and_names_a_test(subject: Subject, pytestconfig: pytest.Config) -> None:
    listed = subject.device.engine.known_failures()
    unexplained = [name for name, reason in listed.items() if not (isinstance(reason, str) and reason.strip())]
    assert not unexplained, f"{subject.engine} gives no reason for these known failures"
    if listed and SUITE not in pytestconfig.stash:
        pytest.skip("the names of known failures are checked only when the whole suite is collected")
    stale = [name for name in listed if not fitting(name, pytestconfig.stash[SUITE])]
    assert not stale, f"no test has these names; mend them in the known_failures() of {subject.engine}"
