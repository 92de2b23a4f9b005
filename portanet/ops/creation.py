"""New tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portanet.core import dlpack
from portanet.core.dispatch import Op, needs_gradient
from portanet.core.foreign import is_pytorch_tensor
from portanet.core.interpreter import Derivative, join_tape
from portanet.core.placement import DeviceLike, as_device
from portanet.core.tensor import Tensor
from portanet.core.trace import forbid
from portanet.core.transfer import download, literal, upload
from portanet.dtypes import DType, DTypeLike, as_dtype, float32, float64, int64
from portanet.errors import ArgumentError, DTypeError, EngineError, ExportError, ShapeError
from portanet.layout import inverse
from portanet.ops import primitives
from portanet.ops.casting import astype
from portanet.ops.joining import stack
from portanet.ops.operands import as_real, as_shape, as_tensor, from_host, result_dtype
from portanet.ops.operation import operation


@operation(compute="nothing")
def asarray(
    obj: Any,
    /,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor with the values of a tensor, an array of NumPy or PyTorch, a number or nested lists of them.

    Python floats give `float32` and Python ints `int64`; arrays keep their dtype. Foreign memory is always copied.
    With `requires_grad`, values that had no gradient become a new leaf, into whose `grad` `backward` adds.
    """
    if _holds_tensor(obj) and not isinstance(obj, Tensor) and copy is not False:
        obj = _stacked(obj)  # on the device, where gradients can follow
    if isinstance(obj, Tensor):
        tensor = astype(obj, dtype or obj.dtype, copy=bool(copy), device=device)
        if copy is False and tensor is not obj:
            raise ArgumentError("asarray: another dtype or device takes a copy; leave out copy=False")
    elif copy is False:
        raise ArgumentError("asarray: memory from outside portanet is always copied; leave out copy=False")
    else:
        tensor = upload(host_array(obj, None if dtype is None else as_dtype(dtype)), as_device(device))
    return tensor.detach().requires_grad_() if requires_grad and not tensor.requires_grad else tensor


def _holds_tensor(obj: Any) -> bool:
    if isinstance(obj, list | tuple):
        return any(_holds_tensor(item) for item in obj if type(item) not in (int, float))
    return isinstance(obj, Tensor)


def _stacked(nested: Any) -> Any:
    if not isinstance(nested, list | tuple):
        return nested
    return stack([_stacked(item) for item in nested]) if _holds_tensor(nested) else np.asarray(nested)


def host_array(obj: Any, dtype: DType | None = None) -> NDArray[Any]:
    """What `asarray` uploads. It may share the memory of `obj`."""
    if is_pytorch_tensor(obj):  # NumPy's own protocol refuses its bfloat16, and its devices
        obj = _through_dlpack("asarray", obj.resolve_neg())  # DLPack would lose a pending negation
    try:
        array = np.asarray(obj)
    except ValueError as error:
        raise ShapeError(f"asarray: the nested lists are not all of one length ({error})") from None
    if array.dtype.kind in "OUSMmc" and not (array.dtype.kind == "O" and dtype and _holds_only(int | float, obj)):
        raise DTypeError(f"asarray: {type(obj).__name__} of {array.dtype} does not hold real numbers that fit 64 bits")
    is_python = isinstance(obj, list | tuple | range | int | float) and not isinstance(obj, np.generic)
    if dtype is None and is_python and array.dtype == np.float64:
        # NumPy also turns to floats for integers that no one dtype holds, and that must be an error.
        dtype = int64 if array.size and np.abs(array).max() >= 2**63 and _holds_only(int, obj) else float32
    dtype = dtype or as_dtype(array.dtype)
    if array.dtype == dtype.numpy:
        return array
    try:
        with np.errstate(all="ignore"):
            return np.asarray(obj if is_python else array, dtype.numpy)
    except (OverflowError, ValueError) as error:
        raise ArgumentError(f"asarray: {error}; use a dtype that holds it") from None


def _holds_only(kind: Any, obj: Any) -> bool:
    return all(isinstance(item, kind) for item in np.asarray(obj, object).flat)


