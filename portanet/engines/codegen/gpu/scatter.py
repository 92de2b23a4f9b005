"""A deterministic parallel scatter, as a segmented reduction: sort the indices, and give each run to a work-item.

So that none has to add up a very long run, the sorted entries are cut into pieces, those into pieces of pieces, and so
on, with a launch for each level. A piece covers `reach` entries, and is summed ahead if they all have one index.

    sorted indices    3 3   3 3   3 5   5 5      (for pieces of 2)
    reach 2           sum   sum    -    sum
    reach 4           └─ sum ─┘   └── - ──┘
"""

from collections.abc import Callable
from functools import partial
from typing import Generic

from portanet.dtypes import DType, int32
from portanet.engines.codegen.gpu.index_sort import Entries, SortedIndices
from portanet.engines.codegen.lines import Lines, word_for
from portanet.engines.codegen.schedule import Body, Source
from portanet.engines.codegen.writer import WORKSPACE, KernelWriter, Point
from portanet.engines.specs import ScatterSpec
from portanet.layout import Layout, Shape, contiguous, with_length

LONGEST_UNSORTED = 32  # up to this many updates, a serial loop is faster than sorting them
_PIECE = 256
_UNROLL = 8


class SortedScatter(Generic[Source]):
    """The workspace holds the sort's entries, and then the sums of the pieces, level after level."""

    def __init__(self, spec: ScatterSpec, sort: Callable[[Lines, DType], SortedIndices[Source]]) -> None:
        self._spec, self._length = spec, spec.shape[spec.axis]
        self._target = spec.target if spec.accumulate else spec.target.as_bits()
        self._updates = spec.updates if spec.accumulate else spec.updates.as_bits()
        # Along the axes where the indices are broadcast, they are sorted only once.
        distinct = tuple([n if stride else 1 for n, stride in zip(spec.shape, spec.indices.strides, strict=True)])
        lines = Lines.along(spec.axis, with_length(distinct, spec.axis, self._length), spec.indices)
        self._rows = contiguous(with_length(distinct, spec.axis, 1))
        self._word = word_for(max(self._length, spec.extent))
        self._sorted = sort(lines, self._word)
        levels = range(1, self._length.bit_length()) if spec.accumulate and self._length > spec.IN_ORDER else ()
        self._pieces = [count for level in levels if (count := self._length // _PIECE**level)]
        self._sums = contiguous(with_length(spec.shape, spec.axis, max(sum(self._pieces), 1)))
        self._sum_dtype = self._target.dtype if self._target.dtype.itemsize >= 4 else int32

    @property
    def workspace(self) -> int:
        return self._entry_bytes + (self._sums.size * self._sum_dtype.itemsize if self._pieces else 0)

    def kernels(self, for_each: Callable[[Shape, Body], Source]) -> list[Source]:
        shape, axis = self._spec.shape, self._spec.axis
        return [
            *self._sorted.kernels,
            *[
                for_each(with_length(shape, axis, count), partial(self._sum_piece, level))
                for level, count in enumerate(self._pieces)
            ],
            for_each(shape, self._add_run if self._spec.accumulate else self._put_last_of_run),
        ]

    def _put_last_of_run(self, writer: KernelWriter, point: Point) -> list[str]:
        dialect, entries, place = writer.dialect(), self._entries(writer, point), point.coordinates[self._spec.axis]
        is_last = dialect.either(f"{place} == {self._count(writer)} - 1", f"{entries.index(f'{place} + 1')} != picked")
        put = writer.store(self._target, point.moved(self._spec.axis, "picked"), self._update(writer, point, place))
        return [dialect.declare_index("picked", entries.index(place)), *dialect.branch(is_last, put)]

    def _add_run(self, writer: KernelWriter, point: Point) -> list[str]:
        """The work-item at the start of a run adds its updates in order, or of a long run, the largest pieces."""
        dialect, entries, count = writer.dialect(), self._entries(writer, point), self._count(writer)
        add_update = self._add(writer, self._update(writer, point, "position"))

        # A galloping search finds the run's end first, so that the loads of its updates need not wait for one another.
        goes_on = dialect.both(f"stop + leap <= {count}", f"{entries.index('stop + leap - 1')} == picked")
        leap = dialect.assign("stop", "stop + leap")
        find_stop = [
            dialect.declare_index("stop", "position + 1", varies=True),
            dialect.declare_index("leap", "1", varies=True),
            *dialect.repeat(goes_on, [leap, dialect.assign("leap", "leap * 2")]),
            *dialect.repeat("leap > 1", [dialect.assign("leap", "leap / 2"), *dialect.branch(goes_on, [leap])]),
        ]
        has_larger = dialect.both(f"position / reach % {_PIECE} == 0", f"(stop - position) / reach >= {_PIECE}")
        go_up = [dialect.assign("first", f"first + {count} / reach"), dialect.assign("reach", f"reach * {_PIECE}")]
        add_piece = [
            dialect.declare_index("reach", str(_PIECE), varies=True),
            dialect.declare_index("first", "0", varies=True),
            *dialect.repeat(has_larger, go_up),
            *self._add(writer, self._sum(writer, point, "first + position / reach")),
            dialect.assign("position", "position + reach"),
        ]
        add_pieces = [
            *dialect.loop("position", None, f"position % {_PIECE} != 0", "1", add_update),
            *dialect.repeat(f"stop - position >= {_PIECE}", add_piece),
        ]
        target = self._target, point.moved(self._spec.axis, "picked")
        add_run = [
            *find_stop,
            dialect.declare("total", self._target.dtype, writer.load(*target), varies=True),
            *dialect.branch(f"stop - position > {self._spec.IN_ORDER}", add_pieces),
            *dialect.loop("position", None, "position < stop", "1", add_update, unroll=_UNROLL),
            *writer.store(*target, "total"),
        ]
        return [
            dialect.declare_index("position", point.coordinates[self._spec.axis], varies=True),
            dialect.declare_index("picked", entries.index("position")),
            *dialect.branch(dialect.either("position == 0", f"{entries.index('position - 1')} != picked"), add_run),
        ]

    def _sum_piece(self, level: int, writer: KernelWriter, point: Point) -> list[str]:
        dialect, entries, dtype = writer.dialect(), self._entries(writer, point), self._target.dtype
        piece, reach = point.coordinates[self._spec.axis], writer.size("reach", _PIECE ** (level + 1))
        term = self._update(writer, point, "position")
        if level:
            term = self._sum(writer, point, f"{writer.size('below', sum(self._pieces[: level - 1]))} + position")
        pointer, index = self._sum_place(writer, point, f"{writer.size('first', sum(self._pieces[:level]))} + {piece}")
        is_left = f"position < ({piece} + 1) * {_PIECE}"
        add_up = [
            dialect.declare("total", dtype, dialect.literal(-0.0, dtype), varies=True),  # adding 0 would turn −0 into 0
            *dialect.loop("position", f"{piece} * {_PIECE}", is_left, "1", self._add(writer, term), unroll=_UNROLL),
            *dialect.store(pointer, index, "1", self._sum_dtype, dialect.convert("total", dtype, self._sum_dtype)),
        ]
        ends = entries.index(f"{piece} * {reach}"), entries.index(f"({piece} + 1) * {reach} - 1")
        return dialect.branch(" == ".join(ends), add_up)

    def _add(self, writer: KernelWriter, term: str) -> list[str]:
        dialect, dtype = writer.dialect(), self._target.dtype
        return [
            dialect.declare("term", dtype, term),
            dialect.assign("total", writer.apply("add", dtype, "total", "term")),
        ]

    def _update(self, writer: KernelWriter, point: Point, entry: str) -> str:
        position = self._entries(writer, point).position(entry)
        return writer.load(self._updates, point.moved(self._spec.axis, position))

    def _entries(self, writer: KernelWriter, point: Point) -> Entries:
        row = self._offset(writer, point, "row_stride", self._rows)
        start = f"{writer.size('sorted_start', self._sorted.result)} + ({row}) * {self._count(writer)}"
        return Entries(writer, self._word, start)

    def _sum(self, writer: KernelWriter, point: Point, piece: str) -> str:
        loaded = writer.dialect().load(*self._sum_place(writer, point, piece), "1", self._sum_dtype)
        return writer.dialect().convert(loaded, self._sum_dtype, self._target.dtype)

    def _sum_place(self, writer: KernelWriter, point: Point, piece: str) -> tuple[str, str]:
        start = writer.size("sums_start", self._entry_bytes // self._sum_dtype.itemsize)
        step = writer.size("sums_step", self._sums.strides[self._spec.axis])
        index = f"{start} + {self._offset(writer, point, 'sums_stride', self._sums)} + ({piece}) * {step}"
        return writer.pointer(WORKSPACE, self._sum_dtype), index

    def _offset(self, writer: KernelWriter, point: Point, name: str, layout: Layout) -> str:
        """Of the point, along the other axes."""
        steps = [(axis, stride) for axis, stride in enumerate(layout.strides) if stride and axis != self._spec.axis]
        return " + ".join(f"{point.coordinates[axis]} * {writer.size(f'{name}{axis}', n)}" for axis, n in steps) or "0"

    def _count(self, writer: KernelWriter) -> str:
        return writer.size("count", self._length)

    @property
    def _entry_bytes(self) -> int:
        return self._sorted.entries * 2 * self._word.itemsize
