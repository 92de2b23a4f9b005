"""Makes portanet's values into the tensors that PyTorch expects of an op."""

from typing import NamedTuple

import torch

import portanet as pn
from portanet_torch.dtypes import portanet_dtype
from portanet_torch.memory import Memory
from portanet_torch.strides import Layout, covers, extent
from portanet_torch.tensors import storage_for, view_of, wrap


class Result(NamedTuple):
    """What PyTorch expects a result to be."""

    shape: tuple[int, ...]
    dtype: pn.DType


class Expected:
    """A result, as PyTorch's meta kernel describes it."""

    def __init__(self, meta: torch.Tensor) -> None:
        if meta.layout is not torch.strided:
            raise NotImplementedError(f"the portanet device has no tensors of the layout {meta.layout}")
        self.result = Result(tuple(meta.shape), portanet_dtype(meta.dtype))
        self._layout: Layout = self.result.shape, meta.stride(), 0
        self._dtype, self._nbytes = meta.dtype, meta.numel() * meta.itemsize
        self._is_dense = covers(self._layout, extent(self._layout))

    def conformed(self, value: pn.Tensor | None, broadcasts: bool) -> pn.Tensor:
        shape, dtype = self.result
        if value is None or 0 in shape:
            return pn.zeros(shape, dtype=dtype)
        return (pn.broadcast_to if broadcasts else pn.reshape)(pn.astype(value, dtype), shape)

    def tensor(self, value: pn.Tensor | None) -> torch.Tensor:
        if value is not None and not self._is_dense:
            return wrap(value, self._layout)
        dtype = self.result.dtype
        memory = (
            Memory(self._nbytes, dtype, self._layout, value)
            if self._is_dense
            else Memory.unwritten(self._layout, dtype)
        )
        return view_of(storage_for(memory), self._layout, self._dtype)