@operation(compute="nothing")
def from_dlpack(x: Any, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A copy of another library's array, which must be able to put it in host memory."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if copy is False:
        raise ExportError("from_dlpack: memory from outside portanet is always copied; leave out copy=False")
    if not hasattr(x, "__dlpack__"):
        raise DTypeError(f"from_dlpack: a {type(x).__name__} does not support DLPack; use pn.asarray")
    return asarray(_through_dlpack("from_dlpack", x), device=device)


def _through_dlpack(name: str, x: Any) -> NDArray[Any]:
    try:
        return dlpack.host_view(x)
    except (BufferError, RuntimeError) as error:
        held = f" of {x.dtype}" if hasattr(x, "dtype") else ""
        raise ExportError(
            f"{name}: this {type(x).__module__}.{type(x).__name__}{held} cannot be read ({str(error).rstrip('.')}); "
            "pass a dense one in host memory, without a gradient, and of a dtype that portanet has"
        ) from None


@operation(compute="nothing")
def to_device(x: Tensor, device: DeviceLike, *, stream: None = None) -> Tensor:
    if stream is not None:
        raise ArgumentError("to_device: a device has one queue, and no streams; leave out stream")
    source, target = x.device, as_device(device)
    if target is source:
        return primitives.reshape(x, x.shape)
    forbid(f"moving a tensor from {source} to {target}", "move it before the call")
    order = primitives.order_of(x)
    moved = upload(download(primitives.permute(x.detach(), axes=order)), target)
    moved = primitives.permute(moved, axes=inverse(order))
    if needs_gradient([x]):
        join_tape(Derivative([moved], [x], lambda cotangents, saved, wanted: [to_device(cotangents[0], source)]))
    return moved


def to_host(x: Tensor) -> NDArray[Any]:
    return download(x)


def restore(array: NDArray[Any], device: str) -> Tensor:
    """An unpickled tensor goes to its old device, or if this machine has none of that name, to the default one."""
    try:
        return upload(array, as_device(device))
    except EngineError:
        return upload(array, as_device())


@operation()
def full(
    shape: int | Sequence[int],
    fill_value: bool | int | float,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of `shape` filled with `fill_value`, whose type gives the default dtype."""
    fill_value = as_real("full", fill_value) if not isinstance(fill_value, np.generic) else fill_value
    number = from_host("full", fill_value, as_dtype(dtype or result_dtype([fill_value])), as_device(device))
    return primitives.copy(primitives.broadcast(number, as_shape("full", shape))).requires_grad_(requires_grad)


@operation()
def zeros(
    shape: int | Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Zeros of `shape`, by default `float32`."""
    return full(as_shape("zeros", shape), 0, dtype=dtype or float32, device=device, requires_grad=requires_grad)


@operation()
def ones(
    shape: int | Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Ones of `shape`, by default `float32`."""
    return full(as_shape("ones", shape), 1, dtype=dtype or float32, device=device, requires_grad=requires_grad)


@operation()
def empty(shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """A tensor of `shape` to write into. It holds zeros, so that no result depends on what memory held before."""
    return zeros(as_shape("empty", shape), dtype=dtype, device=device)


@operation(compute="nothing")
def empty_like(x: Tensor, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """`empty` in the shape of `x`, and by default in its dtype and on its device."""
    return full_like(x, 0, dtype=dtype, device=device)


@operation(compute="nothing")
def full_like(
    x: Tensor, /, fill_value: bool | int | float, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """`fill_value` in the shape of `x`, and by default in its dtype and on its device."""
    x = as_tensor("full_like", x)
    return full(x.shape, fill_value, dtype=dtype or x.dtype, device=device or x.device)


@operation(compute="nothing")
def zeros_like(x: Tensor, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """Zeros in the shape of `x`, and by default in its dtype and on its device."""
    return full_like(x, 0, dtype=dtype, device=device)


@operation(compute="nothing")
def ones_like(x: Tensor, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """Ones in the shape of `x`, and by default in its dtype and on its device."""
    return full_like(x, 1, dtype=dtype, device=device)


@operation()
def arange(
    start: int | float,
    /,
    stop: int | float | None = None,
    step: int | float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """`start, start + step, ...`, up to but not including `stop`. With one argument, from 0 up to that."""
    start, stop, step = (
        as_real("arange", each) for each in ((0, start, step) if stop is None else (start, stop, step))
    )
    natural = result_dtype([start, stop, step, 0])
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ArgumentError(f"arange: cannot count from {start} to {stop} by {step}")
    length = max(math.ceil((stop - start) / step), 0) if natural.is_float else len(range(start, stop, step))
    result, where = as_dtype(dtype or natural), as_device(device)
    where.require(result)
    working = (float64 if where.info.float64 else float32) if natural.is_float else int64
    first, stride = (literal(each if working.is_float else _wrapped(each), working, where) for each in (start, step))
    return _count(first, stride, length=length, dtype=result)


def _wrapped(integer: Any) -> int:
    """The `int64` with the same low 64 bits, so that counting reaches the upper half of `uint64`."""
    return (int(integer) + 2**63) % 2**64 - 2**63


@Op
def _count(start: Tensor, step: Tensor, *, length: int, dtype: DType) -> Tensor:
    steps = primitives.cast(primitives.positions(length, start.device), start.dtype)
    return primitives.cast(start + steps * step, dtype)
