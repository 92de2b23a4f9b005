"""The precision slots: which float type each part of a model uses."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

from portanet.core.scope import scope
from portanet.dtypes import DType, DTypeLike, as_dtype, bfloat16, float16, float32, float64
from portanet.errors import ArgumentError, DTypeError


@dataclass(frozen=True, init=False)
class Precision:
    """A float dtype for each slot.

    `param` stores parameters and their gradients. `compute` is what a `forward` reads its parameters and its matmul
    operands as. `stable` is the arithmetic of softmax and losses. `optimizer` is that of the update, and its state.
    """

    param: DType
    compute: DType
    stable: DType
    optimizer: DType

    def __init__(
        self,
        *,
        param: DTypeLike = float32,
        compute: DTypeLike = float32,
        stable: DTypeLike = float32,
        optimizer: DTypeLike = float32,
    ) -> None:
        for slot, like in {"param": param, "compute": compute, "stable": stable, "optimizer": optimizer}.items():
            dtype = as_dtype(like)
            if not dtype.is_float:
                raise DTypeError(f"Precision: the {slot} slot cannot be {dtype}; use a float dtype")
            object.__setattr__(self, slot, dtype)


PrecisionLike: TypeAlias = Precision | str

DEFAULT = Precision()
_PRESETS = {
    "f32": DEFAULT,
    "mixed_f16": Precision(compute=float16),
    "mixed_bf16": Precision(compute=bfloat16),
    "f16": Precision(param=float16, compute=float16),
    "bf16": Precision(param=bfloat16, compute=bfloat16),
    "f64": Precision(param=float64, compute=float64, stable=float64, optimizer=float64),
}


def as_precision(like: PrecisionLike) -> Precision:
    if isinstance(like, Precision):
        return like
    if not isinstance(like, str) or like not in _PRESETS:
        raise ArgumentError(f"{like!r} is not a precision; use a pn.Precision or one of: {', '.join(_PRESETS)}")
    return _PRESETS[like]


def use_precision(precision: PrecisionLike) -> AbstractContextManager[None]:
    """Modules built inside this `with` block keep `precision`, a `Precision` or a preset's name."""
    return scope.set(precision=as_precision(precision))


def in_force() -> Precision:
    """The running module's profile, or outside any, that of the `use_precision` block."""
    return scope.slots or scope.precision or DEFAULT
