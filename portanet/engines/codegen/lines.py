"""What the kernels that work along one axis of an array share."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from portanet.dtypes import DType, integer_type
from portanet.engines.scalar import Operand
from portanet.layout import Shape, coalesce, with_length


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


def word_for(values: int) -> DType:
    """The word of a sort's entries, if their keys and positions take so many values."""
    return integer_type(4 if values <= 1 << 32 else 8, signed=False)
