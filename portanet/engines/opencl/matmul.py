"""What the matmul templates share: the loaders through which they read their operands, and their arithmetic."""

from portanet.dtypes import DType, integer_type
from portanet.engines.codegen import KernelWriter, Point, unravel
from portanet.engines.scalar import Load, Operand, Store
from portanet.engines.specs import MatmulSpec

_ROWS, _COLUMNS = -2, -1
_PAGE = 4096


class StridedProduct:
    """Describes a `MatmulSpec` to a template.

    A template knows its operands only as expressions in `row`, `k` and `column`, so any product that can say where its
    elements are, a convolution for one, can stand in for this class.
    """

    def __init__(self, spec: MatmulSpec, writer: KernelWriter) -> None:
        self._spec = spec
        self._writer = writer
        *batch, self.rows, self.columns = spec.epilogue.shape
        self.batch = tuple(batch)
        self.depth = spec.depth
        # Integers are summed unsigned, where overflow is defined to wrap.
        self.sum_dtype: DType = (
            spec.dtype if spec.dtype.is_float else integer_type(max(spec.dtype.itemsize, 4), signed=False)
        )
        self._unravel_batch, self._batch_coordinates = unravel(writer, "batch", self.batch, "batch")
        self._a_axis, self._b_axis = _fast_axis(spec.a), _fast_axis(spec.b)
        self.a_runs_deep = self._a_axis == _COLUMNS
        # Packing such rows would only copy them, unless they lie whole pages apart and so compete for one cache set.
        row_bytes, is_dense = spec.a.strides[_ROWS] * spec.a.dtype.itemsize, spec.a.strides[_COLUMNS] == 1
        self.a_is_plain = is_dense and spec.a.dtype is self.sum_dtype and row_bytes % _PAGE != 0
        self.b_runs_deep = self._b_axis == _ROWS

    def load_a(self, lanes: int = 1) -> str:
        """The element at `(row, k)`, and its neighbours along the operand's fast axis."""
        return self._load(self._spec.a, Point([*self._batch_coordinates, "(row)", "(k)"], lanes, self._a_axis))

    def load_b(self, lanes: int = 1) -> str:
        """The element at `(k, column)`, and its neighbours along the operand's fast axis."""
        return self._load(self._spec.b, Point([*self._batch_coordinates, "(k)", "(column)"], lanes, self._b_axis))

    def multiply_add(self, a: str, b: str, total: str) -> str:
        return f"fma({a}, {b}, {total})" if self.sum_dtype.is_float else f"{a} * {b} + {total}"

    def epilogue(self, total: str, column: str = "column", lanes: int = 1) -> list[str]:
        """The statements that finish the result at `(row, column)`."""
        total = self._writer.dialect(lanes).convert(total, self.sum_dtype, self._spec.dtype)
        point = Point([*self._batch_coordinates, "row", column], lanes)
        return self._writer.run(self._spec.epilogue, point, accumulator=total)[0]

    def streams(self, column: str) -> list[str]:
        """The addresses at `(row, column)` of the arrays that the epilogue runs through. Write the epilogue first."""
        point = Point([*self._batch_coordinates, "row", column])
        operands = [step.operand for step in self._spec.epilogue.instructions if isinstance(step, Load | Store)]
        streamed = [each for each in operands if each.strides[_ROWS] and each.strides[_COLUMNS] == 1]
        return [self._writer.address(each, point) for each in streamed]

    def template_parts(self) -> dict[str, object]:
        return {
            "number": self._writer.dialect().type(self.sum_dtype),
            "load_a": self.load_a(),
            "load_b": self.load_b(),
            "unravel_batch": self._unravel_batch,
            "rows": self._writer.size("row_count", self.rows),
            "columns": self._writer.size("column_count", self.columns),
            "depth": self._writer.size("depth_count", self.depth),
        }

    def _load(self, operand: Operand, point: Point) -> str:
        return self._writer.dialect(point.lanes).convert(
            self._writer.load(operand, point), self._spec.dtype, self.sum_dtype
        )


def _fast_axis(operand: Operand) -> int:
    return _ROWS if operand.strides[_ROWS] == 1 and operand.strides[_COLUMNS] != 1 else _COLUMNS
