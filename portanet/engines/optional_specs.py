"""The kernel families that an engine may offer. For one that does not, the core uses the required five."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from portanet.dtypes import DType
from portanet.engines.axis_specs import Sliding
from portanet.engines.block_formats import BlockFormat
from portanet.engines.scalar import Operand, ScalarProgram
from portanet.engines.specs import KernelSpec
from portanet.layout import Shape, Strides


@dataclass(frozen=True, slots=True)
class RowSpec(KernelSpec):
    """Run a program that may `Combine` registers along rows: a softmax, a norm, or several sums of one array.

    The first `row_axes` axes of the program's shape number the rows, and the others run along each. Every `Combine` has
    the same dtype. A store with no stride along the rows writes once for each row.

    An output may share its region with an input that is read only at the same point, or, if no store runs along the
    rows, only in the same row.
    """

    program: ScalarProgram
    row_axes: int


class Lookup(NamedTuple):
    """At each point, the element that lies `indices` × `step` past the one that `source` has there.

    So `source` has no stride along the gathered axis. The indices are `int64`, from 0 to `extent` − 1. No result
    overwrites either operand.
    """

    source: Operand
    indices: Operand
    step: int
    extent: int


@dataclass(frozen=True, slots=True)
class GatherMapSpec(KernelSpec):
    """A `MapSpec` fused with the gathers that it reads. Its program's `Accumulator`s are the `lookups`, in turn."""

    program: ScalarProgram
    lookups: tuple[Lookup, ...]


class Member(NamedTuple):
    """A spec in a bundle. Its region and scalar slots start at `first_region` and `first_scalar` of the bundle's."""

    spec: KernelSpec
    first_region: int
    first_scalar: int


@dataclass(frozen=True, slots=True)
class BundleSpec(KernelSpec):
    """Several small kernels in one launch. Those of a chain run in turn, and no chain touches what another writes.

    A member is a map, a reduction, a row program, a gather, a scatter, a product with a vector or, on an engine that
    has those, a quantized product that `has_few_rows`. If it shares its chain, it has at most `MOST_CHAINED_POINTS`
    points, so that one work-group can run the whole chain.
    """

    MOST_CHAINED_POINTS: ClassVar[int] = 1024

    chains: tuple[tuple[Member, ...], ...]

    @property
    def members(self) -> list[Member]:
        return [member for chain in self.chains for member in chain]

    @property
    def name(self) -> str:
        """The members' families: `bundle_map_scatter`."""
        return "_".join(["bundle", *dict.fromkeys(member.spec.name.partition("_")[0] for member in self.members)])


@dataclass(frozen=True, slots=True)
class ContractionSpec(KernelSpec):
    """A matrix product whose rows, depth and columns each run over several axes, in row-major order.

    `a` is (*batch, *rows, *depth), `b` is (*batch, *depth, *columns), and `epilogue.shape` is `batch`, then the number
    of rows and that of columns. An operand's elements may overlap: a convolution is a contraction with the windows of
    an image, and so are both its gradients.
    """

    a: Operand
    b: Operand
    rows: Shape
    depth: Shape
    columns: Shape
    epilogue: ScalarProgram

    @property
    def dtype(self) -> DType:
        return self.a.dtype.arithmetic


class Bound(NamedTuple):
    """A bounds check on one image axis: a point is inside if 0 <= `start` + dot(point, `steps`) < `length`."""

    start: int
    steps: Strides
    length: int


@dataclass(frozen=True, slots=True)
class PaddedContractionSpec(KernelSpec):
    """A `ContractionSpec` in which `a` is the windows of an image that has zeros around it: an implicit GEMM.

    The element of `a` at a point is zero, and is not read, if the point lies outside any of the `bounds`. Otherwise it
    is `shift` + dot(point, strides) elements past its region's offset. A bound has no step along the batch.
    """

    a: Operand
    b: Operand
    rows: Shape
    depth: Shape
    columns: Shape
    epilogue: ScalarProgram
    shift: int
    bounds: tuple[Bound, ...]

    @property
    def dtype(self) -> DType:
        return self.a.dtype.arithmetic


