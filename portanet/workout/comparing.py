"""What exercises are made of. Each `compare` is compiled as one program, since builds are the cost."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from numpy.typing import DTypeLike, NDArray

import portanet as pn
from portanet.engines import KernelSpec

Array: TypeAlias = NDArray[Any]
_Exercise = TypeVar("_Exercise", bound=Callable[[], None])

EXERCISES: dict[str, Callable[[], None]] = {}
EPSILON = float(np.finfo(np.float32).eps)


def exercise(function: _Exercise) -> _Exercise:
    EXERCISES[function.__name__] = function
    return function


def compare(function: Callable[..., Sequence[pn.Tensor]], *arrays: Array, ulps: float = 0, atol: float = 0.0) -> None:
    """`function` maps tensors to a list of them. By default the results must be equal."""
    pn.manual_seed(0)
    with pn.use_engine("cpu"):
        wanted = pn.jit(function)(*map(pn.asarray, arrays))
    pn.manual_seed(0)
    results = pn.jit(function)(*map(pn.asarray, arrays))
    for number, (result, expected) in enumerate(zip(results, wanted, strict=True)):
        where = f"result {number} of {function.__name__}, {result.dtype}"
        if ulps or atol:
            rtol = ulps * pn.finfo(result.dtype).eps
            assert_allclose(result.numpy(), expected.numpy(), rtol, atol, err_msg=where, strict=True)
        else:
            assert_array_equal(result.numpy(), expected.numpy(), err_msg=where, strict=True)


def whole_numbers(*shapes: tuple[int, ...]) -> list[Array]:
    """Sums and products of these are exact in any order, so any difference is a fault."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]


def pairs(values: Sequence[float], dtype: DTypeLike) -> list[Array]:
    """Every value against every other, as two flat arrays."""
    return [each.ravel() for each in np.meshgrid(*[np.array(values, dtype)] * 2)]


def with_gradients(function: Callable[..., pn.Tensor], *inputs: pn.Tensor) -> list[pn.Tensor]:
    """The output, and the gradient of half its squared sum with respect to each input."""
    leaves = [pn.asarray(each.detach(), requires_grad=True) for each in inputs]
    out = function(*leaves)
    out.backward(out.detach())
    return [out.detach(), *[cast(pn.Tensor, each.grad) for each in leaves]]


def floats() -> list[pn.DType]:
    return [pn.float32, pn.float64] if pn.asarray(0).device.info.float64 else [pn.float32]


def offers(family: type[KernelSpec]) -> bool:
    return family in pn.asarray(0).device.info.optional_families
