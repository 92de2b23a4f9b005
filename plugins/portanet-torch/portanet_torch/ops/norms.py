"""Batch norm, and the norms that PyTorch's decompositions fuse into row kernels."""

from itertools import chain, repeat
from typing import Any

import torch

from portanet import Tensor
from portanet.nn import functional as F
from portanet_torch.table import decomposition, direct, find, lowering

aten = torch.ops.aten


@direct("native_batch_norm", "_native_batch_norm_legit.default")
def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    if not training:
        out = aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)[0]
        return out, x.new_empty(0), x.new_empty(0)
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, training, momentum, eps
    )
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return tuple(results)


@lowering("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def _batch_norm_in_evaluation(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *settings: float
) -> Any:
    out = F.batch_norm(x, mean, variance, weight, bias, False, *settings)
    return chain([out], repeat(None))  # the statistics of the batch are for training


@direct("_batch_norm_with_update")
def _batch_norm_with_update(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    return *_batch_norm(x, weight, bias, mean, variance, True, momentum, eps), x.new_empty(0, dtype=torch.uint8)


for _name in (
    "native_layer_norm",
    "native_group_norm",
    "_native_batch_norm_legit_functional",
    "_batch_norm_with_update_functional",
    "_safe_softmax",
):
    decomposition(_name)(torch._decomp.decomposition_table[find(_name)])


@decomposition("_weight_norm_interface_backward")
def _weight_norm_backward(grad: Any, v: Any, g: Any, norms: Any, dim: int) -> tuple[Any, Any]:
    """Of w = g · v / ‖v‖, where the norm is over every axis but `dim`."""
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    norms, products = norms.reshape(g.shape), grad * v
    along = (products.sum(others, keepdim=True) if others else products) / norms
    return (g / norms * (grad - v * (along / norms))).to(v.dtype), along.to(g.dtype)
