"""What the matmul templates share: the loaders through which they read their operands, and their arithmetic.

The loaders make convolution an implicit GEMM: one operand is the im2col matrix, which they read straight from the
image. Source: github.com/NVIDIA/cutlass, media/docs/implicit_gemm_convolution.md

                      k = (dy, dx, channel)
                    +----------------------+
    row = (n, y, x) |          *           |    * = image[offset(row) + offset(k)]
                    +----------------------+
"""

from math import prod
from typing import NamedTuple

from portanet.dtypes import DType, float32, integer_type
from portanet.engines.codegen import KernelWriter, Point, block, unravel
from portanet.engines.codegen.products import ProductSpec, nests_of
from portanet.engines.optional_specs import QuantizedMatmulSpec
from portanet.engines.scalar import Load, Operand, ScalarProgram, Store
from portanet.layout import Shape, Strides, coalesce, reach

_ROWS, _COLUMNS = -2, -1
_SHORTEST_RUN = 4


class Nest(NamedTuple):
    """The axes of an operand that one index of the product, `row`, `k` or `column`, runs over."""

    name: str
    shape: Shape
    strides: Strides

    @property
    def is_flat(self) -> bool:
        return len(self.shape) == 1

    @property
    def has_runs(self) -> bool:
        """Whether consecutive indices are contiguous in memory, apart from forward jumps where an axis ends."""
        goes_forward = all(
            stride > reach(self.shape[axis:], self.strides[axis:]) for axis, stride in enumerate(self.strides, 1)
        )
        return self.strides[-1] == 1 and goes_forward and (self.is_flat or self.shape[-1] >= _SHORTEST_RUN)

    def offset(self, writer: KernelWriter, index: str) -> str:
        """How far element number `index` lies from the first."""
        terms = []
        for axis in reversed(range(len(self.shape))):
            stride = writer.size(f"{self.name}_stride{axis}", self.strides[axis])
            length = writer.size(f"{self.name}_count{axis}", self.shape[axis]) if axis else ""
            terms.append(f"{index} % {length} * {stride}" if axis else f"{index} * {stride}")
            index = f"{index} / {length}"
        return f"({' + '.join(reversed(terms))})"


class Results:
    """Tells a template how to finish a product's sums. With `parts` (split-K), the epilogue has one more axis."""

    def __init__(self, epilogue: ScalarProgram, dtype: DType, writer: KernelWriter, parts: int) -> None:
        self.program, self.writer, self.parts, self._dtype = epilogue, writer, parts, dtype
        *batch, self.rows, self.columns = epilogue.shape
        self.batch = tuple(batch)
        # Integers are summed unsigned, where overflow is defined to wrap.
        self.sum_dtype: DType = dtype if dtype.is_float else integer_type(max(dtype.itemsize, 4), signed=False)
        self.unravel_batch, self.batch_coordinates = unravel(writer, "batch", self.batch, "batch")

    def epilogue(self, total: str, column: str = "column", lanes: int = 1) -> list[str]:
        """The statements that finish the result at `(row, column)`."""
        total = self.writer.dialect(lanes).convert(total, self.sum_dtype, self._dtype)
        return self.writer.run(self.program, self._result(column, lanes), accumulator=total)[0]

    def epilogue_addresses(self, column: str) -> list[str]:
        """The addresses at `(row, column)` of the arrays that the epilogue runs through. Write the epilogue first."""
        operands = [step.operand for step in self.program.instructions if isinstance(step, Load | Store)]
        streamed = [
            each for each in operands if each.strides[len(self.batch)] and each.strides[len(self.batch) + 1] == 1
        ]
        return [self.writer.address(each, self._result(column, 1)) for each in streamed]

    def _result(self, column: str, lanes: int) -> Point:
        part = ["part"] if self.parts > 1 else []
        return Point([*self.batch_coordinates, "row", column, *part], lanes, len(self.batch) + 1)


