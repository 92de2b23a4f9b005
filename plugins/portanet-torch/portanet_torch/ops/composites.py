"""Ops that PyTorch would break up before any device sees them, and for which portanet has fused kernels.

Each becomes an op of its own, `portanet::name`, with a backward op that differentiates portanet's function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

import portanet as pn
from portanet import Tensor
from portanet.nn import functional as F
from portanet_torch.library import OURS, implement
from portanet_torch.ops.shared import per_axis, pulled_back
from portanet_torch.table import find, lowering


def _define(
    name: str, arguments: str, function: Callable[..., Tensor], like: Callable[..., Any], pieces: Callable[..., Any]
) -> Any:
    """`like` makes an empty result, and `pieces` computes it from other ops, for the other kinds of derivative."""
    OURS.define(f"{name}({arguments}) -> Tensor")
    OURS.define(f"{name}_backward(Tensor grad, int[] wanted, {arguments}) -> Tensor[]")
    forward_op, backward_op = find(f"portanet::{name}"), find(f"portanet::{name}_backward")

    def gradients(grad: Tensor, wanted: Sequence[int], *args: Any) -> Any:
        def of_the_wanted(*chosen: Tensor) -> Tensor:
            replaced = dict(zip(wanted, chosen, strict=True))
            return function(*[replaced.get(at, each) for at, each in enumerate(args)])

        return pulled_back(of_the_wanted, grad, *[args[at] for at in wanted])

    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        ctx.save_for_backward(*[each if torch.is_tensor(each) else None for each in inputs])
        ctx.settings = [None if torch.is_tensor(each) else each for each in inputs]

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        args = [setting if x is None else x for x, setting in zip(ctx.saved_tensors, ctx.settings, strict=True)]
        wanted = [at for at, is_wanted in enumerate(ctx.needs_input_grad) if is_wanted is True]
        if torch.is_grad_enabled():
            args = [each.view_as(each) if at in wanted else each for at, each in enumerate(args)]  # one may come twice
            found = torch.autograd.grad(pieces(*args), [args[at] for at in wanted], grad, create_graph=True)
        else:
            found = backward_op(grad, wanted, *args)
        return tuple([found[wanted.index(at)] if at in wanted else None for at in range(len(args))])

    lowering(forward_op.name())(function)
    lowering(backward_op.name())(gradients)
    torch.library.register_fake(forward_op, like, lib=OURS)
    torch.library.register_fake(backward_op, lambda _, at, *args: [torch.empty_like(args[i]) for i in at], lib=OURS)
    torch.library.register_autograd(forward_op, backward, setup_context=save, lib=OURS)
    return lambda *args: (pieces if _is_transformed() else forward_op)(*args)


def _is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work. Neither can use an op that has only a backward pass."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def _replaces(name: str) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        for key in "AutogradPrivateUse1", "PrivateUse1":  # `inference_mode` skips the first
            implement(find(name), function, key)

    return register


def _pieces(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: find(name)._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


# Attention


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, key: Any, p: float, causal: bool, scale: Any, gqa: bool
) -> Tensor:
    key = None if key is None else pn.astype(key, pn.uint32)
    return F.scaled_dot_product_attention(q, k, v, mask, p, causal, scale, gqa, dropout_key=key)


def _attended(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *settings: Any) -> torch.Tensor:
    heads = 3 if settings[-1] else 2
    batch = torch.broadcast_shapes(q.shape[:-heads], k.shape[:-heads], v.shape[:-heads])
    shape = (*batch, *q.shape[-heads:-1], v.shape[-1])
    return torch.empty_like(q) if shape == q.shape else q.new_empty(shape)


def _attend_in_pieces(
    q: Any, k: Any, v: Any, mask: Any, key: Any, p: float, causal: bool, scale: Any, gqa: bool
) -> Any:
    if key is not None:
        raise NotImplementedError("attention with dropout has no second derivative on the portanet device; turn it off")
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, mask, p, causal, scale=scale, enable_gqa=gqa)[0]


_attention = _define(
    "attention",
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? key, float p, bool causal, float? scale, bool gqa",
    _attend,
    _attended,
    _attend_in_pieces,
)


@_replaces("scaled_dot_product_attention")
def _scaled_dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    p: float = 0,
    causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(
            f"attention's query, key and value must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    # The backward pass drops the same scores by this key.
    key = torch.randint(2**32, (2,), device=q.device) if 0 < p < 1 and not _is_transformed() else None
    return _attention(q, k, v, mask, key, p, causal, scale, enable_gqa)


# Cross-entropy


def _cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float) -> Tensor:
    how: Any = ("none", "mean", "sum")[reduction]
    return F.cross_entropy(x, target, weight, ignore_index=ignored, reduction=how, label_smoothing=smoothing)


_loss = _define(
    "cross_entropy",
    "Tensor x, Tensor target, Tensor? weight, int reduction, int ignored, float smoothing",
    _cross_entropy,
    lambda x, target, weight, reduction, *_: x.new_empty(
        (x.shape[0], *x.shape[2:]) if x.ndim > 1 and not reduction else ()
    ),
    _pieces("cross_entropy_loss"),
)


@_replaces("cross_entropy_loss")
def _cross_entropy_loss(
    x: Any, target: Any, weight: Any = None, reduction: int = 1, ignored: int = -100, smoothing: float = 0
) -> Any:
    return _loss(x, target, weight, reduction, ignored, smoothing)


# Max pooling, for which PyTorch would also store the winners' indices


def _max_pool(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Tensor:
    return F.max_pool2d(x, per_axis(size), per_axis(stride or size), per_axis(padding), per_axis(dilation), ceil_mode)


def _pooled(*args: Any) -> Any:
    return torch.ops.aten.max_pool2d_with_indices(*args)[0]


_pool = _define(
    "max_pool2d",
    "Tensor x, int[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode",
    _max_pool,
    _pooled,
    _pooled,
)


@_replaces("max_pool2d")
def _max_pool2d(
    x: Any, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> Any:
    return _pool(x, size, stride, padding, dilation, ceil_mode)


# Norms


def _like_the_input(x: torch.Tensor, *others: Any) -> torch.Tensor:
    return torch.empty_like(x)


def _contiguous_either_way(x: torch.Tensor, *others: Any) -> torch.Tensor:
    """Channels last if the input is."""
    return torch.empty_like(x, memory_format=suggest_memory_format(x))


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    return F.rms_norm(x, shape, weight, pn.finfo(x.dtype.arithmetic).eps if eps is None else eps)


_AFFINE = "Tensor? weight, Tensor? bias, float eps"
_rms = _define(
    "rms_norm", "Tensor x, SymInt[] shape, Tensor? weight, float? eps", _rms_norm, _like_the_input, _pieces("rms_norm")
)
_layer = _define(
    "layer_norm",
    f"Tensor x, SymInt[] shape, {_AFFINE}",
    F.layer_norm,
    lambda x, *_: x.new_empty(x.shape),
    _pieces("layer_norm"),
)
_group = _define(
    "group_norm", f"Tensor x, int groups, {_AFFINE}", F.group_norm, _contiguous_either_way, _pieces("group_norm")
)


def _norm(name: str, fused: Callable[..., Any], *args: Any) -> Any:
    """portanet refuses a negative eps, which PyTorch takes."""
    return (_pieces(name) if (args[-1] or 0) < 0 else fused)(*args)


@_replaces("rms_norm")
def _pytorchs_rms_norm(x: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    return _norm("rms_norm", _rms, x, shape, weight, eps)


@_replaces("layer_norm")
def _layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True) -> Any:
    return _norm("layer_norm", _layer, x, shape, weight, bias, eps)


@_replaces("group_norm")
def _group_norm(
    x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Any:
    return _norm("group_norm", _group, x, groups, weight, bias, eps)
