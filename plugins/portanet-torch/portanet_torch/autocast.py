"""`torch.autocast("portanet")`, with the choices that PyTorch documents for CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from portanet_torch.library import implement, implement_the_rest
from portanet_torch.table import AtenOp, outs, packet
from portanet_torch.tensors import NAME

_IN_HALF = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu
    rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
"""
_IN_FLOAT32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity cross_entropy_loss
    cumprod cumsum dist erfinv exp expm1 group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm
    linalg_vector_norm log log10 log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss nll_loss nll_loss2d norm pdist poisson_nll_loss pow prod reciprocal renorm rms_norm rsqrt
    sinh smooth_l1_loss soft_margin_loss softmax softplus sum tan triplet_margin_loss
"""
_IN_THE_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"

_KEY = "AutocastPrivateUse1"
_THIS_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def register() -> None:
    implement_the_rest(torch.library.fallthrough_kernel, _KEY)
    policies: dict[str, Callable[[Any], torch.dtype]] = {
        _IN_HALF: lambda args: torch.get_autocast_dtype(NAME),
        _IN_FLOAT32: lambda args: torch.float32,
        _IN_THE_WIDEST: _widest,
    }
    for names, policy in policies.items():
        for op in [op for name in names.split() for op in packet(name) if not outs(op)]:
            implement(op, _casting(op, policy), _KEY)


def _casting(op: AtenOp, policy: Callable[[Any], torch.dtype]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_THIS_KEY):
            dtype = policy(args)
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if _is_cast(x) else x, (args, kwargs))
            return op(*args, **kwargs)

    return kernel


def _is_cast(x: Any) -> bool:
    return torch.is_tensor(x) and x.device.type == NAME and x.is_floating_point() and x.dtype is not torch.float64


def _widest(args: Any) -> torch.dtype:
    dtypes = {x.dtype for x in tree_leaves(args) if _is_cast(x)}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32
