"""Runs scalar programs with NumPy, a whole array an instruction, for engines whose buffers the host can address."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from portanet.dtypes import DType, int64
from portanet.engines.erf import erf
from portanet.engines.scalar import (
    PRIMITIVES,
    Accumulator,
    Apply,
    Check,
    Constant,
    Index,
    Instruction,
    Load,
    Operand,
    Scalar,
    ScalarProgram,
    Store,
    sources,
)
from portanet.layout import Shape

Array: TypeAlias = NDArray[Any]
HostRegion: TypeAlias = tuple[Any, int]  # an object with the buffer protocol, and an offset in elements

UFUNCS: dict[str, Any] = {
    **{name: getattr(np, name) for name in PRIMITIVES if hasattr(np, name)},
    "erf": erf,
    "quotient": lambda x, y: np.floor_divide(x - np.fmod(x, y), y),
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


def host_view(operand: Operand, shape: Shape, regions: Sequence[HostRegion]) -> Array:
    """The operand as a NumPy array that shares its buffer."""
    buffer, offset = regions[operand.slot]
    size = operand.dtype.itemsize
    return np.ndarray(shape, operand.dtype.numpy, buffer, offset * size, [step * size for step in operand.strides])


class Evaluator:
    """A scalar program, ready to run on host memory."""

    def __init__(self, program: ScalarProgram) -> None:
        self._shape = program.shape
        self._instructions = program.instructions
        last_use = {source: at for at, step in enumerate(program.instructions) for source in sources(step)}
        self._dying: list[list[int]] = [[] for _ in program.instructions]
        for register, at in last_use.items():
            self._dying[at].append(register)
        self._several_stores = sum(isinstance(step, Store) for step in program.instructions) > 1
        self._stored = {step.source for step in program.instructions if isinstance(step, Store)}

    def __call__(
        self,
        regions: Sequence[HostRegion],
        scalars: Sequence[np.generic],
        accumulator: Array | list[Array] | None = None,
    ) -> Array:
        """Run the program, and return its last register, which broadcasts to the program's shape.

        A list has an array for each `Accumulator` in turn.
        """
        supplied = iter(accumulator) if isinstance(accumulator, list) else repeat(accumulator)
        registers: list[Any] = []
        with np.errstate(all="ignore"):
            for at, instruction in enumerate(self._instructions):
                given = next(supplied) if isinstance(instruction, Accumulator) else None
                result = self._execute(instruction, registers, regions, scalars, given)
                if self._several_stores and at in self._stored and not result.flags.owndata:
                    result = result.copy()  # a view of a buffer that an earlier store may overwrite
                registers.append(result)
                for register in self._dying[at]:
                    registers[register] = None
        return np.asarray(registers[-1])

    def _execute(
        self,
        instruction: Instruction,
        registers: list[Any],
        regions: Sequence[HostRegion],
        scalars: Sequence[np.generic],
        accumulator: Array | None,
    ) -> Any:
        match instruction:
            case Apply("cast", dtype, (source,)):
                return _cast(np.asarray(registers[source]), dtype)
            case Apply("where", _, (condition, chosen, otherwise)) if np.size(registers[condition]) == 1:
                return registers[chosen if registers[condition] else otherwise]
            case Apply(primitive, _, args):
                function: Callable[..., Array] = UFUNCS[primitive]
                return function(*[registers[source] for source in args])
            case Load(operand):
                # Broadcast axes keep length one, so that what depends on them alone is computed once.
                shape = tuple(
                    [length if step else 1 for length, step in zip(self._shape, operand.strides, strict=True)]
                )
                return host_view(operand, shape, regions).astype(instruction.dtype.numpy, copy=False)
            case Store(operand, source):
                host_view(operand, self._shape, regions)[...] = registers[source]
                return None
            case Scalar(_, slot):
                return scalars[slot]
            case Constant():
                return instruction.value
            case Index(strides):
                axes = np.indices(self._shape, np.int64, sparse=True)
                return sum((axis * step for axis, step in zip(axes, strides, strict=True) if step), np.int64(0))
            case Accumulator():
                return accumulator
            case Check(holds, value, code, slot):
                valid, values = np.broadcast_arrays(registers[holds], registers[value])
                fault = host_view(Operand(slot, int64, (1,)), (2,), regions)
                if not valid.all() and not fault[0]:
                    fault[:] = registers[code], values[~valid][0]
                return np.where(valid, values, 0)


def _cast(values: Array, dtype: DType) -> Array:
    if dtype.is_integer and values.dtype.kind == "f":
        # NumPy leaves NaN and out-of-range values to the processor; here they give zero and the nearest limit.
        limits = dtype.limits
        too_high = values >= float(limits.max + 1)
        inside = np.where(too_high | np.isnan(values), 0, np.maximum(values, limits.min)).astype(dtype.numpy)
        return np.where(too_high, dtype.numpy.type(limits.max), inside)
    widened = values.astype(dtype.arithmetic.numpy, copy=False)
    return widened if dtype.arithmetic is dtype else widened.astype(dtype.numpy).astype(widened.dtype)
