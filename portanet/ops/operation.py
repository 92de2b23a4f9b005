"""The decorator on every public op. It defers a call on symbolic nodes, and casts operands for mixed precision."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Literal, ParamSpec, TypeVar, cast

from portanet.core.parameter import Parameter
from portanet.core.scope import scope
from portanet.core.symbol import Symbol, holds_symbol
from portanet.core.tensor import Tensor
from portanet.dtypes import DType, UnknownDTypeError, float64
from portanet.errors import DTypeError

P = ParamSpec("P")
R = TypeVar("R")

_OUR_NAMES = {"dim": "axis", "dims": "axes", "keepdim": "keepdims"}


def operation(
    compute: Literal["parameters", "operands", "picked", "nothing"] = "parameters", *, pytorch_names: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function a public op. `compute` says which arguments a `forward` reads in its `compute` dtype.

    "picked" is "parameters" for an op that only picks elements out of one. The result is converted instead, which gives
    the same values without a copy of the whole table.

    Unless it takes `pytorch_names`, as `nn` does, it answers `dim=` with the name to use.
    """
    cast_class = {"parameters": Parameter, "operands": Tensor}.get(compute)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def op(*args: Any, **kwargs: Any) -> R:
            if kwargs and not pytorch_names and not _OUR_NAMES.keys().isdisjoint(kwargs):
                wrong = next(name for name in kwargs if name in _OUR_NAMES)
                raise DTypeError(f"{function.__name__}: there is no argument {wrong}=; write {_OUR_NAMES[wrong]}=")
            if Symbol.is_in_use and holds_symbol((*args, *kwargs.values())):
                return cast(R, Symbol(op, args, kwargs))
            slots = scope.slots
            if slots is not None and cast_class is not None:
                args = tuple([_read_as(arg, cast_class, slots.compute) for arg in args])
                kwargs = {name: _read_as(arg, cast_class, slots.compute) for name, arg in kwargs.items()}
            try:
                if scope.detector is None:
                    result = function(*args, **kwargs)
                else:
                    result = scope.detector.forward(
                        function.__name__, partial(function, *args, **kwargs), (args, kwargs)
                    )
            except UnknownDTypeError as error:  # it is raised where the op's name is not known
                raise DTypeError(f"{function.__name__}: {error}") from None
            if slots is not None and compute == "picked" and _holds_parameter(*args, *kwargs.values()):
                return cast(R, _read_as(result, Tensor, slots.compute))
            return result

        vars(op)["is_op"] = True
        return op

    return decorate


def as_operand(x: Tensor) -> Tensor:
    """`x` as the running `forward` reads a matmul operand, for an op that must keep another argument as it is."""
    return x if scope.slots is None else cast(Tensor, _read_as(x, Tensor, scope.slots.compute))


def _holds_parameter(*args: Any) -> bool:
    return any(isinstance(arg, Parameter) and arg.dtype.is_float for arg in args)


def _read_as(arg: Any, cast_class: type[Tensor], dtype: DType) -> Any:
    if isinstance(arg, cast_class):
        is_narrowed = arg.dtype is not dtype and arg.dtype.is_float and arg.dtype is not float64
        return arg.astype(dtype) if is_narrowed else arg
    if type(arg) in (list, tuple) and any(isinstance(item, cast_class) for item in arg):
        return [_read_as(item, cast_class, dtype) for item in arg]
    return arg
