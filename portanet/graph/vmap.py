"""`pn.vmap`: a function of one example, made into a function of a batch."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, NamedTuple

import numpy as np

from portanet.core.foreign import refuse_pytorch
from portanet.core.symbol import Symbol, holds_symbol
from portanet.core.tensor import Tensor
from portanet.core.values import Batched, Value
from portanet.errors import ArgumentError, DTypeError, ShapeError, TransformError
from portanet.graph.batching import Batching
from portanet.graph.trees import ARRAYS, NUMERIC, map_leaves, map_prefix, other_leaves
from portanet.layout import inverse
from portanet.ops.creation import asarray
from portanet.ops.operands import as_axis, as_integer
from portanet.ops.primitives import permute


class _Argument(NamedTuple):
    """A mapped tensor, the stand-in that the function gets, and the value which that began with."""

    whole: Tensor
    axis: int
    example: Tensor
    value: Value


def vmap(
    fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None
) -> Callable[..., Any]:
    """`vmap(fn)(xs)` is `stack([fn(x) for x in xs])`, with each op run once for all the examples.

    `in_axes` says which axis of each positional argument holds the examples, with None for an argument that they
    share. `out_axes` says where they go in each result. Each is one value for everything, or nests as the arguments or
    the results do. Keyword arguments are mapped along axis 0. `axis_size` is the number of examples, and is needed only
    if no argument is mapped. Each example draws random numbers of its own.
    """
    if not callable(fn):
        raise DTypeError(f"vmap: expected a function or a module, not {type(fn).__name__}")

    def mapped(*args: Any, **kwargs: Any) -> Any:
        if Symbol.is_in_use and holds_symbol((*args, *kwargs.values())):
            return Symbol(mapped, args, kwargs)
        level, arguments = Batching(0), list[_Argument]()

        def examples(axis: Any, tree: Any) -> Any:
            return tree if axis is None else _examples(level, axis, tree, arguments)

        given, named = map_prefix("vmap: in_axes", examples, in_axes, args), examples(0, kwargs)
        level.size = _common_size(arguments, axis_size)
        try:
            result = _gathered(level, level.run(fn, *given, **named), out_axes)
        finally:
            del given, named
            escaped = level.undo_escaping_writes()
        if escaped:
            raise TransformError(
                f"vmap: the function wrote each example's values into one tensor from outside, of shape "
                f"{escaped[0].shape}, as batch normalization does in training; return the values, pass that tensor as "
                "a mapped argument, or call eval() on the module"
            )
        for whole, axis, example, value in arguments:
            if example._value is not value:
                whole[...] = _first_axis_to(level.stacked(example), axis)
        return result

    return update_wrapper(mapped, fn, updated=())


def _examples(level: Batching, axis: Any, tree: Any, arguments: list[_Argument]) -> Any:
    if others := [each for each in other_leaves(ARRAYS, tree) if each is not None]:
        refuse_pytorch("vmap", others[0])
        raise DTypeError(
            f"vmap: a {type(others[0]).__name__} has no axis to map; pass it by position, with None in in_axes"
        )

    def example(array: Tensor | np.ndarray[Any, Any]) -> Tensor:
        whole = array if isinstance(array, Tensor) else asarray(array)
        if not whole.ndim:
            raise ShapeError("vmap: a 0-d tensor has no axis to map; pass it by position, with None in in_axes")
        at = as_axis("vmap: in_axes", axis, whole.ndim)
        value = Batched(level, permute(whole, axes=_axis_first(at, whole.ndim)), is_mapped=True)
        arguments.append(_Argument(whole, at, whole._clone_with(value), value))
        return arguments[-1].example

    return map_leaves(ARRAYS, example, tree)


def _common_size(arguments: list[_Argument], axis_size: int | None) -> int:
    sizes = {each.whole.shape[each.axis]: f"axis {each.axis} of the shape {each.whole.shape}" for each in arguments}
    if axis_size is not None:
        sizes[as_integer("vmap", "axis_size", axis_size)] = "axis_size"
    if not sizes or min(sizes) < 0:
        raise ArgumentError("vmap: nothing gives the number of examples; map an argument, or pass a count as axis_size")
    if len(sizes) > 1:
        found = ", and ".join(f"{size} for {source}" for size, source in sizes.items())
        raise ShapeError(f"vmap: the number of examples is {found}; give None in in_axes for what they share")
    return next(iter(sizes))


def _gathered(level: Batching, result: Any, out_axes: Any) -> Any:
    def whole(axis: Any, leaf: Any) -> Tensor:
        x = leaf._live() if isinstance(leaf, Tensor) else asarray(leaf)
        if axis is not None:
            return _first_axis_to(level.stacked(x), as_axis("vmap: out_axes", axis, x.ndim + 1))
        inner, is_mapped = level.split(x)
        if is_mapped:
            raise ArgumentError(
                f"vmap: out_axes is None for a result of shape {x.shape} that differs between examples; give its axis"
            )
        return inner._alias()

    def wholes(axis: Any, tree: Any) -> Any:
        return map_leaves(NUMERIC, lambda leaf: whole(axis, leaf), tree)

    return map_prefix("vmap: out_axes", wholes, out_axes, result)


def _axis_first(axis: int, ndim: int) -> tuple[int, ...]:
    return (axis, *range(axis), *range(axis + 1, ndim))


def _first_axis_to(x: Tensor, axis: int) -> Tensor:
    return permute(x, axes=inverse(_axis_first(axis, x.ndim)))