@dataclass(frozen=True, slots=True)
class WinogradSpec(KernelSpec):
    """A 3×3 convolution of stride 1, or its weight's gradient, for an engine to compute with fewer multiplications.

    `a` is (*batch, *images), and `images` is (count, height, width, channels). Tap (i, j) of window (y, x) lies at
    (y + i, x + j) − `padding`, and is zero outside the image. There are `windows` down and across.

    `b` is the filters, (*batch, 3, 3, channels, features), and `epilogue.shape` is (*batch, count · windows, features).
    If `is_gradient`, those two trade places: `b` is (*batch, count, *windows, features), and the epilogue has 9 ·
    channels rows. The sums are `float32`. There are at least `FEWEST` channels and features, and both are contiguous.
    """

    FEWEST: ClassVar[int] = 16

    a: Operand
    b: Operand
    images: Shape
    windows: Shape
    padding: Shape
    is_gradient: bool
    epilogue: ScalarProgram

    @property
    def dtype(self) -> DType:
        return self.a.dtype.arithmetic


@dataclass(frozen=True, slots=True)
class DepthwiseSpec(KernelSpec):
    """A convolution of floats in which each channel has one filter, or the filters' gradient, and then an epilogue.

    `a` is (*batch, *images), and `images` is (count, height, width, channels). A tap outside the image is zero. `b` is
    the filters, (*batch, down.taps, across.taps, channels). `epilogue.shape` is (*batch, count · windows, channels).

    With a `band`, it is the gradient. `b` is then the cotangents, (*batch, count, down.windows, across.windows,
    channels). Their rows, through all the images, are cut into bands of so many, of which the last may be shorter.
    Each band has its own sums, and `epilogue.shape` is (*batch, bands · taps, channels).
    """

    a: Operand
    b: Operand
    images: Shape
    down: Sliding
    across: Sliding
    band: int | None
    epilogue: ScalarProgram

    @property
    def dtype(self) -> DType:
        return self.a.dtype.arithmetic


@dataclass(frozen=True, slots=True)
class QuantizedMatmulSpec(KernelSpec):
    """A `MatmulSpec` of floats with a batch of one, whose `b` is stored in blocks and decoded as it is read.

    The blocks run along the depth if `blocks_along_depth`, as a linear layer's weight does, and else along the columns.
    `b` has the format's dtype. Its stride along the blocks is 1, and the other is from one row of blocks to the next.
    Blocks of an even size start at even addresses. The rows of `a` are contiguous, and a decoded weight may be rounded
    to its dtype.
    """

    FEW_ROWS: ClassVar[int] = 4

    a: Operand
    b: Operand
    depth: int
    epilogue: ScalarProgram
    format: BlockFormat
    blocks_along_depth: bool

    @property
    def dtype(self) -> DType:
        return self.a.dtype.arithmetic

    @property
    def has_few_rows(self) -> bool:
        """Whether it is a few dot products with each row of blocks, as in decoding, for which tiles would not pay."""
        return self.blocks_along_depth and self.epilogue.shape[-2] <= self.FEW_ROWS

    @property
    def name(self) -> str:
        """With the format in front: `q4_0_matmul_add`."""
        return f"{self.format.name}_{super(QuantizedMatmulSpec, self).name.removeprefix('quantized')}"


