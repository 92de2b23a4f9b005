"""Scans. Rows that are long, or too few to fill the device, are cut into parts: reduce, then scan."""

from math import isqrt

from portanet.engines.axis_specs import ScanSpec
from portanet.engines.codegen import WORKSPACE, Point, fill, unravel
from portanet.engines.codegen.lines import Lines
from portanet.engines.opencl.common.sizes import declare
from portanet.engines.opencl.common.source import KernelSource, constants, template
from portanet.engines.opencl.gpu.target import GpuTarget
from portanet.engines.scalar import Operand
from portanet.engines.specs import identity
from portanet.layout import contiguous, round_up

_MOST_ITEMS = 8
_ITEMS_PER_MULTIPROCESSOR = 1024
_FEW_STEPS, _MOST_STEPS = 4, 64  # a few cost less than two more launches


def kernels(gpu: GpuTarget, spec: ScanSpec) -> tuple[list[KernelSource], int]:
    lines, dtype = Lines.along(spec.axis, spec.shape, spec.source, spec.out), spec.out.dtype.arithmetic
    span = _part_length(gpu, spec, lines)
    parts = -(-lines.length // span)
    if parts == 1:
        return [_scan(gpu, spec, lines, span)], 0
    layout = contiguous((*lines.batch, parts))
    totals = Operand(WORKSPACE, dtype, layout.strides)
    return [
        _scan(gpu, spec, lines._replace(operands=lines.operands[:1]), span, totals),
        _scan(gpu, spec, Lines(lines.batch, parts, [totals, totals]), parts),
        _scan(gpu, spec, lines, span, totals),
    ], layout.size * dtype.itemsize


def _scan(gpu: GpuTarget, spec: ScanSpec, lines: Lines, span: int, totals: Operand | None = None) -> KernelSource:
    """Scans parts of the first operand into the second, each from the `totals` of the one before.

    With no second operand, it writes each part's total instead.
    """
    writer, team, dtype = gpu.writer(spec), _team(gpu, spec, lines), spec.out.dtype.arithmetic
    dialect, (source, *outs) = writer.dialect(), lines.operands
    locate, row = unravel(writer, "row", lines.batch, "i")
    nothing = identity(spec.reduction, dtype)

    def at(place: str) -> Point:
        return Point([*row, place], axis=-2 if lines.rows_adjoin else -1)

    term, start, store, finish = writer.load(source, at("at")), [], [], []
    reads_input = source.slot != WORKSPACE
    if reads_input and source.dtype is not spec.out.dtype:
        term = dialect.convert(f"({term})", source.dtype.arithmetic, spec.out.dtype)
    if outs:
        has_initial = reads_input and spec.include_initial
        store = writer.store(outs[0], at("(at + 1)" if has_initial else "at"), "result")
        if has_initial:
            finish = ["if (part == 0)", *writer.store(outs[0], at("0"), dialect.literal(nothing, dtype))]
        if totals:
            start = [f"if (has_row && part > 0) carry = {writer.load(totals, at('(part - 1)'))};"]
    elif totals:
        finish = writer.store(totals, at("part"), "carry")
    text = fill(
        template("gpu/scan"),
        number=dialect.type(dtype),
        constants=constants(
            GROUP=gpu.group_size,
            TEAM=team,
            ITEMS=_items(gpu, spec),
            ROWS_ADJOIN=lines.rows_adjoin,
            STORES=bool(outs),
        ),
        sizes=declare(writer, rows=lines.rows, length=lines.length, span=span),
        combine=writer.apply(spec.reduction, dtype, "(a)", "(b)"),
        identity=dialect.literal(nothing or -0.0, dtype),  # adding 0 would turn −0 into 0
        unravel_row=locate,
        start=start,
        term=term,
        store=store,
        finish=finish,
    )
    groups = -(-lines.rows * team // gpu.group_size), -(-lines.length // span)
    return gpu.finish(spec, writer, text.splitlines(), groups, gpu.group_size)


def _items(gpu: GpuTarget, spec: ScanSpec) -> int:
    """The terms that a work-item takes in a step: as many as leave room in local memory for the team's totals."""
    room = gpu.local_memory // ((gpu.group_size + 4) * spec.out.dtype.arithmetic.itemsize) - 2
    return min(_MOST_ITEMS, 1 << (max(room, 1).bit_length() - 1))


def _team(gpu: GpuTarget, spec: ScanSpec, lines: Lines) -> int:
    """Work-items for each row. There are only a few choices, since each is another kernel to compile."""
    most = gpu.group_size
    if lines.rows_adjoin:
        most = max(most // (32 if lines.rows > 8 else 4), 1)
    return next((team for team in (1, 4, 32) if team < most and team * _items(gpu, spec) >= lines.length), most)


def _part_length(gpu: GpuTarget, spec: ScanSpec, lines: Lines) -> int:
    team = _team(gpu, spec, lines)
    step = team * _items(gpu, spec)
    steps = -(-lines.length // step)
    if steps > _FEW_STEPS:
        parts_to_fill_device = -(-gpu.multiprocessors * _ITEMS_PER_MULTIPROCESSOR // (lines.rows * team))
        steps = min(-(-steps // parts_to_fill_device), _MOST_STEPS)
    return max(steps * step, round_up(isqrt(lines.length), step))  # or scanning the totals would be the longer job
