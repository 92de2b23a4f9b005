"""Results as text, and as JSON."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from portanet.bench.results import Measurement, Result, Verdict


def row_lines(result: Result) -> Iterator[str]:
    row, first = result.row, result.measurements[0] if result.measurements else None
    unit, scale = {"seconds": ("ms", 1e3), "bytes": ("MB", 1e-6)}.get(row.unit, (row.unit, 1))
    rate, amount = ("GFLOP/s", row.operations) if row.operations else ("GB/s" if row.traffic else "", row.traffic)
    table = [["", "on", unit, "quartiles", rate, "× the first"]]
    for each in result.measurements:
        cells = [each.case.label, each.device, "", "", "", ""]
        if first and each.values:
            cells[2] = _number(scale * each.median)
            cells[3] = "–".join(_number(scale * value) for value in each.quartiles) if each.values[1:] else ""
            cells[4] = _number(amount / each.median / 1e9) if amount else ""
            cells[5] = _number(ratio) if (ratio := each.over(first)) is not None else ""
        table.append(cells)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield f"{row.name}: {row.title}"
    for cells, problem in zip(table, [None, *(each.problem for each in result.measurements)], strict=True):
        padded = [f"{cell:{side}{width}}" for cell, side, width in zip(cells, "<<>>>>", widths, strict=True) if width]
        yield "  " + "  ".join([*padded[:2], problem] if problem else padded).rstrip()
    yield from (f"  {_verdict_line(verdict)}" for verdict in result.verdicts)


def summary_lines(results: Sequence[Result]) -> Iterator[str]:
    abouts = {each.case.framework: each.about for result in results for each in result.measurements if each.about}
    yield "Versions: " + ", ".join(f"{name} {_version(about)}" for name, about in abouts.items())
    verdicts = [(result.row, each) for result in results for each in result.verdicts if not each.target.is_goal]
    counts = Counter(verdict.outcome for _, verdict in verdicts)
    yield "Targets: " + ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("met", "missed", "undecided"))
    yield from (f"  {row.name}: {_verdict_line(verdict)}" for row, verdict in verdicts if verdict.outcome == "missed")
    if failed := [result.row.name for result in results if result.has_failed]:
        yield f"portanet failed in: {', '.join(failed)}"


def row_json(group: str, result: Result) -> dict[str, Any]:
    row = result.row
    return {
        "name": row.name,
        "group": group,
        "title": row.title,
        "unit": row.unit,
        "operations": row.operations,
        "traffic": row.traffic,
        "cases": [_case_json(each) for each in result.measurements],
        "targets": [_verdict_json(each) for each in result.verdicts],
    }


def _case_json(each: Measurement) -> dict[str, Any]:
    return {
        "label": each.case.label,
        "framework": {"name": each.case.framework, **each.about},
        "device": each.device,
        "median": each.median if each.values else None,
        "quartiles": each.quartiles if each.values else None,
        "rounds": each.values,
        "problem": each.problem,
        "checked_by": each.checked_by,
        "error": each.error if each.error is not None and math.isfinite(each.error) else None,
        **each.details,
    }


def _verdict_json(verdict: Verdict) -> dict[str, Any]:
    target = verdict.target
    return {
        "device": verdict.place.name,
        "case": target.ours,
        "kind": target.kind,
        "bound": target.bound,
        "against": list(target.theirs),
        "is_goal": target.is_goal,
        "best": verdict.best,
        "absent": verdict.absent,
        "ratio": verdict.ratio,
        "outcome": verdict.outcome,
    }


def _verdict_line(verdict: Verdict) -> str:
    target = verdict.target
    wanted = f"{'goal' if target.is_goal else 'target'} {'≥' if target.kind == 'speed' else '≤'} {target.bound:g}"
    wanted += "×" if target.theirs else ""
    found = "no ratio"
    if verdict.ratio is not None:
        figure = _number(verdict.ratio)
        found = f"{figure}× the {target.kind} of {verdict.best}" if target.theirs else f"a cost of {figure}"
    without = f", without {', '.join(verdict.absent)}" if verdict.absent else ""
    return f"{verdict.outcome}: {target.ours} on {verdict.place.name} has {found} ({wanted}{without})"


def _version(about: dict[str, Any]) -> str:
    notes = [f"{pool['internal_api']} on {pool['num_threads']} threads" for pool in about.get("blas", [])[-1:]]
    notes += [f"{about['threads']} threads"] if "threads" in about else []
    return " ".join([about["version"], *(f"({note})" for note in notes)])


def _number(value: float) -> str:
    """Three significant digits, or all that stand before the point."""
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
