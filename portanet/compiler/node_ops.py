"""What a node does, with the parameters that it needs.

Nodes with equal ops and equal inputs are merged. An op with `eq=False` equals only itself, so it never is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from portanet.dtypes import DType
from portanet.engines.axis_specs import Sliding
from portanet.engines.block_formats import BlockFormat
from portanet.engines.optional_specs import Bound
from portanet.engines.scalar import Constant, Reduction
from portanet.engines.specs import KernelSpec
from portanet.layout import Axes, Layout, Shape

if TYPE_CHECKING:
    from portanet.compiler.nodes import Node


@dataclass(frozen=True, eq=False)
class InputOp:
    """In a buffer before the plan runs."""


@dataclass(frozen=True, eq=False)
class ScalarOp:
    """A number that the host supplies at each run."""


@dataclass(frozen=True)
class IterationOp:
    """A loop's counter. Unlike a constant it is never written into a kernel, so iterations share their kernels."""

    number: np.int64


@dataclass(frozen=True)
class IndexOp:
    """0, 1, 2 and so on: an iota."""


@dataclass(frozen=True)
class UndefinedOp:
    """A blank for inserts to fill."""


@dataclass(frozen=True)
class ViewOp:
    """Another layout of a node that is not a view."""


@dataclass(frozen=True)
class ApplyOp:
    primitive: str  # one of `engines.scalar`, or "copy"


@dataclass(frozen=True)
class CheckOp:
    """Takes a condition, a value and a fault's code: see `engines.scalar.Check`."""


@dataclass(frozen=True, eq=False)
class BarrierOp:
    """Its input. Like JAX's `optimization_barrier` it stops common subexpressions from merging, but it does fuse."""


@dataclass(frozen=True)
class ReduceOp:
    reduction: Reduction
    axes: Axes


class Padding(NamedTuple):
    """How a product's first operand reaches past its image: see `PaddedContractionSpec`."""

    shift: int
    bounds: tuple[Bound, ...]


class Quantization(NamedTuple):
    """How a product's second operand is stored: see `QuantizedMatmulSpec`."""

    format: BlockFormat
    blocks_along_depth: bool


class Winograd(NamedTuple):
    """How a product's first operand is the 3×3 windows of images: see `WinogradSpec`."""

    images: Shape
    windows: Shape
    padding: Shape
    is_gradient: bool


class Depthwise(NamedTuple):
    """How each column of a product has its own first operand, the windows of a channel: see `DepthwiseSpec`."""

    images: Shape
    down: Sliding
    across: Sliding
    band: int | None


@dataclass(frozen=True)
class MatmulOp:
    rows: Shape
    depth: Shape
    columns: Shape
    padding: Padding | None
    quantization: Quantization | None = None
    convolution: Winograd | Depthwise | None = None


@dataclass(frozen=True)
class GatherOp:
    axis: int


@dataclass(frozen=True)
class ScatterOp:
    axis: int
    accumulate: bool


@dataclass(frozen=True)
class InsertOp:
    place: Layout  # where in the result the updates go


@dataclass(frozen=True)
class KernelOp:
    """One launch of the spec `build(*operands)`, whose operands are the inputs and then the results."""

    build: Callable[..., KernelSpec]
    results: tuple[tuple[DType, Layout], ...]  # the node itself is the first
    parts: tuple[Layout, ...]  # if there are any, they tile a lone result and are operands in its place


@dataclass(frozen=True)
class ResultOp:
    position: int  # among the results of the kernel or the loop that is its input


@dataclass(frozen=True, eq=False)
class LoopOp:
    """Runs the graph from `inputs` to `outputs` for each of `steps`.

    The node's inputs and the graph's go together: `carries`, then arrays of which each step reads a slice, then those
    that all steps share. The outputs are the next carries, then values to stack. The node has no value but its results.
    """

    inputs: tuple["Node", ...]
    outputs: tuple["Node", ...]
    effects: tuple["Node", ...]
    carries: int
    strides: tuple[int, ...]  # from one slice to the next
    steps: range


@dataclass(frozen=True, eq=False)
class HostCallOp:
    function: Callable[..., NDArray[Any]]


Immediate: TypeAlias = Constant | ScalarOp | IterationOp | IndexOp | UndefinedOp  # in no buffer: kernels make them
Pointwise: TypeAlias = ApplyOp | CheckOp | BarrierOp
Computed: TypeAlias = (
    Pointwise | ReduceOp | MatmulOp | GatherOp | ScatterOp | InsertOp | KernelOp | ResultOp | LoopOp | HostCallOp
)
NodeOp: TypeAlias = InputOp | Immediate | ViewOp | Computed
