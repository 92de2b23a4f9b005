"""Delimited text, as spreadsheets and scripts write it, split into a header and rows of mostly numbers."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import NamedTuple

from portanet.data.text import read_text
from portanet.errors import FileFormatError

_DELIMITERS = "\t;|,"  # the comma is last, as it may be a decimal mark beside any other
_ROWS_SAMPLED = 20
_FEWEST_NUMBERED_COLUMNS = 16  # a shorter run of 0, 1, 2, ... may well be data


class Row(NamedTuple):
    """`cells` stops at the last that is filled, since a spreadsheet pads every row to the widest."""

    line: int
    cells: list[str]
    padded_width: int = 0


class Table(NamedTuple):
    """`header` is empty if there is none. Every row has `width` cells; reading one that has not raises."""

    header: list[str]
    width: int
    rows: Iterator[Row]


def read_table(path: Path) -> Table:
    """Titles above the header, blank rows and repeats of the header are left out."""
    rows = _rows(path)
    above: list[Row] = []
    for first in rows:
        if _is_data(first.cells):
            break
        above.append(first)
    else:
        raise FileFormatError(f"{path} has no rows of numbers; give a CSV file with a label and pixels in each row")
    sample = [first, *islice(rows, _ROWS_SAMPLED)]
    width = Counter(len(row.cells) for row in sample).most_common(1)[0][0]
    # The header is the first row that fills most columns. What follows it is data, however little it looks the part.
    header, *unlikely = [*dropwhile(lambda row: sum(map(bool, row.cells)) <= width / 2, above)] or [Row(0, [])]
    if width < len(header.cells) <= first.padded_width:  # the last columns are mostly empty
        width = len(header.cells)
    if header.cells and len(header.cells) != width:
        raise FileFormatError(
            f"{path}, line {header.line}, names {len(header.cells)} columns but the rows below have {width}; "
            "mend the header, or delete it"
        )
    body = (_of_width(row, width, path) for row in chain(unlikely, sample, rows) if row.cells != header.cells)
    return Table([cell.strip() for cell in header.cells], width, body)


def as_number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _rows(path: Path) -> Iterator[Row]:
    lines = read_text(path).split("\n")
    delimiter = _delimiter(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if line < reader.line_num == len(lines):
                raise csv.Error("a cell runs to the end of the file")
            if delimiter == " " and cells[:1] == ["#"]:  # as NumPy starts a header
                del cells[0]
            padded_width = len(cells)
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(line, cells, padded_width)
            line = reader.line_num + 1
    except csv.Error as error:
        raise FileFormatError(f"{path}, line {line}, is not CSV ({error}); look for a quote left open") from None


def _delimiter(lines: list[str]) -> str:
    """Judged on a line with many digits, which no title is. `csv.Sniffer` is misled by titles and decimal commas."""
    sample = islice(filter(str.strip, lines), _ROWS_SAMPLED)
    line = max(sample, key=lambda line: sum(map(str.isdigit, line)), default="")
    most = max(map(line.count, _DELIMITERS))
    return next(mark for mark in _DELIMITERS if 3 * line.count(mark) >= most) if most else " "


def _is_data(cells: list[str]) -> bool:
    """Whether most cells are numbers, other than the 0, 1, 2, ... with which pandas heads unnamed columns."""
    numbers = [number for cell in cells if (number := as_number(cell)) is not None]
    is_counting = len(numbers) >= _FEWEST_NUMBERED_COLUMNS and any(
        numbers == list(range(start, start + len(numbers))) for start in (0, 1)
    )
    return len(numbers) > max(1, sum(map(bool, cells)) / 2) and not is_counting


def _of_width(row: Row, width: int, path: Path) -> Row:
    if not len(row.cells) <= width <= row.padded_width:
        raise FileFormatError(
            f"{path}, line {row.line}, has {len(row.cells)} values where other rows have {width}; mend or delete it"
        )
    return Row(row.line, row.cells + [""] * (width - len(row.cells)))
