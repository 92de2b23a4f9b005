"""PyTorch's dtypes as portanet's, and host tensors as NumPy arrays."""

from typing import Any

import torch
from numpy.typing import NDArray

import portanet as pn

_SIGNED = ("int8", "int16", "int32", "int64")
_NAMES = ("bool", *_SIGNED, *[f"u{name}" for name in _SIGNED], "float16", "bfloat16", "float32", "float64")
_OURS: dict[torch.dtype, pn.DType] = {getattr(torch, name): getattr(pn, name) for name in _NAMES}
TORCH_DTYPES = {ours: theirs for theirs, ours in _OURS.items()}


def portanet_dtype(dtype: torch.dtype) -> pn.DType:
    if dtype not in _OURS:
        raise TypeError(f"the portanet device has no {dtype}; convert the tensor, or keep it on the CPU")
    return _OURS[dtype]


def as_array(x: torch.Tensor) -> NDArray[Any]:
    """A view of a host tensor."""
    plain = x.detach().resolve_neg()
    array: NDArray[Any] = (plain.view(torch.uint16) if x.dtype is torch.bfloat16 else plain).numpy()
    return array.view(portanet_dtype(x.dtype).numpy)
