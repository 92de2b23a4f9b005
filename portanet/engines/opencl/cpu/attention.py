"""Chooses the tiling of `kernels/attention_forward.cl` and `kernels/attention_gradient.cl`, and fills them in.

The templates hold the loops. This file writes what depends on the operands' strides and dtypes: an accessor macro for
each, such as `QUERY(row, d)`.
"""

from dataclasses import replace
from math import gcd, prod
from typing import TYPE_CHECKING

import numpy as np

from portanet.dtypes import bool_, integer_type
from portanet.engines.codegen import WORKSPACE, Point, fill, unravel
from portanet.engines.opencl.common.attention import AnyAttentionSpec, undropped
from portanet.engines.opencl.common.source import KernelSource, constants, template
from portanet.engines.optional_specs import AttentionDropoutSpec, AttentionGradientSpec, AttentionSpec
from portanet.engines.scalar import Operand
from portanet.layout import round_up

if TYPE_CHECKING:
    from portanet.engines.opencl.cpu.schedule import CpuSchedule


_LONGEST_TILE = 16  # rows


def attention_kernels(schedule: "CpuSchedule", spec: AnyAttentionSpec) -> tuple[list[KernelSource], int]:
    """The kernels to launch in turn, and the bytes of their workspace."""
    plain = undropped(spec)
    by_queries = _CpuAttentionWriter(schedule, spec, keys_resident=False)
    if isinstance(plain, AttentionSpec):
        return [by_queries.forward(plain)], 0
    by_keys, heads = _CpuAttentionWriter(schedule, spec, keys_resident=True), prod(spec.attention.batch)
    # One pass makes five products where two launches make seven, but it leaves cores idle if the heads are few.
    if 5 * round_up(heads, schedule.compute_units) <= 7 * heads and by_keys.fits_one_pass:
        return by_keys.all_gradients(plain)
    return [by_queries.query_gradient(plain), by_keys.key_value_gradients(plain)], 0


