"""Fills the attention templates. `kernels/attention_setup.cl` explains how they divide the work."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from portanet.dtypes import bool_
from portanet.engines.codegen import WORKSPACE, KernelWriter, Point, block, fill, unravel
from portanet.engines.opencl.source import constants, template
from portanet.engines.optional_specs import Attention, AttentionGradientSpec, AttentionSpec
from portanet.engines.scalar import Operand
from portanet.layout import Shape, Strides

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
_LONGEST_TILE = 16


class Crew(NamedTuple):
    """A work-group: its work-items, the rows that each owns, and how many numbers one copies into a tile at a time."""

    members: int
    vectors: int
    lanes: int
    run: int
    sums: int
    """How many sums the registers hold for each of the `vectors`."""
    local_memory: int


def forward(spec: AttentionSpec, writer: KernelWriter, crew: Crew) -> list[str]:
    given = spec.attention
    side = _Side(given, writer, crew, owns_keys=False)
    statistics = side.store(spec.peaks, "peak[v]") + side.store(spec.shares, "share")
    return (
        side.setup()
        + side.own_group()
        + _lines(
            "forward",
            load_query=side.load_rows(given.query, "query", given.depth),
            exp=side.exp,
            stage=side.stage(given.key, given.value),
            scores=side.scores("query"),
            mix_values=side.mix("mixed", "scores", "wide_tile", given.value_depth, fade="fade"),
            store=side.store_rows(spec.out, "mixed", given.value_depth) + statistics,
        )
    )


def query_gradient(spec: AttentionGradientSpec, writer: KernelWriter, crew: Crew) -> list[str]:
    given = spec.attention
    side = _Side(given, writer, crew, owns_keys=False)
    gradient = _gradient(spec, side, (given.query, spec.grad), (given.key, given.value), spec.query_grad, None)
    return side.setup() + side.own_group() + gradient


def key_gradients(spec: AttentionGradientSpec, writer: KernelWriter, crew: Crew) -> list[str]:
    side = _Side(spec.attention, writer, crew, owns_keys=True)
    return side.setup() + side.own_group() + _key_gradients(spec, side)


def can_take_whole_heads(given: Attention, crew: Crew) -> bool:
    return crew.members == 1 and crew.lanes == crew.run and given.depth % crew.lanes == 0


def room_for_a_head(given: Attention) -> int:
    """The elements of workspace that a work-item of `all_gradients` needs."""
    return (given.queries + _LONGEST_TILE) * given.depth


def all_gradients(spec: AttentionGradientSpec, writer: KernelWriter, crew: Crew, *, share: int) -> list[str]:
    """For work-items that each take `share` whole heads."""
    given = spec.attention
    side = _Side(given, writer, crew, owns_keys=True)
    workspace = Operand(WORKSPACE, given.query.dtype.arithmetic, (room_for_a_head(given),))
    add_up = _lines("query_sums", n=crew.lanes, across=1 if given.depth % (2 * crew.lanes) else 2)
    return side.setup() + _lines(
        "heads",
        n=crew.lanes,
        query_sums=writer.address(workspace, Point(["get_group_id(0)"]), is_written=True),
        share=writer.size("share", share),
        heads=writer.size("head_count", prod(given.batch)),
        unravel_batch=side.unravel_batch,
        place=side.place(),
        copy_keys=side.copy(given.key, "key_rows", given.depth, "OWNED", "(own + j)"),
        key_gradients=_key_gradients(spec, side, add_up),
        store=writer.store(spec.query_grad, Point([*side.batch, "other", "d"], crew.lanes), "sums"),
    )


def arrays_of(spec: AttentionSpec | AttentionGradientSpec) -> list[tuple[Shape, Strides]]:
    """The shape and strides of the matrices. Every other operand is dense, and no larger than one of the shapes."""
    given = spec.attention
    like_out = spec.grad if isinstance(spec, AttentionGradientSpec) else spec.out
    matrices = [
        (given.query, given.queries, given.depth),
        (given.key, given.keys, given.depth),
        (given.value, given.keys, given.value_depth),
        (given.mask, given.queries, given.keys),
        (given.query_start, 1, 1),
        (like_out, given.queries, given.value_depth),
    ]
    if isinstance(spec, AttentionGradientSpec):
        gradients = spec.query_grad, spec.key_grad, spec.value_grad
        matrices += [(each, *like[1:]) for each, like in zip(gradients, matrices, strict=False)]
    return [((*given.batch, rows, columns), each.strides) for each, rows, columns in matrices if each is not None]


def _key_gradients(spec: AttentionGradientSpec, side: "_Side", each_tile: Sequence[str] = ()) -> list[str]:
    owned, other = (spec.attention.key, spec.attention.value), (spec.attention.query, spec.grad)
    return _gradient(spec, side, owned, other, spec.key_grad, spec.value_grad, each_tile)


def _gradient(
    spec: AttentionGradientSpec,
    side: "_Side",
    owned: tuple[Operand, Operand],
    other: tuple[Operand, Operand],
    deep_grad: Operand,
    wide_grad: Operand | None,
    each_tile: Sequence[str] = (),
) -> list[str]:
    given = spec.attention
    mix = side.mix("deep_grad", "slopes", "deep_tile", given.depth)
    store = side.store_rows(deep_grad, "deep_grad", given.depth)
    if wide_grad is not None:
        mix += side.mix("wide_grad", "scores", "wide_tile", given.value_depth)
        store += side.store_rows(wide_grad, "wide_grad", given.value_depth)
    return _lines(
        "gradient",
        load=side.load_rows(owned[0], "deep", given.depth) + side.load_rows(owned[1], "wide", given.value_depth),
        exp=side.exp,
        stage=side.stage(*other),
        scores=side.scores("deep"),
        slopes=side.dots("slopes", "wide", "wide_tile", given.value_depth),
        peak=side.of_query(spec.peaks),
        share=side.of_query(spec.shares),
        dot=side.of_query(spec.dots),
        scale=side.scale,
        mix=[*mix, *each_tile],
        store=store,
    )


class _Side:
    """The parts of a kernel that owns the queries, or the keys."""

    def __init__(self, given: Attention, writer: KernelWriter, crew: Crew, *, owns_keys: bool) -> None:
        self._given, self._writer, self._crew, self._owns_keys = given, writer, crew, owns_keys
        self._dtype = given.query.dtype.arithmetic
        self._vectors = writer.dialect(crew.lanes)
        self.unravel_batch, self.batch = unravel(writer, "batch", given.batch, "batch")
        self.scale = self._vectors.literal(given.scale, self._dtype)
        self.exp = self._vectors.call("exp", self._dtype, "").removesuffix("()")

    def setup(self) -> list[str]:
        given, crew = self._given, self._crew
        owns, others = (given.keys, given.queries) if self._owns_keys else (given.queries, given.keys)
        row_bytes = (given.depth + given.value_depth) * self._dtype.itemsize
        tile = next((tile for tile in (_LONGEST_TILE, 8) if tile * row_bytes <= crew.local_memory // 2), 4)
        return _lines(
            "setup",
            number=self._type(1),
            vector=self._vectors.type(self._dtype),
            constants=constants(
                MEMBERS=crew.members,
                VECTORS=crew.vectors,
                LANES=crew.lanes,
                TILE=tile,
                SUMS=min(crew.sums, tile),
                DEPTH=given.depth,
                VALUE_DEPTH=given.value_depth,
                CAUSAL=given.is_causal,
                MASKED=given.mask is not None,
                OWNS_KEYS=self._owns_keys,
            ),
            owns=self._writer.size("own_count", owns),
            others=self._writer.size("other_count", others),
            lane_numbers=f"(vector)({', '.join(map(str, range(crew.lanes)))})",
        )

    def own_group(self) -> list[str]:
        """For a kernel that has a work-group for each group of rows."""
        numbers = "const index_t batch = get_group_id(0) / groups, group = get_group_id(0) % groups;"
        return [numbers, *self.unravel_batch, *self.place()]

    def place(self) -> list[str]:
        return _lines("place", shift=self._shift())

    def load(self, operand: Operand, *columns: str) -> str:
        """The owned rows' elements."""
        return self._writer.load(operand, Point([*self.batch, _own(0), *columns], self._crew.lanes, len(self.batch)))

    def of_query(self, statistic: Operand) -> str:
        if not self._owns_keys:
            return self.load(statistic)
        return self._vectors.splat(self._writer.load(statistic, Point([*self.batch, "other"])), self._dtype)

    def stage(self, deep: Operand, wide: Operand) -> list[str]:
        """Copy the next rows of the other side into the tiles. Past the end, the last row is repeated."""
        rows = "TILE", "min(front + j, others - 1)"
        copies = self.copy(deep, "deep_tile", self._given.depth, *rows)
        copies += self.copy(wide, "wide_tile", self._given.value_depth, *rows)
        return [_BARRIER, *copies, _BARRIER] if self._crew.members > 1 else copies

    def copy(self, operand: Operand, tile: str, width: int, count: str, row: str) -> list[str]:
        """Copy `count` rows into a tile. `row` is the one that becomes row `j`."""
        run = self._crew.run if width % self._crew.run == 0 else 1
        loaded = self._writer.load(operand, Point([*self.batch, row, "d"], run))
        body = [
            f"const uint j = at / {width}, d = at % {width};",
            f"vstore{run}({loaded}, 0, &{tile}[j][d]);" if run > 1 else f"{tile}[j][d] = {loaded};",
        ]
        return block(f"for (uint at = member * {run}; at < {count} * {width}; at += MEMBERS * {run})", body)

    def scores(self, owned: str) -> list[str]:
        dots = self.dots("scores", owned, "deep_tile", self._given.depth, after=f" * {self.scale}")
        return _lines("scores", dots=dots, bias=self._bias())

    def dots(self, name: str, owned: str, tile: str, width: int, after: str = "") -> list[str]:
        parts = {"dots": name, "owned": owned, "tile": tile, "width": width, "after": after}
        if not self._runs_along_a_row(width):
            return _lines("dots", **parts)
        halve, sums, lanes = [], "sums", self._crew.run
        while lanes := lanes // 2:
            halve.append(f"const {self._type(lanes)} sums{lanes} = {sums}.lo + {sums}.hi;")
            sums = f"sums{lanes}"
        return _lines("lone_dots", **parts, run=self._crew.run, run_type=self._type(self._crew.run), halve=halve)

    def mix(self, total: str, weights: str, tile: str, width: int, fade: str = "") -> list[str]:
        """`fade` names an array of factors for what has been summed so far."""
        parts = {"total": total, "weights": weights, "tile": tile, "width": width}
        if self._runs_along_a_row(width):
            run = self._crew.run
            return _lines("lone_mix", **parts, run=run, run_type=self._type(run), fade=f"{fade}[0]" if fade else "1")
        step = next(step for step in (16, 8, 4, 2, 1) if width % step == 0 and step <= self._crew.sums)
        return _lines("mix", **parts, step=step, fade=f"{fade}[v]" if fade else "(vector)1")

    def store(self, operand: Operand, register: str, *columns: str) -> list[str]:
        lines = []
        for lane in range(self._crew.lanes):
            element = self._vectors.lane(register, lane, self._dtype) if self._crew.lanes > 1 else register
            (statement,) = self._writer.store(operand, Point([*self.batch, _own(lane), *columns]), element)
            lines.append(f"if ({_own(lane)} >= start) {statement}")
        return lines

    def load_rows(self, operand: Operand, array: str, width: int) -> list[str]:
        if not self._turns_squares(operand, width):
            return [f"for (int d = 0; d < {width}; d++) {array}[d][v] = {self.load(operand, 'd')};"]
        row = self._writer.load(operand, Point([*self.batch, _own("i"), "d"], self._crew.lanes))
        return _by_squares(width, f"square[i] = {row};", f"{array}[d + i][v] = square[i];")

    def store_rows(self, operand: Operand, array: str, width: int) -> list[str]:
        if not self._turns_squares(operand, width):
            return block(f"for (int d = 0; d < {width}; d++)", self.store(operand, f"{array}[d][v]", "d"))
        (row,) = self._writer.store(operand, Point([*self.batch, _own("i"), "d"], self._crew.lanes), "square[i]")
        return _by_squares(width, f"square[i] = {array}[d + i][v];", f"if ({_own('i')} >= start) {row}")

    def _turns_squares(self, operand: Operand, width: int) -> bool:
        """Whether rows can be moved as vectors and transposed, which is faster than moving each lane."""
        return self._crew.lanes > 1 and width % self._crew.lanes == 0 and operand.strides[-1] == 1

    def _runs_along_a_row(self, width: int) -> bool:
        """Whether a work-item with vector registers owns only one row, as it does when decoding."""
        return self._crew.lanes == 1 < self._crew.run and width % self._crew.run == 0

    def _type(self, lanes: int) -> str:
        return self._writer.dialect(lanes).type(self._dtype)

    def _shift(self) -> str:
        if self._given.query_start is None:
            return "0"
        start = self._writer.load(self._given.query_start, Point([*self.batch, "0", "0"]))
        # Beyond these bounds nothing changes, and an index could overflow.
        sign, queries, keys = ("-", "others", "owns") if self._owns_keys else ("", "owns", "others")
        return f"{sign}(index_t)clamp({start}, -(long){queries}, (long){keys})"

    def _bias(self) -> str:
        mask, vectors = self._given.mask, self._vectors
        if mask is None:
            return "(vector)0"
        if self._owns_keys:
            mask = replace(mask, strides=(*mask.strides[:-2], mask.strides[-1], mask.strides[-2]))
        if mask.dtype is bool_:
            return vectors.select(self.load(mask, "other"), "(vector)0", "(vector)(-INFINITY)", self._dtype)
        return vectors.convert(self.load(mask, "other"), mask.dtype.arithmetic, self._dtype)


def _own(lane: int | str) -> str:
    """The row in a lane of vector `v`."""
    return f"(own + v * LANES + {lane})"


def _by_squares(width: int, read: str, write: str) -> list[str]:
    before, after = (["#pragma unroll", f"for (int i = 0; i < LANES; i++) {each}"] for each in (read, write))
    body = ["vector square[LANES];", *before, *template("transpose").splitlines(), *after]
    return block(f"for (int d = 0; d < {width}; d += LANES)", body)


def _lines(name: str, **parts: object) -> list[str]:
    return fill(template(f"attention_{name}"), **parts).splitlines()
