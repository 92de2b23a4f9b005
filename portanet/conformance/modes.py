"""The three ways to run a function of tensors: op by op, under `jit`, and as a symbolic graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import portanet as pn
from portanet.conformance.calls import Input, flattened
from portanet.conformance.layouts import Array
from portanet.conformance.record import Mode
from portanet.dtypes import DType, as_dtype, bfloat16, float32


class Result(NamedTuple):
    values: Array
    dtype: DType


def run(mode: Mode, function: Callable[..., Any], inputs: Sequence[Input], like: Sequence[DType] = ()) -> list[Result]:
    """The function's results on the host. A graph is told the dtypes that they should be `like`."""
    tensors = [each.tensor() for each in inputs]
    if mode != "symbolic":
        results = (pn.jit(function) if mode == "compiled" else function)(*tensors)
        return [Result(result.numpy(), result.dtype) for result in flattened(results)]
    variables = [pn.graph.var(f"x{at}") for at in range(len(inputs))]
    fetches = flattened(function(*variables))
    arrays = flattened(pn.graph.Executor(fetches).run(dict(zip(variables, tensors, strict=True))))
    return [Result(array, _stored_as(array, like[at : at + 1])) for at, array in enumerate(arrays)]


def _stored_as(array: Array, expected: Sequence[DType]) -> DType:
    """An Executor returns NumPy arrays, in which `bfloat16` comes as `float32`."""
    dtype = as_dtype(array.dtype)
    return bfloat16 if dtype is float32 and bfloat16 in expected else dtype
