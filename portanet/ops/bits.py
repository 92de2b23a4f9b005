"""Shifts, bit counts, and bytes read as another dtype."""

from portanet.compiler import nodes
from portanet.core.dispatch import Op, Primitive
from portanet.core.tensor import Tensor, TensorLike
from portanet.core.transfer import literal
from portanet.dtypes import DType, DTypeLike, as_dtype, bool_, integer_type, uint8
from portanet.errors import ShapeError
from portanet.layout import Shape, inverse
from portanet.ops.logic import where
from portanet.ops.operands import as_tensor
from portanet.ops.operation import operation
from portanet.ops.pointwise import INTEGERS, elementwise, scalar_op
from portanet.ops.primitives import cast, order_of, permute

# Engines are given only counts from zero up to the width.
_shift_left, shift_right = scalar_op("shift_left"), scalar_op("shift_right")
_reinterpret = Primitive(nodes.reinterpret)
_reinterpret.batching(lambda x, dtype, shape: _reinterpret(x, dtype=dtype, shape=(len(x), *shape)))


def shifted_left(x: Tensor, count: int) -> Tensor:
    return _shift_left(x, literal(count, x.dtype, x.device, x.shape))


def shifted_right(x: Tensor, count: int) -> Tensor:
    return shift_right(x, literal(count, x.dtype, x.device, x.shape))


def _width(x: Tensor) -> int:
    return 8 * x.dtype.itemsize


def _unsigned(x: Tensor) -> Tensor:
    return cast(x, integer_type(x.dtype.itemsize, signed=False))


@Op
def _left(x: Tensor, count: Tensor) -> Tensor:
    return where(_unsigned(count) < _width(x), _shift_left(x, count & (_width(x) - 1)), 0)


@Op
def _logical_right(x: Tensor, count: Tensor) -> Tensor:
    count = _unsigned(count)
    return cast(where(count < _width(x), shift_right(_unsigned(x), count & (_width(x) - 1)), 0), x.dtype)


@Op
def _right(x: Tensor, count: Tensor) -> Tensor:
    if x.dtype.kind == "uint":
        return _logical_right(x, count)
    return shift_right(x, where(_unsigned(count) < _width(x), count, _width(x) - 1))


@Op
def _popc(x: Tensor) -> Tensor:
    """SWAR popcount: add adjacent fields of 1, 2 and 4 bits, then multiply to sum the bytes into the top one."""
    counts, all_ones = _unsigned(x), 2 ** _width(x) - 1
    for field in (1, 2, 4):
        every_other_field = all_ones // (2**field + 1)
        counts = (counts & every_other_field) + (shifted_right(counts, field) & every_other_field)
    return cast(shifted_right(counts * (all_ones // 255), _width(x) - 8), x.dtype)


@Op
def _clz(x: Tensor) -> Tensor:
    smeared = _unsigned(x)  # the highest one is copied into every lower bit
    for doubling in range((_width(x) - 1).bit_length()):
        smeared = smeared | shifted_right(smeared, 2**doubling)
    return cast(_popc(~smeared), x.dtype)


@operation()
def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 << x2. A count that is negative, or the width or more, gives 0."""
    return elementwise("bitwise_left_shift", _left, INTEGERS, x1, x2)


@operation()
def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 >> x2, filling with the sign. A count that is negative, or the width or more, leaves only the sign."""
    return elementwise("bitwise_right_shift", _right, INTEGERS, x1, x2)


@operation()
def logical_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 >> x2, filling with zeros at the dtype's own width.

    A count that is negative, or the width or more, gives 0.
    """
    return elementwise("logical_right_shift", _logical_right, INTEGERS, x1, x2)


@operation()
def popc(x: Tensor, /) -> Tensor:
    """The number of bits that are one, the sign bit included, in the dtype of x."""
    return elementwise("popc", _popc, INTEGERS, x)


@operation()
def clz(x: Tensor, /) -> Tensor:
    """The number of zero bits before the highest one, in the dtype of x. For 0 it is the width."""
    return elementwise("clz", _clz, INTEGERS, x)


@operation(compute="nothing")
def bitcast_convert(x: Tensor, dtype: DTypeLike, /) -> Tensor:
    """The bytes of `x` as `dtype`. No gradient flows through it.

    Narrowing appends an axis: float32 (10,) gives float16 (10, 2). Widening needs a last axis as long as the ratio of
    the sizes, and drops it. To `bool`, a non-zero byte is true.
    """
    x, dtype = as_tensor("bitcast_convert", x).detach(), as_dtype(dtype)
    x.device.require(dtype)
    shape = x.shape
    if dtype.itemsize < x.dtype.itemsize:
        shape = (*shape, x.dtype.itemsize // dtype.itemsize)
    elif dtype.itemsize > x.dtype.itemsize:
        ratio = dtype.itemsize // x.dtype.itemsize
        if shape[-1:] != (ratio,):
            raise ShapeError(
                f"bitcast_convert: one {dtype} takes {ratio} of {x.dtype}, and the shape is {shape}; "
                f"reshape it so that its last axis has length {ratio}"
            )
        shape = shape[:-1]
    else:  # which keeps the order in memory
        order = order_of(x)
        x = permute(x, axes=order)
        return permute(_reinterpreted(x, dtype, x.shape), axes=inverse(order))
    return _reinterpreted(x, dtype, shape)


def _reinterpreted(x: Tensor, dtype: DType, shape: Shape) -> Tensor:
    return cast(_reinterpret(x, dtype=uint8 if dtype is bool_ else dtype, shape=shape), dtype)
