"""The precision slots: which float type each part of a model uses."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import TypeAlias

from portanet.core.scope import scope
from portanet.dtypes import DType, DTypeLike, UnknownDTypeError, as_dtype, bfloat16, float16, float32, float64
from portanet.errors import ArgumentError, DTypeError

SLOTS = ("param", "compute", "stable", "optimizer")
TERNARY = "ternary"


@dataclass(frozen=True, init=False, repr=False)
class Precision:
    """A float dtype for each slot.

    `param` stores parameters and their gradients. `compute` is what a `forward` reads its parameters, and the operands
    of matmul, convolution and attention, as. `stable` is the arithmetic of softmax, norms and losses. `optimizer` is
    that of the update, and its state.

    `param="ternary"` is short for `float32` with `ternary=True`, which makes each `nn.Linear` act as `nn.BitLinear`.
    """

    param: DType
    compute: DType
    stable: DType
    optimizer: DType
    ternary: bool = False

    def __init__(
        self,
        *,
        param: DTypeLike = float32,
        compute: DTypeLike = float32,
        stable: DTypeLike = float32,
        optimizer: DTypeLike = float32,
        ternary: object = False,
    ) -> None:
        if isinstance(param, str) and param == TERNARY:
            param, ternary = float32, True
        for slot, like in zip(SLOTS, (param, compute, stable, optimizer), strict=True):
            object.__setattr__(self, slot, _slot_dtype(slot, like))
        if ternary and self.param is not float32:
            raise DTypeError(f"Precision: ternary weights are kept in float32, not {self.param}; write param='ternary'")
        object.__setattr__(self, "ternary", bool(ternary))

    def as_dict(self) -> dict[str, str]:
        """Each slot's value by name, as plain strings that `Precision(**names)` takes back."""
        return {slot: getattr(self, slot).name for slot in SLOTS} | ({"param": TERNARY} if self.ternary else {})

    def __repr__(self) -> str:
        return f"Precision({', '.join(f'{slot}={name!r}' for slot, name in self.as_dict().items())})"


def _slot_dtype(slot: str, like: DTypeLike) -> DType:
    with suppress(UnknownDTypeError):
        like = as_dtype(like)
        if like.is_float:
            return like
    raise DTypeError(
        f"Precision: the {slot} slot cannot be {like}; use float16, bfloat16, float32 or float64"
        + (", or 'ternary'" if slot == "param" else "")
    )


PrecisionLike: TypeAlias = Precision | str

DEFAULT = Precision()
PRESETS = {
    "f32": DEFAULT,
    "mixed_f16": Precision(compute=float16),
    "mixed_bf16": Precision(compute=bfloat16),
    "f16": Precision(param=float16, compute=float16),
    "bf16": Precision(param=bfloat16, compute=bfloat16),
    "f64": Precision(param=float64, compute=float64, stable=float64, optimizer=float64),
    TERNARY: Precision(param=TERNARY, compute=float16),
}


def as_precision(like: PrecisionLike) -> Precision:
    if isinstance(like, Precision):
        return like
    if not isinstance(like, str) or like not in PRESETS:
        raise ArgumentError(f"{like!r} is not a precision; use a pn.Precision or one of: {', '.join(PRESETS)}")
    return PRESETS[like]


def use_precision(precision: PrecisionLike) -> AbstractContextManager[None]:
    """Modules built inside this `with` block keep `precision`, a `Precision` or a preset's name."""
    return scope.set(precision=as_precision(precision))


def in_force() -> Precision:
    """The running module's profile, or outside any, that of the `use_precision` block."""
    return scope.slots or scope.precision or DEFAULT
