"""Fills the attention templates. `kernels/attention_setup.cl` explains how they divide the work."""

from dataclasses import replace
from typing import NamedTuple

from portanet.dtypes import bool_
from portanet.engines.codegen import KernelWriter, Point, block, fill, unravel
from portanet.engines.opencl.source import constants, template
from portanet.engines.optional_specs import Attention, AttentionGradientSpec, AttentionSpec
from portanet.engines.scalar import Operand
from portanet.layout import Shape, Strides

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


class Crew(NamedTuple):
    """A work-group: its work-items, the rows that each owns, and how many numbers one copies into a tile at a time."""

    members: int
    lanes: int
    run: int
    local_memory: int


def forward(spec: AttentionSpec, writer: KernelWriter, crew: Crew) -> list[str]:
    given = spec.attention
    side = _Side(given, writer, crew, owns_keys=False)
    statistics = side.store(spec.peaks, "peak") + side.store(spec.shares, "share")
    return _lines(
        "forward",
        setup=side.setup(),
        load_query=side.load(given.query, "d"),
        stage=side.stage(given.key, given.value),
        scores=side.scores("query"),
        mix_values=side.mix("mixed", "scores", "wide_tile", given.value_depth, before="fade * "),
        store=side.store_rows(spec.out, "mixed", given.value_depth) + statistics,
    )


def query_gradient(spec: AttentionGradientSpec, writer: KernelWriter, crew: Crew) -> list[str]:
    given = spec.attention
    side = _Side(given, writer, crew, owns_keys=False)
    return _gradient(spec, side, (given.query, spec.grad), (given.key, given.value), spec.query_grad, None)


def key_gradients(spec: AttentionGradientSpec, writer: KernelWriter, crew: Crew) -> list[str]:
    given = spec.attention
    side = _Side(given, writer, crew, owns_keys=True)
    return _gradient(spec, side, (given.key, given.value), (given.query, spec.grad), spec.key_grad, spec.value_grad)


def arrays_of(spec: AttentionSpec | AttentionGradientSpec) -> list[tuple[Shape, Strides]]:
    """The shape and strides of the inputs. Every other operand is dense, and no larger than one of the shapes."""
    given = spec.attention
    like_out = spec.grad if isinstance(spec, AttentionGradientSpec) else spec.out
    matrices = [
        (given.query, given.queries, given.depth),
        (given.key, given.keys, given.depth),
        (given.value, given.keys, given.value_depth),
        (given.mask, given.queries, given.keys),
        (like_out, given.queries, given.value_depth),
    ]
    return [((*given.batch, rows, columns), each.strides) for each, rows, columns in matrices if each is not None]


def _gradient(
    spec: AttentionGradientSpec,
    side: "_Side",
    owned: tuple[Operand, Operand],
    other: tuple[Operand, Operand],
    deep_grad: Operand,
    wide_grad: Operand | None,
) -> list[str]:
    given = spec.attention
    mix = side.mix("deep_grad", "slopes", "deep_tile", given.depth)
    store = side.store_rows(deep_grad, "deep_grad", given.depth)
    if wide_grad is not None:
        mix += side.mix("wide_grad", "scores", "wide_tile", given.value_depth)
        store += side.store_rows(wide_grad, "wide_grad", given.value_depth)
    return _lines(
        "gradient",
        setup=side.setup(),
        load_deep=side.load(owned[0], "d"),
        load_wide=side.load(owned[1], "d"),
        stage=side.stage(*other),
        scores=side.scores("deep"),
        slopes=_lines("dots", dots="slopes", owned="wide", tile="wide_tile", width="VALUE_DEPTH"),
        peak=side.of_query(spec.peaks),
        share=side.of_query(spec.shares),
        dot=side.of_query(spec.dots),
        scale=side.scale,
        mix=mix,
        store=store,
    )


