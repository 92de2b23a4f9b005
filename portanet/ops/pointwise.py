"""What every element-wise op shares: promotion and broadcasting, fused with the op itself."""

from collections.abc import Callable, Sequence

from portanet.compiler import nodes
from portanet.core.dispatch import Op, Primitive
from portanet.core.tensor import Tensor, TensorLike
from portanet.dtypes import DType
from portanet.ops.operands import common_shape, require, unify
from portanet.ops.primitives import broadcast, cast

ANY = ("bool", "int", "uint", "float")
NUMBERS = ("int", "uint", "float")
BITS = ("bool", "int", "uint")
INTEGERS = ("int", "uint")
FLOATS = ("float",)


def scalar_op(primitive: str, result: DType | None = None) -> Primitive:
    """One of the engines' scalar primitives, on operands of one shape."""
    op = Primitive(lambda *operands: nodes.apply(primitive, result or operands[-1].dtype, *operands), primitive)
    return op.batched_as_it_is()


def formula(body: Callable[..., Tensor]) -> Op:
    """An op of several steps. For half precision they are all in `float32`, and only the result is rounded."""
    return Op(lambda *operands: cast(body(*[cast(x, x.dtype.arithmetic) for x in operands]), operands[0].dtype))


def elementwise(name: str, op: Op, kinds: Sequence[str], *operands: TensorLike) -> Tensor:
    """Apply `op` to the promoted, broadcast operands. An op on `FLOATS` takes anything else as `float32`."""
    dtype, tensors = unify(name, *operands, floats=kinds is FLOATS)
    require(name, dtype, kinds)
    return _promoted(*tensors, name=name, op=op, dtype=dtype)


@Op
def _promoted(*operands: Tensor, name: str, op: Op, dtype: DType) -> Tensor:
    shape = common_shape(name, *[operand.shape for operand in operands])
    return op(*[broadcast(cast(operand, dtype), shape) for operand in operands])
