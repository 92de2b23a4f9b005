"""Fills `kernels/scan.cl`, which explains the loops."""

from __future__ import annotations

from typing import TYPE_CHECKING

from portanet.engines.axis_specs import ScanSpec
from portanet.engines.codegen import Point, block, fill, walk
from portanet.engines.codegen.lines import Lines
from portanet.engines.opencl.common.sizes import declare
from portanet.engines.opencl.common.source import KernelSource, template
from portanet.engines.opencl.cpu.rows import ELEMENTS_IN_L1, LONGEST_RUNNING_SUM, MOST_ROWS_IN_A_BLOCK, STREAMS
from portanet.engines.specs import identity
from portanet.layout import round_up

if TYPE_CHECKING:
    from portanet.engines.opencl.cpu.schedule import CpuSchedule


def kernel(cpu: CpuSchedule, spec: ScanSpec) -> KernelSource:
    lines, dtype = Lines.along(spec.axis, spec.shape, spec.source, spec.out), spec.out.dtype.arithmetic
    writer, (source, out), nothing = cpu.writer(spec), lines.operands, identity(spec.reduction, dtype)
    lanes = cpu.lanes if lines.rows_adjoin else 1
    if not spec.sizes_vary:  # a few rows still share a vector, since each addition waits for the last
        lanes = min(lanes, 1 << (lines.batch[-1].bit_length() - 1))
    share = round_up(cpu.share_of(lines.rows, cost=lines.length), lanes)
    block_rows, chunk = min(share, MOST_ROWS_IN_A_BLOCK), LONGEST_RUNNING_SUM
    if lines.rows_adjoin:
        chunk = max(ELEMENTS_IN_L1 // min(block_rows, lines.rows), STREAMS)
    elif lines.length > chunk:
        block_rows = 1

    def scan_chunk(row: list[str], width: int) -> list[str]:
        dialect = writer.dialect(width)
        number, start = dialect.type(dtype), dialect.literal(nothing or -0.0, dtype)  # adding 0 would turn −0 into 0

        def at(place: str) -> Point:
            return Point([*row, place], width, -2 if lines.rows_adjoin else -1)

        term = writer.load(source, at("at"))
        if source.dtype is not spec.out.dtype:
            term = dialect.convert(f"({term})", source.dtype.arithmetic, spec.out.dtype)
        step = [
            f"const {number} term = {term};",
            f"running = {writer.apply(spec.reduction, dtype, 'running', 'term', lanes=width)};",
            f"result = {writer.apply(spec.reduction, dtype, 'carry', 'running', lanes=width)};",
            *writer.store(out, at("(at + 1)" if spec.include_initial else "at"), "result"),
        ]
        initial = block("if (front == 0)", writer.store(out, at("0"), dialect.literal(nothing, dtype)))
        return [
            *(initial if spec.include_initial else []),
            f"const {number} carry = front == 0 ? {start} : {dialect.load('carries', 'row', '1', dtype)};",
            f"{number} running = {start}, result;",
            *block("for (index_t at = front; at < back; at++)", step),
            *dialect.store("carries", "row", "1", dtype, "result"),
            f"row += {width};",
        ]

    text = fill(
        template("cpu/scan"),
        sizes=declare(writer, rows=lines.rows, length=lines.length, share=share, block=block_rows, chunk=chunk),
        number=writer.dialect().type(dtype),
        most_rows=MOST_ROWS_IN_A_BLOCK,
        each_row=walk(writer, lines.batch, ("top", "bottom"), "i", lanes, scan_chunk),
    )
    return cpu.finish(spec, writer, text.splitlines(), (-(-lines.rows // share), 1))
