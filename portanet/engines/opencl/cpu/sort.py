"""Fills `kernels/sort.cl`, which explains the algorithm."""

from __future__ import annotations

from typing import TYPE_CHECKING

from portanet.engines.axis_specs import SortSpec
from portanet.engines.codegen import WORKSPACE, Point, fill, unravel
from portanet.engines.opencl.common import entries
from portanet.engines.opencl.common.sizes import declare
from portanet.engines.opencl.common.source import KernelSource, constants, template

if TYPE_CHECKING:
    from portanet.engines.opencl.cpu.schedule import CpuSchedule

_MOST_INSERTED = 48
_SHORTEST_BATCH = 256  # of entries that a top-k collects between sorts: a radix sort of fewer would be no faster
_COST_OF_AN_ELEMENT = 8


def kernels(cpu: CpuSchedule, spec: SortSpec) -> tuple[list[KernelSource], int]:
    writer, (lines, word) = cpu.writer(spec), entries.of(spec)
    is_short = 2 * spec.count <= _MOST_INSERTED
    capacity = min(2 * spec.count if is_short else spec.count + max(spec.count, _SHORTEST_BATCH), lines.length)
    share = cpu.share_of(lines.rows, cost=_COST_OF_AN_ELEMENT * lines.length)
    items, sizes = -(-lines.rows // share), {"rows": lines.rows, "length": lines.length, "count": spec.count}
    locate, row = unravel(writer, "row", lines.batch, "i")
    text = fill(
        template("cpu/sort"),
        word=writer.dialect().type(word),
        constants=constants(FEW=_MOST_INSERTED, RUN=cpu.lanes),
        sizes=declare(writer, **sizes, share=share, capacity=capacity, flip=-spec.descending),
        workspace=writer.pointer(WORKSPACE, word),
        unravel_row=locate,
        load=writer.load(lines.operands[0].as_bits(), Point([*row, "position"])),
        load_run=writer.load(lines.operands[0].as_bits(), Point([*row, "position"], cpu.lanes)),
        n=cpu.lanes,
        key=entries.key(writer, spec.source.dtype, word),
        put=entries.put_results(writer, lines, row, known_key="key"),
    )
    return [cpu.finish(spec, writer, text.splitlines(), (items, 1))], items * 4 * capacity * word.itemsize
