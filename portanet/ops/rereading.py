"""Lets several kernels of one op each compute a cheap value, where the compiler would store it for them."""

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Primitive
from portanet.dtypes import DType
from portanet.ops.primitives import cast


@Primitive
def reread(x: Node, *, dtype: DType) -> Node:
    """`x` as `dtype`. What is computed from one call is never merged with the same thing computed from another."""
    like_no_other = nodes.scalar(dtype)  # waiting for it costs nothing, since its value is not read
    return nodes.apply("copy" if dtype is x.dtype else "cast", dtype, x, after=(like_no_other,))


reread.derivatives(x=lambda grad, like: cast(grad, like.dtype))
