"""Position encodings. Their angles are never narrower than `float32`."""

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor, TensorLike
from portanet.dtypes import DType, int64
from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.ops import primitives
from portanet.ops.casting import stable_dtype
from portanet.ops.logic import where
from portanet.ops.operands import as_real, as_tensor, on_device_of, require, result_dtype
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.primitives import along, cast, reshape
from portanet.ops.trigonometry import cos, sin
from portanet.ops.views import expand_dims, fitted, flip

__all__ = ["rotary", "sinusoidal_positions"]


def _operands(name: str, input: Tensor, positions: Tensor | int | None, base: float) -> tuple[Tensor, Tensor]:
    x = as_tensor(name, input)
    require(name, x.dtype, FLOATS)
    if x.ndim < 2:
        raise ShapeError(f"{name}: the shape {x.shape} is not a sequence of vectors; pass (..., length, features)")
    if not as_real(name, base) > 0:
        raise ArgumentError(f"{name}: the base is {base}; use a positive one, such as 10000")
    positions = 0 if positions is None else positions
    if isinstance(positions, list | tuple | range) or not result_dtype([positions]).is_integer:
        raise DTypeError(f"{name}: positions must be an integer or a tensor of integers; convert them with pn.asarray")
    places = on_device_of(name, x, positions, int64)
    if places.ndim and (places.ndim not in (1, x.ndim - 1) or places.shape[-1] != x.shape[-2]):
        raise ShapeError(
            f"{name}: positions of shape {places.shape} do not fit an input of {x.shape}; pass the first position, "
            f"or all as {x.shape[-2:-1]}, or as {x.shape[:-1]} with 1 for any leading axis that shares them"
        )
    fitted(name, places, x.shape[:-1])
    return x, places


def _angles(x: Tensor, places: Tensor, pairs: Tensor, base: float, working: DType, divisors: TensorLike = 1) -> Tensor:
    """position · base^(−2 · pair / features) / divisor, as (..., length, pairs)."""
    if not places.ndim:
        places = cast(places, int64) + primitives.positions(x.shape[-2], x.device)
    return expand_dims(cast(places, working), -1) * (base ** (cast(-2 * pairs, working) / x.shape[-1]) / divisors)


@operation()
def rotary(
    input: Tensor,
    positions: Tensor | int | None = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    divisors: Tensor | None = None,
) -> Tensor:
    """RoPE: rotate pair i of each vector in (..., length, head_dim) by the angle position · base^(−2i / head_dim).

    Pair i is elements i and i + head_dim / 2, as in Llama, or if `interleaved`, 2i and 2i + 1. The angle is
    divided by `divisors[i]`, if they are given, which stretches the context. They get no gradient.

    `positions` is the first position, 0 by default, or each one: (length,), or (..., length) with an axis for each of
    the input's. Under jit, pass a changing first position as a 0-d tensor, which compiles once.
    """
    x, places = _operands("rotary", input, positions, base)
    if x.shape[-1] % 2:
        raise ShapeError(f"rotary: the vectors of shape {x.shape} do not make pairs; use an even head_dim")
    working = stable_dtype(x).arithmetic
    slowing = on_device_of("rotary", x, 1.0 if divisors is None else divisors, working)
    if divisors is not None and slowing.shape != (x.shape[-1] // 2,):
        raise ShapeError(f"rotary: divisors of shape {slowing.shape} do not fit {x.shape}; pass one for each pair")
    return _rotary(x, places, slowing, base=float(base), pair_axis=-1 if interleaved else -2, sign=1, working=working)


@Op
def _rotary(
    x: Tensor, places: Tensor, divisors: Tensor, *, base: float, pair_axis: int, sign: int, working: DType
) -> Tensor:
    half = x.shape[-1] // 2
    pairs = reshape(x, (*x.shape[:-1], *((half, 2) if pair_axis == -1 else (2, half))))
    angles = _angles(x, places, primitives.positions(half, x.device), base, working, cast(divisors, working))
    angles = expand_dims(angles, pair_axis)
    sines = sign * sin(angles)
    sines = where(along(primitives.positions(2, x.device), sines.ndim + pair_axis, sines.ndim) == 0, -sines, sines)
    turned = cast(pairs, working) * cos(angles) + cast(flip(pairs, axis=pair_axis), working) * sines
    return reshape(cast(turned, x.dtype), x.shape)


_rotary.derivatives(
    x=lambda grad, places, divisors, base, pair_axis, sign, working: _rotary(
        grad, places, divisors, base=base, pair_axis=pair_axis, sign=-sign, working=working
    ),
    places=None,
    divisors=None,
)


@operation()
def sinusoidal_positions(input: Tensor, positions: Tensor | int | None = None, *, base: float = 10000.0) -> Tensor:
    """Add sin(a) to element 2i of each vector in (..., length, d_model), and cos(a) to element 2i + 1.

    The angle a is position · base^(−2i / d_model), and `positions` is as for `rotary`.
    """
    x, places = _operands("sinusoidal_positions", input, positions, base)
    return _sinusoidal_positions(x, places, base=float(base), working=stable_dtype(x).arithmetic)


@Op
def _sinusoidal_positions(x: Tensor, places: Tensor, *, base: float, working: DType) -> Tensor:
    features = primitives.positions(x.shape[-1], x.device)
    angles = _angles(x, places, features // 2, base, working)
    return cast(cast(x, working) + where(features % 2 == 0, sin(angles), cos(angles)), x.dtype)


_sinusoidal_positions.derivatives(x=lambda grad: grad, places=None)
