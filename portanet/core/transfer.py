"""Moves numbers between the host and a device."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from portanet.core.interpreter import Sample
from portanet.core.program import dense_copy
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.trace import forbid
from portanet.core.values import Batched, Literal, Stored, Traced, escaped, share
from portanet.dtypes import DType, as_dtype, float32
from portanet.engines.device import Device
from portanet.errors import GradientError, TransformError
from portanet.layout import Shape, contiguous


def upload(array: NDArray[Any], device: Device) -> Tensor:
    """A tensor with a copy of `array`, whose dtype is one of portanet's. Under jit it is a constant."""
    dtype = as_dtype(array.dtype)
    device.require(dtype)
    storage = device.upload(array.astype(dtype.numpy, copy=False))  # to this machine's byte order
    return Tensor._of(Stored(storage, dtype, contiguous(array.shape), device)).detach()


def download(tensor: Tensor) -> NDArray[Any]:
    """A host copy, in the tensor's own dtype."""
    forbid(
        "reading a tensor's value (item, numpy, `if x > 0`)",
        "return the tensor and read it outside, or choose between values with pn.where",
    )
    value = share(tensor._live()._value)
    while isinstance(value, Batched):
        if value.is_mapped:
            raise TransformError(
                "vmap: reading a tensor's value (item, numpy, `if x > 0`, to_device) cannot be batched, since it "
                "differs between examples; return the tensor and read it outside, or choose with pn.where"
            )
        value = share(value.inner._value)
    if isinstance(value, Traced):
        raise escaped()
    if isinstance(value, Literal):
        return np.full(value.layout.shape, value.number, value.dtype.numpy)
    if not value.layout.is_contiguous:
        value = dense_copy(value)
    return value.device.download(value.storage, value.dtype, value.layout)


def needs_values(name: str, x: Tensor, remedy: str) -> None:
    """Raise unless the values of `x` can be read, for an op whose result's shape depends on them."""
    action, value = f"{name}, whose result's shape depends on values,", x._value
    forbid(action, remedy)
    while isinstance(value, Batched):
        if value.is_mapped:
            raise TransformError(f"vmap: {action} cannot be batched; {remedy}")
        value = value.inner._value


def as_number(value: Any, dtype: DType) -> np.generic:
    """`value` rounded to `dtype`, in the form that kernels take."""
    if dtype is float32 and type(value) in (float, int) and abs(value) < 1e38:  # the usual case, and a hot one
        return np.float32(value)
    with np.errstate(over="ignore"):
        number: Any = np.asarray(value, dtype.numpy).astype(dtype.arithmetic.numpy)[()]
    return cast(np.generic, number)


def literal(value: Any, dtype: DType, device: Device, shape: Shape = ()) -> Tensor:
    """One number as an operand. It has no buffer, so it is for ops to use and not to return."""
    device.require(dtype)
    return Tensor._of(Literal(as_number(value, dtype), dtype, contiguous(()).broadcast(shape), device))


def runtime_scalar(read: Callable[[], float], dtype: DType, device: Device) -> Tensor:
    """The number `read()` as an operand. Under jit, each replay reads it again, and nothing is compiled again."""
    if scope.trace is None:
        return literal(read(), dtype, device)
    return Tensor._of(scope.trace.operand(read, dtype, device))


def draw(sample: Sample) -> Tensor:
    """The next random numbers. Each replay under jit, each example under vmap and each step of a scan gets its own."""
    if stack := scope.interpreters:
        with scope.set(interpreters=stack[:-1]):
            return stack[-1].draw(sample, draw)
    return host_call(*sample)


def host_call(
    function: Callable[..., NDArray[Any]],
    dtype: DType,
    shape: Shape,
    device: Device,
    *operands: Tensor,
    staging: Callable[[], Sequence[NDArray[Any]]] | None = None,
) -> Tensor:
    """`function(*arrays)` as a tensor. Under jit it is an effect: each replay calls it, in the order of the trace.

    The arrays hold the operands. They are new, or the contiguous ones that `staging()` gives at each call.
    """
    kinds = [(operand.shape, operand.dtype.numpy) for operand in operands]

    def call(read: Callable[[Sequence[NDArray[Any]]], None]) -> NDArray[Any]:
        arrays = staging() if staging else [np.empty(*kind) for kind in kinds]
        read(arrays)
        return np.asarray(function(*arrays), dtype.numpy).reshape(shape)

    def read_now(arrays: Sequence[NDArray[Any]]) -> None:
        for array, operand in zip(arrays, operands, strict=True):
            np.copyto(array, download(operand))

    if scope.repeating:
        raise GradientError(
            f"{scope.repeating}: a second derivative runs forward again, which would draw other random numbers; "
            "draw them outside, and pass them as an input"
        )
    if any(isinstance(operand._value, Batched) for operand in operands):
        raise TransformError("vmap: an exchange between processes cannot be batched; make it outside the function")
    device.require(dtype)
    trace = scope.trace
    if trace is None:
        return upload(call(read_now), device)
    inputs = [trace.node(trace.live(operand)._value) for operand in operands]
    return Tensor._of(trace.value(trace.host_call(call, dtype, shape, inputs), device))
