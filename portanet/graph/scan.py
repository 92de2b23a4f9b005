"""`pn.scan`: a loop whose body is traced and compiled once, however many steps it takes."""

from collections.abc import Callable
from typing import Any

from portanet import settings
from portanet.core.foreign import refuse_pytorch
from portanet.core.scope import scope
from portanet.core.symbol import Symbol, holds_symbol
from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.graph.loop import Body, Tensors, loop
from portanet.graph.trees import NUMERIC, leaves, map_leaves, other_leaves, paired_leaves, with_leaves
from portanet.ops.creation import asarray
from portanet.ops.joining import stack
from portanet.ops.operands import as_integer
from portanet.ops.splitting import unstack


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`carry, ys[t] = fn(carry, xs[t])` for each t along the first axis, from `carry = init`. Returns `(carry, ys)`.

    All three may nest tensors in containers, or be None. With no `xs`, give the `length`. With `reverse`, t runs from
    the last step to the first. `fn` is called only once, on stand-ins, and must keep the carry's form, shapes and
    dtypes. The backward pass keeps each step's carry, and computes the rest of the step again.
    """
    if not callable(fn):
        raise DTypeError(f"scan: expected a function or a module, not {type(fn).__name__}")
    if Symbol.is_in_use and holds_symbol((init, xs)):
        raise DTypeError("scan: a symbolic node has no shape to trace the body with; call scan under pn.jit")
    device = next((each.device for each in leaves(Tensor, (init, xs))), None)

    def as_tensors(what: str, tree: Any) -> Any:
        if others := [each for each in other_leaves(NUMERIC, tree) if each is not None]:
            refuse_pytorch("scan", others[0])
            raise DTypeError(f"scan: {what} holds a {type(others[0]).__name__}; use tensors, in tuples, lists or dicts")
        return map_leaves(NUMERIC, lambda x: x if isinstance(x, Tensor) else asarray(x, device=device), tree)

    init, xs = as_tensors("the carry", init), as_tensors("xs", xs)
    steps = range(_common_length(leaves(Tensor, xs), length))[:: -1 if reverse else 1]
    y = None

    def body(carry: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        nonlocal y
        result = fn(with_leaves(init, carry), with_leaves(xs, slices))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise DTypeError(f"scan: the body returned a {type(result).__name__}; return a pair, (carry, y or None)")
        following, y = as_tensors("the carry", result[0]), as_tensors("y", result[1])
        pairs = paired_leaves("scan: the body's carry", following, init)
        if len(pairs) != len(leaves(Tensor, following)):
            raise ArgumentError("scan: the body's carry has a tensor where init has None; start it with zeros")
        return [_like(*pair) for pair in pairs], leaves(Tensor, y)

    is_stepwise = steps and scope.trace is None and (scope.detector is not None or not settings.jit_enabled())
    carry, ys = (_python_loop if is_stepwise else loop)(body, leaves(Tensor, init), leaves(Tensor, xs), steps)
    return with_leaves(init, carry), with_leaves(y, ys)


def _common_length(xs: Tensors, length: int | None) -> int:
    if not all(each.ndim for each in xs):
        raise ShapeError("scan: xs holds a 0-d tensor, which has no steps; let the body read it from its closure")
    lengths = {len(each): f"the shape {each.shape}" for each in xs}
    if length is not None:
        lengths[as_integer("scan", "length", length)] = "length"
    if not lengths or min(lengths) < 0:
        raise ArgumentError("scan: nothing gives the number of steps; pass tensors as xs, or a count as length")
    if len(lengths) > 1:
        found = ", and ".join(f"{count} for {source}" for count, source in lengths.items())
        raise ShapeError(f"scan: the number of steps is {found}; put the steps along the first axis")
    return next(iter(lengths))


def _like(new: Any, old: Tensor) -> Tensor:
    if not isinstance(new, Tensor):
        raise ArgumentError(f"scan: the body's carry has {type(new).__name__} where init has a tensor; keep its form")
    if new.shape != old.shape:
        raise ShapeError(
            f"scan: a carry of shape {old.shape} became {new.shape}; start it with the shape that it keeps"
        )
    if new.dtype is not old.dtype:
        raise DTypeError(f"scan: a carry of {old.dtype} became {new.dtype}; start it as that, or convert with astype")
    return new


def _python_loop(body: Body, carry: Tensors, xs: Tensors, steps: range) -> tuple[Tensors, Tensors]:
    """For debugging: each step has values to look at."""
    slices, ys = [unstack(each) for each in xs], {}
    for at in steps:
        carry, made = body([each.copy() for each in carry], [each[at] for each in slices])
        ys[at] = [each.copy() for each in made]
    return carry, [stack(each) for each in zip(*[ys[at] for at in sorted(ys)], strict=True)]
