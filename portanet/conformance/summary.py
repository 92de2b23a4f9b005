"""The table that ends a run: for each engine, how each family of ops did."""

from collections import Counter, defaultdict

import pytest

_COLUMNS = {"passed": "passed", "failed": "failed", "error": "failed", "skipped": "skipped", "xfailed": "known"}
_MENDED = "[XPASS(strict)] "


def print_summary(terminal: pytest.TerminalReporter) -> None:
    counts: defaultdict[str, defaultdict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    reasons: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for outcome, column in _COLUMNS.items():
        for report in terminal.stats.get(outcome, []):
            labels = dict(getattr(report, "user_properties", ()))  # these survive the trip from an xdist worker
            if labels.keys() >= {"engine", "family"}:
                counts[labels["engine"]][labels["family"]][column] += 1
                if outcome == "skipped":
                    reasons[labels["engine"]][f"skipped: {report.longrepr[2].removeprefix('Skipped: ')}"] += 1
                elif outcome == "xfailed":
                    reasons[labels["engine"]][f"known to fail: {report.wasxfail}"] += 1
                elif str(report.longrepr).startswith(_MENDED):
                    reason = str(report.longrepr).removeprefix(_MENDED)
                    reasons[labels["engine"]][f"passed, so must leave known_failures(): {reason}"] += 1
    for engine, families in sorted(counts.items()):
        terminal.section(f"conformance of {engine}")
        has_known = any(count["known"] for count in families.values())
        terminal.line(f"{'family':<20}{'passed':>8}{'failed':>8}{'skipped':>9}" + f"{'known':>7}" * has_known)
        for family, count in [*sorted(families.items()), ("all", sum(families.values(), Counter[str]()))]:
            row = f"{family:<20}{count['passed']:>8}{count['failed']:>8}{count['skipped']:>9}"
            terminal.line(row + f"{count['known']:>7}" * has_known, red=bool(count["failed"]))
        for reason, number in reasons[engine].items():
            terminal.line(f"{number} {reason}", yellow=True, bold=True)
