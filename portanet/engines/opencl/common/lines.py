"""What the kernels that work along one axis of an array share."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from portanet.dtypes import DType
from portanet.engines.codegen import WORKSPACE, KernelWriter, Point
from portanet.engines.scalar import Operand
from portanet.layout import Shape, coalesce


class Lines(NamedTuple):
    """Arrays as a `batch` of rows. Each operand has a stride for every axis of that, and then one along the rows."""

    batch: Shape
    length: int
    operands: Sequence[Operand]

    @classmethod
    def along(cls, axis: int, shape: Shape, *operands: Operand) -> "Lines":
        batch, outer = coalesce(with_length(shape, axis, 1), [each.strides for each in operands])
        moved = [replace(each, strides=(*rest, each.strides[axis])) for each, rest in zip(operands, outer, strict=True)]
        return cls(batch, shape[axis], moved)

    @property
    def rows(self) -> int:
        return prod(self.batch)

    @property
    def rows_adjoin(self) -> bool:
        """Whether, in the first operand, the next row is nearer than the next element of a row."""
        across, along = self.operands[0].strides[-2:]
        return 0 < abs(across) < abs(along)


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def declare(writer: KernelWriter, **sizes: int) -> list[str]:
    """Makes each size a variable of its name: an argument, or in a specialized kernel, a constant of these lines."""
    texts = {name: writer.size(name, int(value)) for name, value in sizes.items()}
    return [f"const index_t {name} = {text};" for name, text in texts.items() if text != name]


def workspace(writer: KernelWriter, dtype: DType) -> str:
    """A pointer to the start of the workspace."""
    return f"({writer.address(Operand(WORKSPACE, dtype, (0,)), Point(['0']), is_written=True)})"
