"""A deterministic parallel scatter: sort the indices, and give each run of equal ones to a work-item."""

from math import prod

from portanet.engines.codegen import KernelWriter, Point, fill
from portanet.engines.opencl.common.entries import word_for
from portanet.engines.opencl.common.lines import Lines, declare, with_length, workspace
from portanet.engines.opencl.common.source import KernelSource, constants, template
from portanet.engines.opencl.gpu.sort import MergeSort
from portanet.engines.opencl.gpu.target import GpuTarget
from portanet.engines.specs import ScatterSpec
from portanet.layout import Shape, contiguous

LONGEST_UNSORTED = 32  # up to this many updates, a serial loop is faster than sorting them
_PIECE = 256


def kernels(gpu: GpuTarget, spec: ScatterSpec) -> tuple[list[KernelSource], int]:
    scatter = _SortedScatter(gpu, spec)
    return scatter.kernels, scatter.workspace_bytes


class _SortedScatter:
    """The workspace holds the sort's entries, and then the sums of pieces: see `kernels/scatter_pieces.cl`."""

    def __init__(self, gpu: GpuTarget, spec: ScatterSpec) -> None:
        self._gpu, self._spec = gpu, spec
        length = spec.shape[spec.axis]
        # Along the axes where the indices are broadcast, they are sorted only once.
        distinct = tuple([n if stride else 1 for n, stride in zip(spec.shape, spec.indices.strides, strict=True)])
        lines = Lines.along(spec.axis, with_length(distinct, spec.axis, length), spec.indices)
        self._rows = contiguous(with_length(distinct, spec.axis, 1))
        self._word = word_for(max(length, spec.extent))
        self._sort = MergeSort(gpu, spec, lines, self._word, count=length, descending=False)

        counts = []  # of the pieces at each level
        if spec.accumulate and length > spec.IN_ORDER:
            counts = [count for level in range(1, length.bit_length()) if (count := length // _PIECE**level)]
        self._sums = contiguous(with_length(spec.shape, spec.axis, max(sum(counts), 1)))
        self.kernels = list(self._sort.kernels)
        for level, count in enumerate(counts):
            sizes = {"reach": _PIECE ** (level + 1), "first": sum(counts[:level]), "below": sum(counts[: level - 1])}
            self.kernels.append(self._for_each("gpu/scatter_pieces", with_length(spec.shape, spec.axis, count), sizes))
        self.kernels.append(self._for_each("gpu/scatter_add" if spec.accumulate else "gpu/scatter_put", spec.shape, {}))
        sums_bytes = prod(self._sums.shape) * spec.target.dtype.itemsize if counts else 0
        self.workspace_bytes = self._sort.entries * 2 * self._word.itemsize + sums_bytes

    def _for_each(self, name: str, shape: Shape, sizes: dict[str, int]) -> KernelSource:
        spec, axis = self._spec, self._spec.axis
        target, updates = (each if spec.accumulate else each.as_bits() for each in (spec.target, spec.updates))

        def body(writer: KernelWriter, point: Point) -> list[str]:
            def at(place: str) -> Point:
                return Point([*point.coordinates[:axis], place, *point.coordinates[axis + 1 :]])

            def offset(array: str, strides: tuple[int, ...]) -> str:
                steps = [(each, stride) for each, stride in enumerate(strides) if stride and each != axis]
                terms = [f"{point.coordinates[each]} * {writer.size(f'{array}{each}', step)}" for each, step in steps]
                return " + ".join(terms) or "0"

            entries = f"(__global entry *){workspace(writer, self._word)}"
            parts: dict[str, object] = {}
            if spec.accumulate:
                parts = {
                    "constants": constants(PIECE=_PIECE, IN_ORDER=spec.IN_ORDER),
                    "sums": f"(__global number *)({entries} + {writer.size('sums_start', self._sort.entries)})"
                    f" + ({offset('sums_stride', self._sums.strides)})",
                    "sums_step": writer.size("sums_step", self._sums.strides[axis]),
                    "add": writer.apply("add", target.dtype, "total", "term"),
                    "before": writer.load(target, at("picked")),
                }
            return fill(
                template(name),
                word=writer.dialect().type(self._word),
                number=writer.dialect().type(target.dtype),
                sizes=declare(writer, count=spec.shape[axis], **sizes),
                entries=f"{entries} + {writer.size('sorted_start', self._sort.result)}"
                f" + ({offset('row_stride', self._rows.strides)}) * count",
                place=point.coordinates[axis],
                update=writer.load(updates, at("(index_t)entries[position].y")),
                store=writer.store(target, at("picked"), "total"),
                **parts,
            ).splitlines()

        return self._gpu.for_each(spec, shape, body, vectorize=False)
