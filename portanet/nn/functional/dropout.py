"""Dropout."""

from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError, ShapeError
from portanet.nn.functional.activations import refuse_inplace
from portanet.ops.dropout import drop, next_key
from portanet.ops.operands import as_real, as_tensor, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.primitives import reshape

__all__ = ["dropout", "dropout1d", "dropout2d", "dropout3d"]


def as_probability(name: str, p: float) -> float:
    if not 0 <= as_real(name, p) <= 1:
        raise ArgumentError(f"{name}: {p} is not a probability of dropping an element; use 0 to 1")
    return float(p)


@operation()
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In `training`, each element becomes 0 with probability p, and the others are divided by 1 − p.

    The mask comes from the default stream on the device, which is the same on every engine, but is not PyTorch's.
    """
    return _dropped("dropout", input, p, training, inplace)


@operation()
def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of ([batch,] channels, length)."""
    return _dropped("dropout1d", input, p, training, inplace, {3: 2, 2: 1})


@operation()
def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (batch, channels, height, width). Three axes are (batch, channels, length)."""
    return _dropped("dropout2d", input, p, training, inplace, {4: 2, 3: 2})


@operation()
def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of ([batch,] channels, depth, height, width)."""
    return _dropped("dropout3d", input, p, training, inplace, {5: 2, 4: 1})


def _dropped(
    name: str, input: Tensor, p: float, training: bool, inplace: bool, masked: dict[int, int] | None = None
) -> Tensor:
    """For each rank that is allowed, `masked` gives the number of leading axes along which the mask varies."""
    refuse_inplace(name, inplace)
    x, p = as_tensor(name, input), as_probability(name, p)
    require(name, x.dtype, FLOATS)
    if masked and x.ndim not in masked:
        raise ShapeError(
            f"{name}: the shape {x.shape} does not have {' or '.join(map(str, masked))} axes; pass (batch, channels, "
            "...), or use dropout for single elements"
        )
    if p == 0 or not training:
        return reshape(x, x.shape)
    varying = masked[x.ndim] if masked else x.ndim
    return drop(x, next_key(x, p), p, x.shape[:varying] + (1,) * (x.ndim - varying))
