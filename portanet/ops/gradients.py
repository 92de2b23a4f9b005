"""`backward`, which adds derivatives into `grad`."""

from portanet.core.autodiff import pull_back
from portanet.core.dispatch import mixed_devices
from portanet.core.foreign import refuse_pytorch
from portanet.core.parameter import Parameter
from portanet.core.precision import DEFAULT
from portanet.core.scope import scope
from portanet.core.tape import Leaf
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.core.values import Batched, Literal, share, unbatched
from portanet.dtypes import DType, float64
from portanet.errors import DTypeError, GradientError, ShapeError, TransformError
from portanet.ops.operands import on_device_of
from portanet.ops.operation import operation
from portanet.ops.primitives import cast, copy


def backward(x: Tensor, cotangent: Tensor | None, *, retain_graph: bool) -> None:
    if any(isinstance(getattr(each, "_value", None), Batched) for each in (x, cotangent)):
        raise TransformError(
            "vmap: backward() cannot be batched, since all examples would add to one grad; use pn.grad, with "
            "nn.functional_call for a module, or call backward() on what vmap returns"
        )
    origin = x._live()._origin
    share(x._live()._value)  # this counts as reading whatever was written to x
    if origin is None:
        raise GradientError(
            "backward: this tensor depends on none that needs a gradient; "
            "set requires_grad=True on an input, and compute outside pn.no_grad()"
        )
    if cotangent is None and x.size != 1:
        raise GradientError(
            f"backward: a tensor of shape {x.shape} needs a cotangent; pass one, or reduce it with sum()"
        )
    with scope.set(recording=False, slots=None):
        if cotangent is None:
            seed = literal(1, x.dtype, x.device, x.shape)
        else:
            seed = cast(on_device_of("backward", x, cotangent, x.dtype), x.dtype)
            check_matches("backward", seed, x)
        for (leaf, _), gradient in pull_back([(origin, seed)], free=not retain_graph).items():
            assert isinstance(leaf, Leaf)
            if leaf.tensor is None:
                assert scope.trace is not None
                raise scope.trace.refusal(
                    "backward() to a tensor that was computed, with a gradient, outside the function",
                    "compute it inside, detach it, or call backward on the function's result",
                )
            tensor = leaf.tensor()
            if tensor is not None and tensor._origin is not None and tensor._origin.entry is leaf:
                tensor.grad = materialized(gradient) if tensor.grad is None else tensor.grad + gradient


@operation(compute="nothing")
def detach(x: Tensor) -> Tensor:
    return x._live()._detached()


def materialized(gradient: Tensor) -> Tensor:
    """A separate tensor, with a buffer: one cotangent may reach several tensors, and may be a bare number."""
    return copy(gradient) if isinstance(unbatched(gradient._value), Literal) else gradient.copy()


def optimizer_dtype(x: Tensor) -> DType:
    """The `optimizer` slot of a parameter's profile. `float64` is never narrowed."""
    return float64 if x.dtype is float64 else (x.precision if isinstance(x, Parameter) else DEFAULT).optimizer


def check_matches(name: str, gradient: Tensor, x: Tensor, *, may_be_unscaled: bool = False) -> None:
    """An unscaled gradient has the dtype of the update's arithmetic, since it may be too small for that of `x`."""
    if not isinstance(gradient, Tensor):
        refuse_pytorch(name, gradient)
        raise DTypeError(f"{name}: a gradient is a tensor, not {type(gradient).__name__}; convert it with pn.asarray")
    if gradient.shape != x.shape:
        raise ShapeError(f"{name}: a gradient of shape {gradient.shape} does not fit a tensor of shape {x.shape}")
    is_unscaled = may_be_unscaled and x.dtype.is_float and gradient.dtype is optimizer_dtype(x).arithmetic
    if gradient.dtype is not x.dtype and not is_unscaled:
        raise DTypeError(f"{name}: a gradient of {gradient.dtype} does not fit a tensor of {x.dtype}; use astype")
    if gradient.device is not x.device:
        raise mixed_devices(name, x._value, gradient._value)
