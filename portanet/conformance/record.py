"""What the suite knows of an op. Every test is derived from this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import portanet as pn
from portanet import dtypes
from portanet.conformance.calls import Call, flattened
from portanet.conformance.drawing import Draw
from portanet.conformance.layouts import Array
from portanet.conformance.tolerances import EXACT, Tolerance
from portanet.dtypes import DType

ALL = dtypes.ALL
FLOATS = tuple(dtype for dtype in ALL if dtype.is_float)
INTEGERS = tuple(dtype for dtype in ALL if dtype.is_integer)
NUMBERS = (*INTEGERS, *FLOATS)
BITS = (dtypes.bool_, *INTEGERS)

Mode: TypeAlias = Literal["eager", "compiled", "symbolic"]
MODES: tuple[Mode, ...] = ("eager", "compiled", "symbolic")


@dataclass(frozen=True, eq=False)
class Described:
    """What every record has."""

    name: str
    """The op's path from `portanet`, such as `linalg.solve`. A second record for an op adds the form of its call."""
    _: KW_ONLY
    dtypes: tuple[DType, ...] = ALL
    """The operands' dtypes that the op takes. It must refuse the others."""
    raises: Mapping[type[Exception], Sequence[Call]] = field(default_factory=dict)
    """Calls that must raise, by the error that a user would catch."""

    @property
    def op(self) -> Callable[..., Any]:
        op: Callable[..., Any] = attrgetter(self.name.partition("(")[0])(pn)
        return op


@dataclass(frozen=True, eq=False)
class Record(Described):
    """An op whose result its arguments decide."""

    reference: Callable[..., Any]
    """Takes the op's arguments, with promoted NumPy arrays for tensors and with floats widened to `float64`.

    An integer or bool result has the dtype that the op must return. A `float64` one stands for the dtype that the call
    names, or else the operands' if they are floats, or else `float32`.
    """
    arguments: Callable[[Draw], Call]
    tolerance: Tolerance = EXACT
    _: KW_ONLY
    differentiable: bool = True
    floating: bool = False
    """Whether integers and bools are taken as `float32`."""
    free_indices: bool = True
    """False if its indices are valid only in the order drawn, as a `sorter` is."""
    widened: bool = True
    """False if the reference needs floats as they are stored."""
    narrowest: DType | None = None
    """The dtype that narrower float results are widened to."""
    arity: int | None = None
    """For an element-wise op, the number of its operands."""
    modes: tuple[Mode, ...] = MODES
    """An op whose shape depends on data is only eager, and must raise under `jit`."""
    costly: bool = False
    """Whether it takes many kernels. A quick run gives all such ops one dtype and shape, so that they share some."""
    brief: bool = False
    """Whether its kernels are of kinds that other records check, so that a quick run takes only one shape, eagerly."""
    several: bool = False
    """Whether the result is a sequence of tensors."""
    through: Callable[..., Any] | None = None
    """What to call, for an operator that has no name."""

    @property
    def op(self) -> Callable[..., Any]:
        return self.through or super().op

    def results(self, call: Call, tensors: Sequence[pn.Tensor], count: int) -> list[pn.Tensor]:
        """The op's results on `tensors`. A graph node cannot say how many it stands for, so `count` does."""
        result = call.apply(self.op, tensors)
        is_node = self.several and isinstance(result, pn.Tensor)
        return [result[at] for at in range(count)] if is_node else flattened(result)


@dataclass(frozen=True, eq=False)
class RandomRecord(Described):
    """An op that draws random numbers."""

    sample: Callable[..., pn.Tensor]
    """Takes the op, a dtype and any further keywords, and returns some thousands of draws."""
    distribution: Callable[[Array], Array]
    """The probability that a draw is at most each of these values."""
    allowed: Callable[[Array], Any]
    """Whether these are draws that could happen."""