class _CpuAttentionWriter:
    """Writes one kernel. `kernels/attention_common.cl` explains the resident block and the streamed tile."""

    def __init__(self, schedule: "CpuSchedule", spec: AnyAttentionSpec, *, keys_resident: bool) -> None:
        self._schedule, self._spec, self._keys_resident = schedule, spec, keys_resident
        self._given = given = spec.attention
        self._dtype, self._heads = given.query.dtype.arithmetic, prod(given.batch)
        self._resident, self._streamed = (given.keys, given.queries) if keys_resident else (given.queries, given.keys)
        self._run = run = schedule.vector_bytes // self._dtype.itemsize
        self._lanes = next(lanes for lanes in (run, min(run, 4), 1) if lanes <= self._resident)
        self._vectors = 2 if self._resident >= 2 * run else 1
        self._writer = schedule.writer(spec)
        self._dialect = self._writer.dialect(self._lanes)
        self._unravel_batch, self._batch = unravel(self._writer, "batch", given.batch, "batch")
        self._accessors: list[str] = []

    @property
    def fits_one_pass(self) -> bool:
        """It works in whole registers, and copies the block's keys into the half of local memory that tiles leave."""
        key_bytes = self._vectors * self._lanes * self._given.depth * self._dtype.itemsize
        has_room = key_bytes <= self._schedule.local_memory // 2
        return has_room and self._lanes == self._run and self._given.depth >= self._run

    def forward(self, spec: AttentionSpec) -> KernelSource:
        given = self._given
        self._load_block("QUERY", given.query, given.depth)
        self._load_tiles(KEY=given.key, VALUE=given.value)
        self._store_block("OUT", spec.out, given.value_depth)
        self._define("STORE_ROW_MAX(row, x)", self._scatter(spec.peaks))
        self._define("STORE_INVERSE_SUM(row, x)", self._scatter(spec.shares))
        return self._finish("forward")

    def query_gradient(self, spec: AttentionGradientSpec) -> KernelSource:
        given = self._given
        self._load_block("QUERY", given.query, given.depth)
        self._load_block("GRAD", spec.grad, given.value_depth)
        self._load_tiles(KEY=given.key, VALUE=given.value)
        self._load_statistics(spec, self._lanes)
        self._store_block("QUERY_GRAD", spec.query_grad, given.depth)
        return self._finish("gradient")

    def key_value_gradients(self, spec: AttentionGradientSpec, one_pass_items: int = 0) -> KernelSource:
        given = self._given
        self._load_block("KEY", given.key, given.depth)
        self._load_block("VALUE", given.value, given.value_depth)
        self._load_tiles(QUERY=given.query, GRAD=spec.grad)
        self._load_statistics(spec, 1)
        self._store_block("KEY_GRAD", spec.key_grad, given.depth)
        self._store_block("VALUE_GRAD", spec.value_grad, given.value_depth)
        return self._finish("gradient", one_pass_items)

    def all_gradients(self, spec: AttentionGradientSpec) -> tuple[list[KernelSource], int]:
        """The kernel of `key_value_gradients`, with work-items that take whole heads and also sum dQ."""
        writer, heads_each = self._writer, max(self._heads // self._schedule.work_items, 1)
        items = -(-self._heads // heads_each)
        elements_each = (self._streamed + _LONGEST_TILE) * round_up(self._given.depth, self._run)
        workspace = Operand(WORKSPACE, self._dtype, (elements_each,))
        stores = writer.store(spec.query_grad, self._at("(row)", "(d)", lanes=self._run), "(x)")
        self._define("WORKSPACE", writer.address(workspace, Point(["get_group_id(0)"]), is_written=True))
        self._define("HEADS", writer.size("head_count", self._heads))
        self._define("HEADS_EACH", writer.size("heads_each", heads_each))
        self._define("QUERY_GRAD_RUN(row, d, x)", " ".join(stores))
        self._load_tiles(KEY_ROWS=self._given.key)
        return [self.key_value_gradients(spec, items)], items * elements_each * self._dtype.itemsize

    def _finish(self, name: str, one_pass_items: int = 0) -> KernelSource:
        text = fill(
            template(f"cpu/attention_{name}"),
            common=self._common(),
            unravel_batch=self._unravel_batch,
            run=self._run,
            keys_resident=int(self._keys_resident),
            one_pass=int(one_pass_items > 0),
        )
        items = one_pass_items or self._heads * -(-self._resident // (self._vectors * self._lanes))
        return self._schedule.finish(self._spec, self._writer, text.splitlines(), (items, 1))

    def _common(self) -> list[str]:
        given, writer, dialect, dtype = self._given, self._writer, self._dialect, self._dtype
        row_bytes = (given.depth + given.value_depth) * dtype.itemsize
        tile = next((rows for rows in (_LONGEST_TILE, 8) if rows * row_bytes <= self._schedule.local_memory // 2), 4)
        accumulators = 8 if self._schedule.vector_bytes == 64 else 4  # for each vector, as the registers allow
        horizontal_sum = "sums"
        for _ in range(self._run.bit_length() - 1):
            horizontal_sum = f"({horizontal_sum}.lo + {horizontal_sum}.hi)"
        self._define("BIAS(row, streamed)", self._bias())
        if isinstance(self._spec, AttentionDropoutSpec):
            self._define_dropout(self._spec)
        return fill(
            template("cpu/attention_common"),
            number=writer.dialect().type(dtype),
            vector=dialect.type(dtype),
            run_type=writer.dialect(self._run).type(dtype),
            constants=constants(
                VECTORS=self._vectors,
                LANES=self._lanes,
                RUN=self._run,
                TILE=tile,
                TILE_STEP=min(tile, accumulators),
                DEPTH=given.depth,
                DEPTH_STEP=gcd(given.depth, accumulators),
                VALUE_DEPTH=given.value_depth,
                VALUE_DEPTH_STEP=gcd(given.value_depth, accumulators),
                CAUSAL=given.is_causal,
                HAS_MASK=given.mask is not None,
                KEYS_RESIDENT=self._keys_resident,
            ),
            resident_rows=writer.size("resident_count", self._resident),
            streamed_rows=writer.size("streamed_count", self._streamed),
            scale=writer.dialect().literal(given.scale, dtype),
            accessors=self._accessors,
            transpose=template("cpu/transpose").splitlines(),
            exp=dialect.call("exp", dtype, "x"),
            diagonal=self._diagonal(),
            lanes=self._lanes,
            n=self._lanes if self._lanes > 1 else "",
            run=self._run,
            horizontal_sum=horizontal_sum,
            lane_numbers=", ".join(map(str, range(self._lanes))),
            has_dropout=int(isinstance(self._spec, AttentionDropoutSpec)),
            counters=dialect.ramp("first", "1" if self._keys_resident else "streamed_rows"),
            scaled_if_kept=dialect.select("is_kept", "x * DROPOUT_SCALE", "(vector)0", dtype),
        ).splitlines()

    def _define(self, macro: str, text: str) -> None:
        self._accessors.append(f"#define {macro} {text}")

    def _at(self, *coordinates: str, lanes: int = 1, axis: int = -1) -> Point:
        return Point([*self._batch, *coordinates], lanes, axis)

    def _load_tiles(self, **operands: Operand) -> None:
        for name, operand in operands.items():
            self._define(f"{name}(row, d)", self._writer.load(operand, self._at("(row)", "(d)")))
            self._define(f"{name}_RUN(row, d)", self._writer.load(operand, self._at("(row)", "(d)", lanes=self._run)))

    def _load_statistics(self, spec: AttentionGradientSpec, lanes: int) -> None:
        for name, operand in ("ROW_MAX", spec.peaks), ("INVERSE_SUM", spec.shares), ("DELTA", spec.dots):
            self._define(f"{name}(row)", self._writer.load(operand, self._at("(row)", lanes=lanes)))

    def _load_block(self, name: str, operand: Operand, width: int) -> None:
        by_rows = self._moves_by_rows(operand, width)
        point = self._at("(row)", "(d)", lanes=self._lanes, axis=-1 if by_rows else -2)
        self._define(f"{name}_BY_ROWS", str(int(by_rows)))
        self._define(f"{name}(row, d)", self._writer.load(operand, point))

    def _store_block(self, name: str, operand: Operand, width: int) -> None:
        if by_rows := self._moves_by_rows(operand, width):
            (store,) = self._writer.store(operand, self._at("(row)", "(d)", lanes=self._lanes), "(x)")
        self._define(f"{name}_BY_ROWS", str(int(by_rows)))
        self._define(
            f"{name}(row, d, x)", _unless_overlap("(row)", store) if by_rows else self._scatter(operand, "(d)")
        )

    def _moves_by_rows(self, operand: Operand, width: int) -> bool:
        return 1 < self._lanes <= width and operand.strides[-1] == 1

    def _scatter(self, operand: Operand, *column: str) -> str:
        """The statement that stores the lanes of `x` in the rows from `row` on."""
        stores = []
        for lane in range(self._lanes):
            row, x = f"(row + {lane})", self._dialect.lane("(x)", lane, self._dtype) if self._lanes > 1 else "(x)"
            stores.append(_unless_overlap(row, *self._writer.store(operand, self._at(row, *column), x)))
        return f"{{ {' '.join(stores)} }}"

    def _bias(self) -> str:
        mask, dialect = self._given.mask, self._dialect
        if mask is None:
            return "(vector)0"
        if self._keys_resident:
            mask = replace(mask, strides=(*mask.strides[:-2], mask.strides[-1], mask.strides[-2]))
        loaded = self._writer.load(mask, self._at("(row)", "(streamed)", lanes=self._lanes, axis=-2))
        if mask.dtype is bool_:
            return dialect.select(loaded, "(vector)0", "(vector)(-INFINITY)", self._dtype)
        return dialect.convert(loaded, mask.dtype.arithmetic, self._dtype)

    def _diagonal(self) -> str:
        if self._given.query_start is None:
            return "0"
        start = self._writer.load(self._given.query_start, self._at("0", "0"))
        # Beyond these bounds nothing changes, and an index could overflow.
        if self._keys_resident:
            return f"-(index_t)clamp({start}, -(long)streamed_rows, (long)resident_rows)"
        return f"(index_t)clamp({start}, -(long)resident_rows, (long)streamed_rows)"

    def _define_dropout(self, spec: AttentionDropoutSpec) -> None:
        writer, scalars, bits = self._writer, self._writer.dialect(), integer_type(self._dtype.itemsize, signed=True)
        # The scale's bits travel as a size, which is an argument of an eager kernel. So one serves every probability.
        scale = writer.size("dropout_scale", int(np.array(spec.scale, self._dtype.numpy).view(bits.numpy)))
        key = ", ".join(writer.load(spec.key, Point([word])) for word in "01")
        threefry = f"threefry{self._lanes if self._lanes > 1 else ''}"
        self._define("DROPOUT_SCALE", f"as_{scalars.type(self._dtype)}(({scalars.type(bits)}){scale})")
        self._define("DROPOUT_THRESHOLD", f"(uint){writer.size('dropout_threshold', spec.threshold)}")
        self._define("RANDOM_BITS(low, high)", f"{threefry}((uint2)({key}), low, high)")


def _unless_overlap(row: str, store: str) -> str:
    """The rows that a ragged block shares with the one before are that one's to store."""
    return f"{{ if ({row} >= first_stored) {store} }}"
