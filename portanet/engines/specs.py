"""Kernel specs: the five families that every engine compiles.

A spec is frozen and hashable, and says everything about a launch but its buffers, their offsets and its scalars.
Nothing in it is empty, and its operands have been validated, promoted and broadcast.
"""

from dataclasses import dataclass, field, fields
from typing import ClassVar

import numpy as np

from portanet.dtypes import DType
from portanet.engines.scalar import Apply, Combine, Operand, Reduction, ScalarProgram
from portanet.layout import Shape


def identity(reduction: Reduction, dtype: DType) -> float:
    """The term that leaves a total as it is."""
    if reduction in ("add", "multiply"):
        return int(reduction == "multiply")
    if dtype.is_integer:
        return int(dtype.limits.max if reduction == "minimum" else dtype.limits.min)
    if dtype.is_float:
        return np.inf if reduction == "minimum" else -np.inf
    return reduction == "minimum"


@dataclass(frozen=True, slots=True)
class KernelSpec:
    """Its two fields are hints, of which at most one is set."""

    specialize: bool = field(default=False, kw_only=True)
    """This very spec will run many times, so code for its shapes alone is worth compiling."""
    sizes_vary: bool = field(default=False, kw_only=True)
    """Specs that differ only in their sizes will follow, so code that serves them all is better than the fastest."""

    @property
    def name(self) -> str:
        """The family and its first few primitives, as an identifier: `matmul_add_maximum`."""
        parts = [getattr(self, member.name) for member in fields(self)]
        steps = [step for part in parts if isinstance(part, ScalarProgram) for step in part.instructions]
        words = [part for part in parts if isinstance(part, str)]
        words += [step.reduction for step in steps if isinstance(step, Combine)]
        words += [step.primitive for step in steps if isinstance(step, Apply)]
        return "_".join([type(self).__name__.removesuffix("Spec").lower(), *list(dict.fromkeys(words))[:4]])


@dataclass(frozen=True, slots=True)
class MapSpec(KernelSpec):
    """Run `program` at every point of its shape."""

    program: ScalarProgram


@dataclass(frozen=True, slots=True)
class ReduceSpec(KernelSpec):
    """Combine the last register of `terms` over its trailing axes, and run `epilogue` on each result.

    `terms.shape` is `epilogue.shape` followed by the reduced axes. The terms may be combined in any fixed order.
    """

    reduction: Reduction
    terms: ScalarProgram
    epilogue: ScalarProgram

    @property
    def dtype(self) -> DType:
        return self.terms.instructions[-1].dtype.arithmetic

    @property
    def identity(self) -> float:
        return identity(self.reduction, self.dtype)

    @property
    def reduced_shape(self) -> Shape:
        return self.terms.shape[len(self.epilogue.shape) :]


@dataclass(frozen=True, slots=True)
class MatmulSpec(KernelSpec):
    """Multiply `a` (*batch, rows, depth) by `b` (*batch, depth, columns), and run `epilogue` on each result.

    `epilogue.shape` is (*batch, rows, columns). `a` and `b` have one dtype, which is not `bool`.
    """

    a: Operand
    b: Operand
    depth: int
    epilogue: ScalarProgram

    @property
    def dtype(self) -> DType:
        return self.a.dtype.arithmetic


@dataclass(frozen=True, slots=True)
class GatherSpec(KernelSpec):
    """`out[..., i, ...] = source[..., indices[..., i, ...], ...]` along `axis`, at every point of `shape`.

    `source` has `extent` elements along `axis`. The indices are `int64` and in range.
    """

    shape: Shape
    axis: int
    extent: int
    source: Operand
    indices: Operand
    out: Operand


@dataclass(frozen=True, slots=True)
class ScatterSpec(KernelSpec):
    """`target[..., indices[..., i, ...], ...] = updates[..., i, ...]` along `axis`, or `+=` if `accumulate`.

    `target` has `extent` elements along `axis`. The indices are `int64` and in range. Updates to one element apply in
    order of `i`. Only numbers accumulate, and never half-precision ones.

    Where over `IN_ORDER` are added to one element, consecutive ones may be summed first, grouped in any fixed way.
    """

    IN_ORDER: ClassVar[int] = 1024

    shape: Shape
    axis: int
    extent: int
    target: Operand
    indices: Operand
    updates: Operand
    accumulate: bool
