"""Attention for one query a head: fills in `kernels/attention_decode.cl` and `kernels/attention_merge.cl`."""

from math import gcd, prod
from typing import TYPE_CHECKING

from portanet.dtypes import bool_
from portanet.engines.codegen import WORKSPACE, Point, fill, unravel
from portanet.engines.opencl.common.source import KernelSource, constants, template
from portanet.engines.optional_specs import Attention, AttentionSpec
from portanet.engines.scalar import Operand

if TYPE_CHECKING:
    from portanet.engines.opencl.cpu.schedule import CpuSchedule

_KEYS_WORTH_A_PART = 128


def suits(schedule: "CpuSchedule", given: Attention) -> bool:
    lanes = schedule.vector_bytes // given.query.dtype.arithmetic.itemsize
    return given.queries == 1 and bool(given.batch) and given.depth % lanes == given.value_depth % lanes == 0


def kernels(schedule: "CpuSchedule", spec: AttentionSpec) -> tuple[list[KernelSource], int]:
    """The kernels to launch in turn, and the bytes of their workspace."""
    given, dtype = spec.attention, spec.attention.query.dtype.arithmetic
    registers = 32 if schedule.vector_bytes == 64 else 16
    shared = [each.strides[-3] for each in (given.key, given.value, given.query_start) if each]
    rows = 1 if any(shared) else max(each for each in range(1, registers // 4 + 1) if given.batch[-1] % each == 0)
    items = prod(given.batch) // rows
    is_split = items < 2 * schedule.compute_units and (spec.sizes_vary or given.keys > _KEYS_WORTH_A_PART)
    parts = schedule.compute_units // gcd(items, schedule.compute_units) if is_split else 1
    first = _Writer(schedule, spec, rows, parts)
    body = first.common() + first.decode(registers) + (first.merge() if parts == 1 else [])
    sources = [schedule.finish(spec, first.writer, body, (items, parts))]
    if parts > 1:
        second = _Writer(schedule, spec, rows, parts)
        sources.append(schedule.finish(spec, second.writer, second.common() + second.merge(), (items, 1)))
    return sources, items * rows * parts * (given.value_depth * dtype.itemsize + schedule.vector_bytes)


class _Writer:
    def __init__(self, schedule: "CpuSchedule", spec: AttentionSpec, rows: int, parts: int) -> None:
        self.writer, self._spec, self._given, self._rows = schedule.writer(spec), spec, spec.attention, rows
        self._dtype, batch = spec.attention.query.dtype.arithmetic, spec.attention.batch
        self._lanes, self._parts = schedule.vector_bytes // self._dtype.itemsize, self.writer.size("parts", parts)
        self._unravel, self._batch = unravel(self.writer, "batch", (*batch[:-1], batch[-1] // rows), "batch")

    def common(self) -> list[str]:
        given, writer, dtype = self._given, self.writer, self._dtype
        return fill(
            template("cpu/attention_heads"),
            number=writer.dialect().type(dtype),
            vector=writer.dialect(self._lanes).type(dtype),
            constants=constants(ROWS=self._rows, LANES=self._lanes, DEPTH=given.depth, VALUE_DEPTH=given.value_depth),
            unravel_batch=self._unravel,
            block=self._batch[-1],
            exp=writer.dialect(self._lanes).call("exp", dtype, "x"),
            workspace=writer.address(Operand(WORKSPACE, dtype, (0,)), Point(["0"]), is_written=True),
            parts=self._parts,
        ).splitlines()

    def decode(self, registers: int) -> list[str]:
        given, writer, lanes = self._given, self.writer, self._lanes
        accessors = [f"#define QUERY(row, d) {writer.load(given.query, self._at('(row)', '0', '(d)', lanes=lanes))}"]
        for name, operand in {"KEY": given.key, "VALUE": given.value}.items():
            point = self._at("0", "(key)", "(d)", lanes=lanes)
            accessors.append(f"#define {name}(key, d) {writer.load(operand, point)}")
            accessors.append(f"#define {name}_ADDRESS(key, d) ({writer.address(operand, point)})")
        vectors, most = given.value_depth // lanes, registers * 3 // 4 // self._rows
        value_step = max(each for each in range(1, most + 1) if vectors % each == 0)
        return fill(
            template("cpu/attention_decode"),
            value_step=value_step,
            accessors=[*accessors, f"#define BIAS(row, key) ({self._bias()})"],
            transpose=template("cpu/transpose").splitlines(),
            shown=self._shown(),
            parts=self._parts,
            scale=writer.dialect().literal(given.scale, self._dtype),
            find_peak=self._across_lanes("highest", "peak", "fmax({}, {})"),
            find_sum=self._across_lanes("sums[row]", "sum", "{} + {}"),
            n=lanes,
        ).splitlines()

    def merge(self) -> list[str]:
        spec, store, head = self._spec, self.writer.store, self._at("row", "0")
        return fill(
            template("cpu/attention_merge"),
            parts=self._parts,
            n=self._lanes,
            store_out=store(spec.out, self._at("row", "0", "d * LANES", lanes=self._lanes), "result"),
            store_statistics=store(spec.peaks, head, "peak") + store(spec.shares, head, "inverse_sum"),
        ).splitlines()

    def _at(self, row: str, *coordinates: str, lanes: int = 1) -> Point:
        return Point([*self._batch[:-1], f"(first_head + {row})", *coordinates], lanes)

    def _shown(self) -> str:
        """How many keys the causal mask shows."""
        given, keys = self._given, self.writer.size("key_count", self._given.keys)
        if given.query_start is None:
            return "1" if given.is_causal else keys
        return f"clamp({self.writer.load(given.query_start, self._at('0', '0', '0'))}, -1L, (long){keys} - 1) + 1"

    def _bias(self) -> str:
        if (mask := self._given.mask) is None:
            return "0"
        loaded, dialect = self.writer.load(mask, self._at("(row)", "0", "(key)")), self.writer.dialect()
        if mask.dtype is bool_:
            return dialect.select(loaded, "(number)0", "(number)(-INFINITY)", self._dtype)
        return dialect.convert(loaded, mask.dtype.arithmetic, self._dtype)

    def _across_lanes(self, vector: str, name: str, combine: str) -> list[str]:
        """Statements that reduce a vector to the number `name`, by halves."""
        lines, width = list[str](), self._lanes
        while (width := width // 2) >= 1:
            half = f"{name}{width}" if width > 1 else name
            value = combine.format(f"{vector}.lo", f"{vector}.hi")
            lines, vector = [*lines, f"const {self.writer.dialect(width).type(self._dtype)} {half} = {value};"], half
        return lines
