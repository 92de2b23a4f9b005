"""Sorts a scatter's indices with plain maps: a merge sort in which each entry finds its own rank.

An *entry* is two words in the workspace: an index, and its position among the updates. Equal indices keep their order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple

from portanet.dtypes import DType, int64
from portanet.engines.codegen.lines import Lines
from portanet.engines.codegen.loops import unravel
from portanet.engines.codegen.schedule import Body, Source
from portanet.engines.codegen.writer import WORKSPACE, KernelWriter, Point
from portanet.engines.scalar import Operand
from portanet.engines.specs import KernelSpec
from portanet.layout import Shape

_TILE = 32  # entries that are ranked by counting, which saves five launches


class SortedIndices(NamedTuple, Generic[Source]):
    """The `kernels` use room for so many `entries`, and leave the sorted rows one after another from entry `result`."""

    kernels: list[Source]
    entries: int
    result: int


@dataclass(frozen=True)
class Entries:
    """The entries from number `start` of the workspace on."""

    writer: KernelWriter
    word: DType
    start: str

    def index(self, at: str) -> str:
        return self.writer.dialect().to_index(self.writer.load(*self._word(at, 0)))

    def position(self, at: str) -> str:
        return self.writer.dialect().to_index(self.writer.load(*self._word(at, 1)))

    def put(self, at: str, index: str, position: str) -> list[str]:
        dialect = self.writer.dialect()
        words = [dialect.convert(dialect.ramp(each, "0"), int64, self.word) for each in (index, position)]
        return [line for half in (0, 1) for line in self.writer.store(*self._word(at, half), words[half])]

    def _word(self, at: str, half: int) -> tuple[Operand, Point]:
        return Operand(WORKSPACE, self.word, (1,)), Point([f"2 * ({self.start} + {at}) + {half}"])


def sort_indices(
    for_each: Callable[[KernelSpec, Shape, Body], Source], spec: KernelSpec, lines: Lines, word: DType
) -> SortedIndices[Source]:
    """Sort the rows of the one operand of `lines`. The passes go back and forth between two halves of the workspace."""
    half = lines.rows * lines.length
    passes, span, start = [partial(_rank_in_tile, lines, word)], _TILE, 0
    while span < lines.length:
        passes.append(partial(_rank_in_merged_run, lines.length, word, span, start, half - start))
        span, start = 2 * span, half - start
    spec = replace(spec, specialize=False)  # with their sizes as arguments, the merges share a kernel
    return SortedIndices([for_each(spec, (lines.rows, lines.length), each) for each in passes], 2 * half, start)


def _rank_in_tile(lines: Lines, word: DType, writer: KernelWriter, point: Point) -> list[str]:
    dialect, (row, position), length = writer.dialect(), point.coordinates, writer.size("row_length", lines.length)
    locate, batch = unravel(writer, row, lines.batch, "batch")

    def index(at: str) -> str:
        return dialect.to_index(writer.load(lines.operands[0], Point([*batch, at])))

    is_before = f"{index('other')} < index + {dialect.choose(f'other < {position}', '1', '0')}"
    count = dialect.branch(is_before, [dialect.assign("rank", "rank + 1")])
    return [
        *locate,
        dialect.declare_index("index", index(position)),
        dialect.declare_index("first", f"{position} / {_TILE} * {_TILE}"),
        dialect.declare_index("rank", "first", varies=True),
        *dialect.loop("other", "first", f"other < {dialect.least(f'first + {_TILE}', length)}", "1", count),
        *Entries(writer, word, f"{row} * {length}").put("rank", "index", position),
    ]


def _rank_in_merged_run(
    length: int, word: DType, span: int, start: int, made_start: int, writer: KernelWriter, point: Point
) -> list[str]:
    """An entry's rank is that in its own run, plus that in the other, which a binary search finds."""
    dialect, (row, place) = writer.dialect(), point.coordinates
    count, run = writer.size("row_length", length), writer.size("span", span)
    given = Entries(writer, word, f"{writer.size('start', start)} + {row} * {count}")
    made = Entries(writer, word, f"{writer.size('made_start', made_start)} + {row} * {count}")
    # The first run's entries go before their equals in the second.
    is_before = f"{given.index('middle')} < index + is_second"
    bisect = [
        dialect.declare_index("middle", "low + (high - low) / 2"),
        *dialect.branch(is_before, [dialect.assign("low", "middle + 1")], [dialect.assign("high", "middle")]),
    ]
    return [
        dialect.declare_index("index", given.index(place)),
        dialect.declare_index("is_second", f"{place} / {run} % 2"),
        dialect.declare_index("other", f"({place} / {run} + 1 - 2 * is_second) * {run}"),
        dialect.declare_index("low", "other", varies=True),
        dialect.declare_index("high", dialect.least(f"other + {run}", count), varies=True),
        *dialect.repeat("low < high", bisect),
        *made.put(f"{place} - is_second * {run} + low - other", "index", given.position(place)),
    ]
