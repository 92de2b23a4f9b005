"""Trading channels for resolution and back, as sub-pixel convolution does."""

from portanet.core.tensor import Tensor
from portanet.errors import ShapeError
from portanet.nn.functional.geometry import per_axis
from portanet.ops.operands import as_tensor
from portanet.ops.operation import operation
from portanet.ops.primitives import permute, reshape

__all__ = ["pixel_shuffle", "pixel_unshuffle"]


@operation()
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """y[..., c, h·r + i, w·r + j] = input[..., (c·r + i)·r + j, h, w], where r is `upscale_factor`.

    (..., channels · r², height, width) gives (..., channels, height · r, width · r).
    """
    x, (r,) = as_tensor("pixel_shuffle", input), per_axis("pixel_shuffle", "upscale_factor", upscale_factor, 1)
    if x.ndim < 3 or x.shape[-3] % r**2:
        raise ShapeError(
            f"pixel_shuffle: the shape {x.shape} is not (..., channels, height, width) with a multiple of {r}² "
            "channels; change the factor, or the channels of the layer before"
        )
    *leading, channels, height, width = x.shape
    blocks = reshape(x, (*leading, channels // r**2, r, r, height, width))
    return reshape(_last_five(blocks, (0, 3, 1, 4, 2)), (*leading, channels // r**2, height * r, width * r))


@operation()
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`, where r is `downscale_factor`.

    (..., channels, height · r, width · r) gives (..., channels · r², height, width).
    """
    name = "pixel_unshuffle"
    x, (r,) = as_tensor(name, input), per_axis(name, "downscale_factor", downscale_factor, 1)
    if x.ndim < 3 or x.shape[-2] % r or x.shape[-1] % r:
        raise ShapeError(
            f"{name}: the shape {x.shape} is not (..., channels, height, width) with a height and a width that are "
            f"multiples of {r}; change the factor, or pad the input"
        )
    *leading, channels, height, width = x.shape
    blocks = reshape(x, (*leading, channels, height // r, r, width // r, r))
    return reshape(_last_five(blocks, (0, 2, 4, 1, 3)), (*leading, channels * r**2, height // r, width // r))


def _last_five(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """`x` with its last five axes in this order."""
    return permute(x, axes=(*range(x.ndim - 5), *[x.ndim - 5 + axis for axis in order]))