@dataclass(frozen=True, slots=True)
class Attention:
    """The sizes and inputs of softmax(scale · query·keyᵀ + mask) · value.

    `query` is (*batch, queries, depth), `key` is (*batch, keys, depth) and `value` is (*batch, keys, value_depth), all
    of one float dtype, with neither depth over `DEEPEST`. `mask`, if any, is (*batch, queries, keys). A key is hidden
    from a query, whatever its score, where the mask is false or −∞, and if `is_causal`, where it comes after the query.

    Query i stands at key i, unless there is a `query_start`. That is `int64`, (*batch, 1, 1), may hold any value, and
    puts query i at key `query_start` + i.
    """

    DEEPEST: ClassVar[int] = 256

    batch: Shape
    queries: int
    keys: int
    depth: int
    value_depth: int
    scale: float
    is_causal: bool
    query: Operand
    key: Operand
    value: Operand
    mask: Operand | None
    query_start: Operand | None = None


@dataclass(frozen=True, slots=True)
class AttentionSpec(KernelSpec):
    """`out` (*batch, queries, value_depth) is the attention, with zeros for a query that sees no key.

    `peaks` (*batch, queries) gets each query's highest score, and `shares` gets 1 / Σ exp(score − peak). These are the
    softmax statistics that FlashAttention keeps for its backward pass. Both are zero for a query that sees no key.
    """

    attention: Attention
    out: Operand
    peaks: Operand
    shares: Operand


@dataclass(frozen=True, slots=True)
class AttentionGradientSpec(KernelSpec):
    """The gradients of an `AttentionSpec`, from the cotangent `grad` of its `out`, its `peaks` and its `shares`.

    `dots` (*batch, queries) is Σ grad · out along the value depth.
    """

    attention: Attention
    grad: Operand
    peaks: Operand
    shares: Operand
    dots: Operand
    query_grad: Operand
    key_grad: Operand
    value_grad: Operand


@dataclass(frozen=True, slots=True)
class AttentionDropoutSpec(KernelSpec):
    """Either attention spec, with dropout between the softmax and the values. `peaks` and `shares` are as without.

    Number the weights (*batch, queries, keys) in row-major order. Weight n survives if w ≥ `threshold`, where w is the
    first word of Threefry-2×32-20 of (n mod 2³², n div 2³²) under `key`, which is two `uint32`. The survivors are
    multiplied by `scale`. The threshold is less than 2³².
    """

    undropped: AttentionSpec | AttentionGradientSpec
    key: Operand
    threshold: int
    scale: float

    @property
    def attention(self) -> Attention:
        return self.undropped.attention


@dataclass(frozen=True, slots=True)
class BlockSpec(KernelSpec):
    """A family on a batch of small `float32` or `float64` matrices, of at most `LARGEST` rows.

    The result has `shape`, which is (batch, rows, columns). Larger problems are cut into these and matrix products.
    """

    LARGEST: ClassVar[int] = 32

    shape: Shape


@dataclass(frozen=True, slots=True)
class CholeskySpec(BlockSpec):
    """`out` is lower triangular, with zeros above, and `out @ out.T` is `a`, of which only the lower triangle is read.

    If `a` is not positive definite, the diagonal of `out` holds a zero or a NaN.
    """

    a: Operand
    out: Operand


@dataclass(frozen=True, slots=True)
class TriangularSolveSpec(BlockSpec):
    """`tril(a) @ out` is `b`. What is above the diagonal of `a` is not read."""

    a: Operand
    b: Operand
    out: Operand


@dataclass(frozen=True, slots=True)
class LuSpec(KernelSpec):
    """LU factorisation with partial pivoting of `float32` or `float64` panels: `a[order]` is L @ U.

    `a` and `out` have `shape`, which is (batch, rows, columns), with no more columns than rows or `WIDEST`. `out` holds
    U, and below the diagonal the unit triangle L. A pivot is the first of the largest magnitude, or the first NaN, and
    a zero one divides nothing. `order` (batch, rows) is `int64`, and `parity` (batch) is its sign, 1 or −1.
    `out` and `order` are contiguous down the rows.
    """

    WIDEST: ClassVar[int] = 64

    shape: Shape
    a: Operand
    out: Operand
    order: Operand
    parity: Operand