class _Side:
    """The parts of a kernel that owns the queries, or the keys."""

    def __init__(self, given: Attention, writer: KernelWriter, crew: Crew, *, owns_keys: bool) -> None:
        self._given, self._writer, self._crew, self._owns_keys = given, writer, crew, owns_keys
        self._dtype = given.query.dtype.arithmetic
        self._vectors = writer.dialect(crew.lanes)
        self._unravel_batch, self._batch = unravel(writer, "batch", given.batch, "batch")
        self.scale = self._vectors.literal(given.scale, self._dtype)

    def setup(self) -> list[str]:
        given, crew = self._given, self._crew
        owns, others = (given.keys, given.queries) if self._owns_keys else (given.queries, given.keys)
        row_bytes = (given.depth + given.value_depth) * self._dtype.itemsize
        return _lines(
            "setup",
            number=self._writer.dialect().type(self._dtype),
            vector=self._vectors.type(self._dtype),
            constants=constants(
                MEMBERS=crew.members,
                LANES=crew.lanes,
                TILE=next((tile for tile in (16, 8) if tile * row_bytes <= crew.local_memory // 2), 4),
                DEPTH=given.depth,
                VALUE_DEPTH=given.value_depth,
                CAUSAL=given.is_causal,
                OWNS_KEYS=self._owns_keys,
            ),
            owns=self._writer.size("own_count", owns),
            others=self._writer.size("other_count", others),
            unravel_batch=self._unravel_batch,
            lane_numbers=f"(vector)({', '.join(map(str, range(crew.lanes)))})",
        )

    def load(self, operand: Operand, *columns: str) -> str:
        """The owned rows' elements."""
        return self._writer.load(operand, Point([*self._batch, "own", *columns], self._crew.lanes, len(self._batch)))

    def of_query(self, statistic: Operand) -> str:
        if not self._owns_keys:
            return self.load(statistic)
        return self._vectors.splat(self._writer.load(statistic, Point([*self._batch, "other"])), self._dtype)

    def stage(self, deep: Operand, wide: Operand) -> list[str]:
        """Copy the next rows of the other side into the tiles. Past the end, the last row is repeated."""
        copies = self._copy(deep, "deep_tile", self._given.depth) + self._copy(
            wide, "wide_tile", self._given.value_depth
        )
        return [_BARRIER, *copies, _BARRIER] if self._crew.members > 1 else copies

    def scores(self, owned: str) -> list[str]:
        dots = _lines("dots", dots="scores", owned=owned, tile="deep_tile", width="DEPTH")
        return _lines("scores", dots=dots, bias=self._bias(), scale=self.scale)

    def mix(self, total: str, weights: str, tile: str, width: int, before: str = "") -> list[str]:
        step = next(step for step in (4, 2, 1) if width % step == 0)
        return _lines("mix", total=total, weights=weights, tile=tile, width=width, step=step, before=before)

    def store(self, operand: Operand, register: str, *columns: str) -> list[str]:
        lines = []
        for lane in range(self._crew.lanes):
            element = self._vectors.lane(register, lane, self._dtype) if self._crew.lanes > 1 else register
            (statement,) = self._writer.store(operand, Point([*self._batch, f"(own + {lane})", *columns]), element)
            lines.append(f"if (own + {lane} >= start) {statement}")
        return lines

    def store_rows(self, operand: Operand, array: str, width: int) -> list[str]:
        return block(f"for (int d = 0; d < {width}; d++)", self.store(operand, f"{array}[d]", "d"))

    def _bias(self) -> str:
        mask, vectors = self._given.mask, self._vectors
        if mask is None:
            return "(vector)0"
        if self._owns_keys:
            mask = replace(mask, strides=(*mask.strides[:-2], mask.strides[-1], mask.strides[-2]))
        if mask.dtype is bool_:
            return vectors.select(self.load(mask, "other"), "(vector)0", "(vector)(-INFINITY)", self._dtype)
        return vectors.convert(self.load(mask, "other"), mask.dtype.arithmetic, self._dtype)

    def _copy(self, operand: Operand, tile: str, width: int) -> list[str]:
        run = self._crew.run if width % self._crew.run == 0 else 1
        loaded = self._writer.load(operand, Point([*self._batch, "min(front + j, others - 1)", "d"], run))
        body = [
            f"const int j = at / {width}, d = at % {width};",
            f"vstore{run}({loaded}, 0, &{tile}[j][d]);" if run > 1 else f"{tile}[j][d] = {loaded};",
        ]
        return block(f"for (int at = member * {run}; at < TILE * {width}; at += MEMBERS * {run})", body)


def _lines(name: str, **parts: object) -> list[str]:
    return fill(template(f"attention_{name}"), **parts).splitlines()