class Product(Results):
    """Describes a matrix product or a contraction to a template, which knows its operands only as expressions in
    `row`, `k` and `column`.

    Finding an element in a nest of several axes takes divisions. A template may have them done ahead, by `tabulate`.
    With a `span` (split-K), each part of the depth is that long.
    """

    def __init__(self, spec: ProductSpec, writer: KernelWriter, span: int | None = None) -> None:
        rows, depth, columns = nests_of(spec)
        self.spec, self.depth = spec, prod(depth)
        self.span = span or self.depth
        super().__init__(spec.epilogue, spec.dtype, writer, -(-self.depth // self.span))
        a, b = spec.a.strides[len(self.batch) :], spec.b.strides[len(self.batch) :]
        self.a_nests = Nest("a_rows", rows, a[: len(rows)]), Nest("a_depth", depth, a[len(rows) :])
        b_depth, (b_steps,) = coalesce(depth, [b[: len(depth)]])  # filters are often contiguous where windows are not
        self.b_nests = Nest("b_depth", b_depth, b_steps), Nest("b_columns", columns, b[len(depth) :])
        self._nests = {"row": self.a_nests[:1], "k": (self.a_nests[1], self.b_nests[0]), "column": self.b_nests[1:]}
        self._tables: dict[str, str] = {}  # by nest, the index that its table starts at
        self.a_is_k_major = _fast_axis(*self.a_nests) == _COLUMNS
        self.b_is_k_major = (
            spec.blocks_along_depth if isinstance(spec, QuantizedMatmulSpec) else _fast_axis(*self.b_nests) == _ROWS
        )
        self.a_row_bytes = abs(self.a_nests[0].strides[-1]) * spec.a.dtype.itemsize

    def is_nested(self, index: str) -> bool:
        return not all(nest.is_flat for nest in self._nests[index])

    def tabulate(self, index: str, first: str, count: str, most: int) -> list[str]:
        """Statements that fill a table with the offsets of `count` values of `index` from `first`, for the loaders."""
        lines = []
        for nest in self._nests[index]:
            if not nest.is_flat:
                self._tables[nest.name] = first
                entry = f"{nest.name}[i] = {nest.offset(self.writer, f'({first} + i)')};"
                scalar = "#pragma clang loop vectorize(disable)"  # or Intel's CPU runtime 2026.2 gets some tables wrong
                loop = block(f"for (int i = 0; i < {count}; i++)", [entry])
                lines += [f"index_t {nest.name}[{most}];", scalar, *loop]
        return lines

    def load_a(self, lanes: int = 1) -> str:
        """The element at `(row, k)`, and its neighbours along the operand's fast axis."""
        return self._load(self.spec.a, self.a_nests, ["(row)", "(k)"], lanes)

    def load_b(self, lanes: int = 1) -> str:
        """The element at `(k, column)`, and its neighbours along the operand's fast axis.

        If it is decoded from blocks, its place along that axis must be a multiple of `lanes`.
        """
        if isinstance(self.spec, QuantizedMatmulSpec):
            (row, place), format, dialect = self._in_blocks(), self.spec.format, self.writer.dialect(lanes)
            plain = dialect.load(f"({row})", place, "1", format.dtype)
            decoded = f"decode_{format.name}_{lanes}({row}, {place})" if format.fields else plain
            return dialect.convert(decoded, float32, self.sum_dtype)
        return self._load(self.spec.b, self.b_nests, ["(k)", "(column)"], lanes)

    def address_in_a(self) -> tuple[str, str]:
        """The address of `row`, and how many elements on from there `k` lies."""
        (rows, depth), batch = self.a_nests, self.spec.a.strides[: len(self.batch)]
        matrix = Operand(self.spec.a.slot, self.spec.a.dtype, (*batch, *map(_step, self.a_nests)))
        start = Point([*self.batch_coordinates, self._coordinate(rows, "(row)"), "0"], axis=_fast_axis(rows, depth))
        step = "1" if _step(depth) == 1 else self.writer.size("a_depth_step", _step(depth))
        return self.writer.address(matrix, start), f"{self._coordinate(depth, '(k)')} * {step}"

    def address_in_b(self) -> str:
        """The address of the element at `(k, column)`, or of its block."""
        if isinstance(self.spec, QuantizedMatmulSpec):
            (row, place), format = self._in_blocks(), self.spec.format
            return f"{row} + {place} / {format.length} * {format.size}"
        return self.writer.address(*self._element(self.spec.b, self.b_nests, ["(k)", "(column)"], 1))

    def multiply_add(self, a: str, b: str, total: str) -> str:
        return f"fma({a}, {b}, {total})" if self.sum_dtype.is_float else f"{a} * {b} + {total}"

    def template_parts(self) -> dict[str, object]:
        return {
            "unravel_batch": self.unravel_batch,
            "rows": self.writer.size("row_count", self.rows),
            "columns": self.writer.size("column_count", self.columns),
            "depth": self.writer.size("depth_count", self.depth),
            "span": self.writer.size("span", self.span),
            "part": "get_group_id(1)" if self.parts > 1 else "0",
        }

    def _in_blocks(self) -> tuple[str, str]:
        """The address of the row of blocks that holds `(k, column)`, and the weight's place in that row."""
        b = self.spec.b
        row, place, pitch = ("column", "k", b.strides[-1]) if self.b_is_k_major else ("k", "column", b.strides[-2])
        return self.writer.address(Operand(b.slot, b.dtype, (pitch, 0)), Point([f"({row})", "0"])), f"({place})"

    def _load(self, operand: Operand, nests: tuple[Nest, Nest], indices: list[str], lanes: int) -> str:
        axis, dialect = _fast_axis(*nests), self.writer.dialect(lanes)
        loaded = self.writer.load(*self._element(operand, nests, indices, lanes))
        loaded = dialect.convert(loaded, self.spec.dtype, self.sum_dtype)
        if lanes == 1 or nests[axis].is_flat:
            return loaded
        neighbours = [[*indices] for _ in range(lanes)]
        for lane, neighbour in enumerate(neighbours):
            neighbour[axis] = f"({indices[axis]} + {lane})"
        singly = (
            f"({dialect.type(self.sum_dtype)})({', '.join(self._load(operand, nests, at, 1) for at in neighbours)})"
        )
        first, last = (self._coordinate(nests[axis], neighbours[lane][axis]) for lane in (0, -1))
        return f"{last} - {first} == {lanes - 1} ? {loaded} : {singly}" if nests[axis].has_runs else singly

    def _element(
        self, operand: Operand, nests: tuple[Nest, Nest], indices: list[str], lanes: int
    ) -> tuple[Operand, Point]:
        matrix = Operand(operand.slot, operand.dtype, (*operand.strides[: len(self.batch)], *map(_step, nests)))
        return matrix, Point(
            [*self.batch_coordinates, *map(self._coordinate, nests, indices)], lanes, _fast_axis(*nests)
        )

    def _coordinate(self, nest: Nest, index: str) -> str:
        if nest.is_flat:
            return index
        if nest.name in self._tables:
            return f"{nest.name}[{index} - {self._tables[nest.name]}]"
        return nest.offset(self.writer, index)


def _step(nest: Nest) -> int:
    """The stride of its coordinate. For a nest of several axes, the coordinate is already an offset."""
    return nest.strides[0] if nest.is_flat else 1


def _fast_axis(rows: Nest, columns: Nest) -> int:
    return _ROWS if rows.has_runs and not columns.has_runs else _COLUMNS
