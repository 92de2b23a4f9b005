"""Changes of dtype."""

from portanet.core.placement import DeviceLike
from portanet.core.precision import in_force
from portanet.core.tensor import Tensor
from portanet.dtypes import DType, DTypeLike, as_dtype, float64
from portanet.ops import primitives
from portanet.ops.operands import as_tensor
from portanet.ops.operation import operation


@operation(compute="nothing")
def astype(x: Tensor, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceLike | None = None) -> Tensor:
    """`x` converted to `dtype`. Floats round to even; to integers they truncate and saturate, and NaN gives 0."""
    x, dtype = as_tensor("astype", x), as_dtype(dtype)
    moved = x if device is None or x.device == device else x.to_device(device)
    moved.device.require(dtype)
    if not copy and moved.dtype is dtype:
        return moved
    result = primitives.cast(primitives.rounded(moved), dtype)
    return primitives.reshape(x, x.shape) if result is x else result


@operation(compute="nothing")
def stable(x: Tensor, /) -> Tensor:
    """`x` in the `stable` slot's dtype, for hand-written statistics. `float64` is never narrowed."""
    x = as_tensor("stable", x)
    return astype(x, stable_dtype(x))


def stable_dtype(*operands: Tensor) -> DType:
    return float64 if any(x.dtype is float64 for x in operands) else in_force().stable
