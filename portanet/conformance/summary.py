"""The table that ends a run: for each engine, how each family of ops did."""

from collections import Counter, defaultdict

import pytest

_COLUMNS = {"passed": "passed", "failed": "failed", "error": "failed", "skipped": "skipped"}


def print_summary(terminal: pytest.TerminalReporter) -> None:
    counts: defaultdict[str, defaultdict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    reasons: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for outcome, column in _COLUMNS.items():
        for report in terminal.stats.get(outcome, []):
            labels = dict(getattr(report, "user_properties", ()))  # these survive the trip from an xdist worker
            if labels.keys() >= {"engine", "family"}:
                counts[labels["engine"]][labels["family"]][column] += 1
                if outcome == "skipped":
                    reasons[labels["engine"]][report.longrepr[2].removeprefix("Skipped: ")] += 1
    for engine, families in sorted(counts.items()):
        terminal.section(f"conformance of {engine}")
        terminal.line(f"{'family':<20}{'passed':>8}{'failed':>8}{'skipped':>9}")
        for family, count in [*sorted(families.items()), ("all", sum(families.values(), Counter[str]()))]:
            row = f"{family:<20}{count['passed']:>8}{count['failed']:>8}{count['skipped']:>9}"
            terminal.line(row, red=bool(count["failed"]))
        for reason, number in reasons[engine].items():
            terminal.line(f"{number} skipped: {reason}", yellow=True, bold=True)
