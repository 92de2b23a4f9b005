"""Draw docs/speed.svg, and write its figures into docs/performance.md, from the output of `portanet bench --json`."""

import argparse
import json
import re
import textwrap
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

Run = dict[str, Any]
Times = dict[str, dict[str, float]]  # milliseconds, by row and then by framework

DOCS = Path(__file__).resolve().parents[1] / "docs"
TITLES = {
    "mlp": "MLP training step",
    "cnn": "CNN training step",
    "gpt": "Small GPT training step",
    "distilgpt2": "distilgpt2 decoding",
    "resnet18": "ResNet-18 inference",
    "gemm-1024": "1024² matrix product",
}
RIVALS = {
    "torch": "PyTorch",
    "torch.compile": "torch.compile",
    "jax": "JAX",
    "numpy": "NumPy",
    "tinygrad": "tinygrad",
    "onnxruntime": "ONNX Runtime",
}
DRIVERS = {"Intel(R) OpenCL": "Intel", "Portable Computing Language": "PoCL"}

# The background is transparent, so each colour has to stand out from both white and near black.
TEXT, OURS, THEIRS = "#7a7a7a", "#2f7de1", "#8a8a8a"
COLUMNS, PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, LINE = 3, 280, 106, 118, 20  # in pixels, but for the first

_FIGURES = re.compile(r"(?<=<!-- tools/plot_speed.py writes from here -->\n).*(?=<!-- to here -->)", re.DOTALL)


def times(run: Run) -> Times:
    """portanet's time in `float32` on each device, and each rival's in its fastest variant."""
    drivers = {each["device"]: DRIVERS.get(each["platform"], each["device"]) for each in run["devices"]}
    found: Times = {}
    for row in (row for row in run["rows"] if row["name"] in TITLES):
        bars = found[row["name"]] = {}
        for case in row["cases"]:
            name = RIVALS.get(case["framework"]["name"])
            if case["label"] == "portanet":
                name = f"portanet, {drivers[case['device']]}"
            if name and case["median"] is None:  # to leave it out would flatter the rest
                raise ValueError(f"{case['label']} has no time in {row['name']}: {case['problem']}")
            if name:
                bars[name] = min(1e3 * case["median"], bars.get(name, float("inf")))
    if not found:
        raise ValueError(f"the run has none of the rows {', '.join(TITLES)}")
    return {name: found[name] for name in TITLES if name in found}


def chart(run: Run) -> str:
    """A panel of bars for each row. Each has its own scale, from zero."""
    panels = list(times(run).items())
    marks, top = [_text(0, 14, f"Milliseconds on {_machine(run)}. Shorter is faster.")], 46
    for first in range(0, len(panels), COLUMNS):
        line = panels[first : first + COLUMNS]
        marks += [_panel(PANEL_WIDTH * column, top, *panel) for column, panel in enumerate(line)]
        top += LINE * (2 + max(len(bars) for _, bars in line))
    width, height = COLUMNS * PANEL_WIDTH, top - LINE - 10
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="14" fill="{TEXT}" role="img">\n'
        "<title>The times of portanet and other frameworks</title>\n" + "\n".join(marks) + "\n</svg>\n"
    )


def _panel(left: int, top: int, row: str, bars: dict[str, float]) -> str:
    marks = [_text(0, 0, TITLES[row], ' font-weight="bold"')]
    for line, (name, time) in enumerate(bars.items(), 1):
        y, length, is_ours = LINE * line, LONGEST_BAR * time / max(bars.values()), name.startswith("portanet")
        colour = OURS if is_ours else THEIRS
        ink = f' fill="{OURS}"' if is_ours else ""
        marks += [
            _text(0, y, name, ink),
            f'<rect x="{LABEL_WIDTH}" y="{y - 11}" width="{length:.1f}" height="13" fill="{colour}"/>',
            _text(LABEL_WIDTH + length + 5, y, _number(time), ink),
        ]
    return "\n".join([f'<g transform="translate({left} {top})">', *marks, "</g>"])


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(text)}</text>'


def figures(run: Run) -> str:
    """The chart's numbers as a Markdown table, and what they were measured with."""
    found = times(run)
    names = list(dict.fromkeys(name for bars in found.values() for name in bars))
    table = [["milliseconds", *names], ["---"] * (1 + len(names))]
    for row, bars in found.items():
        table.append([f"{TITLES[row]} (`{row}`)", *(_number(bars[name]) if name in bars else "" for name in names)])
    frameworks = [case["framework"] for row in run["rows"] if row["name"] in found for case in row["cases"]]
    versions = {RIVALS[each["name"]]: each["version"] for each in frameworks if each["name"] in RIVALS}
    versions.pop("torch.compile", None)
    drivers = [
        f"{DRIVERS.get(each['platform'], each['platform'])} {each['opencl']['device']['driver_version']}"
        for each in run["devices"]
        if "opencl" in each
    ]
    software = ", ".join([*drivers, *map(" ".join, versions.items())])
    software = re.sub(r"(\d+\.\d+)[^ ,]*", r"\1", software)  # major and minor versions
    about = textwrap.fill(f"One run on {_machine(run)}, with {software}.", 120)
    return "\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in table) + f"\n{about}\n\n"


def _machine(run: Run) -> str:
    gpus = [each["name"] for each in run["devices"] if each["kind"] == "gpu"]
    return " and ".join([*gpus, f"{run['host']['cores']} CPU cores ({run['host']['processor']})"])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the JSON")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder with the chart and the page")
    options = parser.parse_args(arguments)
    page = options.docs / "performance.md"
    try:
        run = json.loads(options.run.read_text(encoding="utf-8"))
        text, count = _FIGURES.subn(lambda _: figures(run), page.read_text(encoding="utf-8"))
        if not count:
            raise ValueError(f"{page} lacks the comments that mark the table's place")
        (options.docs / "speed.svg").write_text(chart(run), encoding="utf-8")
        page.write_text(text, encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
