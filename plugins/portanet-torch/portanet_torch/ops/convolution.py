"""Convolution, and its gradients."""

from typing import Any

import torch

from portanet import Tensor
from portanet.nn import functional as F
from portanet_torch import calls, deferral
from portanet_torch.dtypes import portanet_dtype
from portanet_torch.ops.shared import per_axis, pulled_back
from portanet_torch.table import Rule, direct, find, lowering
from portanet_torch.tensors import DEVICE, layout_of, memory_of


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    if any(each.dtype is not x.dtype for each in (weight, bias) if each is not None):
        raise RuntimeError(f"a convolution's input of {x.dtype} and its weights of {weight.dtype} must have one dtype")
    stride, padding, dilation = map(per_axis, (stride, padding, dilation))
    if is_transposed:
        transposed = getattr(F, f"conv_transpose{x.ndim - 2}d")
        return transposed(x, weight, bias, stride, padding, per_axis(output_padding), groups, dilation)
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def arrange_filters(weight: torch.Tensor) -> None:
    """Once, in the order that portanet's convolution would otherwise copy them to at every call."""
    if weight.device == DEVICE and weight.ndim > 2:
        deferral.flush()
        memory_of(weight).arrange(layout_of(weight), portanet_dtype(weight.dtype), (*range(2, weight.ndim), 1, 0))


_convolution = calls.kernel(find("convolution.default"), Rule("lowering", _convolve))


@direct("convolution")
def _convolve_with_arranged_filters(x: torch.Tensor, weight: torch.Tensor, *settings: Any) -> Any:
    arrange_filters(weight)
    return _convolution(x, weight, *settings)


@lowering("convolution_backward")
def _convolve_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *settings: Any) -> list[Tensor]:
    gradients = pulled_back(lambda x, weight: _convolve(x, weight, None, *settings[:-1]), grad, x, weight)
    return [*gradients, grad.sum((0, *range(2, grad.ndim)))]
