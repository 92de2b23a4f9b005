"""Position encodings as layers. They hold no table of angles, so they have no longest sequence and nothing to save."""

from collections.abc import Sequence

from portanet.core.tensor import Tensor
from portanet.errors import ShapeError
from portanet.nn import functional as F
from portanet.nn.module import Module
from portanet.ops.creation import asarray
from portanet.ops.operands import as_tensor

__all__: list[str] = ["RotaryEmbedding", "SinusoidalPositions"]


class RotaryEmbedding(Module):
    """Turns each pair of a query's or a key's elements by an angle that grows with its position: see `F.rotary`.

    x is (..., length, head_dim). If `head_dim` is given, it is checked.
    """

    divisors: Tensor | None = None

    def __init__(
        self,
        head_dim: int | None = None,
        *,
        base: float = 10000.0,
        interleaved: bool = False,
        divisors: Sequence[float] = (),
    ) -> None:
        self.head_dim, self.base, self.interleaved = head_dim, base, interleaved
        table = asarray(divisors, dtype=self.precision.stable.arithmetic) if len(divisors) else None
        self.register_buffer("divisors", table, persistent=False)

    def forward(self, x: Tensor, positions: Tensor | int | None = None) -> Tensor:
        x = _of_width(self, x, self.head_dim)
        return F.rotary(x, positions, base=self.base, interleaved=self.interleaved, divisors=self.divisors)

    def extra_repr(self) -> str:
        return f"head_dim={self.head_dim}, base={self.base}, interleaved={self.interleaved}"


class SinusoidalPositions(Module):
    """Adds sines and cosines of each position to (..., length, d_model): see `F.sinusoidal_positions`."""

    def __init__(self, d_model: int, *, base: float = 10000.0) -> None:
        self.d_model, self.base = d_model, base

    def forward(self, x: Tensor, positions: Tensor | int | None = None) -> Tensor:
        return F.sinusoidal_positions(_of_width(self, x, self.d_model), positions, base=self.base)

    def extra_repr(self) -> str:
        return f"d_model={self.d_model}, base={self.base}"


def _of_width(layer: Module, x: Tensor, width: int | None) -> Tensor:
    name = type(layer).__name__
    x = as_tensor(name, x)
    if width is not None and x.shape[-1:] != (width,):
        raise ShapeError(f"{name}: the input has shape {x.shape}; pass (..., length, {width})")
    return x
