"""Sorting and top-k: a bitonic sort of tiles in local memory, and then merges.

No two entries in a row are equal, so any way of sorting them is stable.
"""

from dataclasses import replace
from math import isqrt
from typing import NamedTuple

from portanet.dtypes import DType
from portanet.engines.axis_specs import SortSpec
from portanet.engines.codegen import WORKSPACE, KernelWriter, Point, fill, unravel
from portanet.engines.codegen.lines import Lines
from portanet.engines.opencl.common import entries
from portanet.engines.opencl.common.sizes import declare
from portanet.engines.opencl.common.source import KernelSource, constants, template
from portanet.engines.opencl.gpu.target import GpuTarget
from portanet.engines.specs import KernelSpec

_ENTRIES_PER_ITEM = 8
_MOST_TILES_SELECTED = 4  # a top k of more gains too little from what it drops
_FEW_WAYS, _MOST_WAYS = 32, 128


def kernels(gpu: GpuTarget, spec: SortSpec) -> tuple[list[KernelSource], int]:
    lines, word = entries.of(spec)
    sort = MergeSort(gpu, spec, lines, word, count=spec.count, descending=spec.descending)
    return sort.kernels, sort.entries * 2 * word.itemsize


class _Runs(NamedTuple):
    """Each row has `length` entries, in sorted runs of `span` and a last that may be shorter."""

    start: int
    """Where the first row lies in the workspace."""
    length: int
    span: int

    @property
    def per_row(self) -> int:
        return -(-self.length // self.span)

    def merged(self, ways: int, count: int, start: int) -> "_Runs":
        """After each `ways` of them have become one, cut short at `count`."""
        whole, rest = divmod(self.length, ways * self.span)
        span = min(ways * self.span, count)
        return _Runs(start, whole * span + min(rest, span), span)


class MergeSort:
    """The `kernels` that find the first `count` of each row of the first operand, in a workspace of so many `entries`.

    The other operands get the indices and the values. With no others, the rows of entries are left at `result`.
    """

    def __init__(
        self, gpu: GpuTarget, spec: KernelSpec, lines: Lines, word: DType, *, count: int, descending: bool
    ) -> None:
        # With their sizes as arguments, the passes share their kernels.
        self._gpu, self._spec, self._lines, self._word = gpu, replace(spec, specialize=False), lines, word
        fitting = gpu.local_memory // (4 * word.itemsize)  # in half of it, so that two groups can run at once
        self._tile = min(_ENTRIES_PER_ITEM * gpu.group_size, 1 << (fitting.bit_length() - 1))
        self._group = min(gpu.group_size, self._tile // 2)

        width = min(self._tile, 1 << (lines.length - 1).bit_length())
        runs = _Runs(0, lines.length, 1).merged(width, count, 0)
        self.kernels, self.entries = [self._sort_tiles(width, runs, descending)], 0
        selects = count < lines.length and count <= _MOST_TILES_SELECTED * self._tile
        second_half = lines.rows * runs.length
        while not self._is_output(runs):
            self.entries = max(self.entries, runs.start + lines.rows * runs.length)
            if runs.per_row == 1:
                break
            ways = _ways_to_select(runs.per_row) if selects else 2
            merged = runs.merged(ways, count, second_half - runs.start)
            self.kernels.append(self._select(runs, ways, merged) if selects else self._merge(runs, merged))
            runs = merged
        self.result = runs.start

    def _is_output(self, runs: _Runs) -> bool:
        return runs.per_row == 1 and len(self._lines.operands) > 1

    def _sort_tiles(self, width: int, made: _Runs, descending: bool) -> KernelSource:
        writer, lines = self._gpu.writer(self._spec), self._lines
        locate, row = unravel(writer, "row", lines.batch, "i")
        declare(writer, rows=lines.rows, length=lines.length, width_bits=width.bit_length() - 1, flip=-descending)
        return self._finish(
            "gpu/sort_tiles",
            writer,
            made,
            -(-lines.rows * made.per_row * width // self._tile),
            constants=constants(GROUP=self._group, TILE=self._tile, ROWS_ADJOIN=lines.rows_adjoin),
            unravel_row=locate,
            load=writer.load(lines.operands[0].as_bits(), Point([*row, "position"])),
            key=entries.key(writer, lines.operands[0].dtype, self._word),
        )

    def _merge(self, given: _Runs, made: _Runs) -> KernelSource:
        writer, tiles = self._gpu.writer(self._spec), -(-min(made.span, made.length) // self._tile)
        declare(writer, start=given.start, length=given.length, span=given.span, tiles=tiles)
        return self._finish(
            "gpu/sort_merge",
            writer,
            made,
            self._lines.rows * made.per_row * tiles,
            constants=constants(GROUP=self._group, TILE=self._tile),
            workspace=writer.pointer(WORKSPACE, self._word),
        )

    def _select(self, given: _Runs, ways: int, made: _Runs) -> KernelSource:
        writer, rows = self._gpu.writer(self._spec), self._lines.rows
        declare(writer, rows=rows, start=given.start, length=given.length, span=given.span, ways=ways)
        groups = -(-rows * given.length // self._group)
        return self._finish("gpu/sort_select", writer, made, groups, workspace=writer.pointer(WORKSPACE, self._word))

    def _finish(self, name: str, writer: KernelWriter, made: _Runs, groups: int, **parts: object) -> KernelSource:
        declare(writer, runs=made.per_row, kept=made.span)
        text = fill(template(name), word=writer.dialect().type(self._word), put=self._put(writer, made), **parts)
        return self._gpu.finish(self._spec, writer, text.splitlines(), (groups, 1), self._group)

    def _put(self, writer: KernelWriter, made: _Runs) -> list[str]:
        """Statements that write the entry `found`, which has this `rank` in this `run` of this `row`."""
        if not self._is_output(made):
            declare(writer, made_start=made.start, made_length=made.length)
            first = f"(__global entry *){writer.pointer(WORKSPACE, self._word)} + made_start"
            return [f"({first})[row * made_length + run * kept + rank] = found;"]
        locate, row = unravel(writer, "row", self._lines.batch, "i")
        return locate + entries.put_results(writer, self._lines, row)


def _ways_to_select(runs: int) -> int:
    """How many runs to merge at once: all if they are few, else about √runs, so that two passes suffice."""
    return runs if runs <= _FEW_WAYS else min(max(isqrt(runs - 1) + 1, _FEW_WAYS), _MOST_WAYS)
