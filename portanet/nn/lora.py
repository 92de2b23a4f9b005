"""Low-rank adapters (LoRA): fine-tuning that trains, and saves, a small correction to each linear layer.

The scale and the initial values are those of `Linear` in loralib/layers.py, at https://github.com/microsoft/LoRA.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from portanet.core.autodiff import no_grad
from portanet.core.parameter import Parameter
from portanet.core.precision import use_precision
from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError
from portanet.nn import functional as F
from portanet.nn import init
from portanet.nn.layers.dropout import Dropout
from portanet.nn.layers.linear import Linear
from portanet.nn.module import Module
from portanet.nn.packed import PackedWeight
from portanet.nn.quantized_weight import QuantizedWeight
from portanet.nn.targets import picked, plain_layers
from portanet.nn.utils import skip_init
from portanet.ops.creation import full, zeros
from portanet.ops.operands import as_integer, as_real

__all__ = ["add_lora", "load_lora", "lora_state_dict", "merge_lora"]

M = TypeVar("M", bound=Module)


class Adapter(Module):
    """scale · dropout(x)·downᵀ·upᵀ, where `down` is (rank, in_features) and `up` is (out_features, rank).

    `up` starts at zero, so a new adapter changes nothing. The scale is a buffer, so a saved state includes it.
    """

    scale: Tensor

    def __init__(self, layer: Linear, rank: int, scale: float = 1.0, dropout: float = 0.0) -> None:
        device = next(iter(layer.state_dict().values())).device
        self.dropout = Dropout(dropout)
        self.down = init.kaiming_uniform_(Parameter(zeros((rank, layer.in_features), device=device)), a=math.sqrt(5))
        self.up = Parameter(zeros((layer.out_features, rank), device=device))
        self.register_buffer("scale", full((), scale, device=device))
        self.train(layer.training)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(self.dropout(x), self.down) * self.scale, self.up)

    def extra_repr(self) -> str:
        return f"rank={self.down.shape[0]}"


def add_lora(
    model: M, rank: int, *, alpha: float | None = None, dropout: float = 0.0, targets: Collection[str] | None = None
) -> M:
    """Freeze `model`, and give its `Linear` layers adapters to train: W becomes W + (alpha / rank) · up·down.

    The model is changed in place and returned, and gives the same outputs until it is trained. `alpha` is by default
    `rank`. `targets` picks layers by the end of their paths, as "c_attn" or "attn.c_proj" does; by default, all.
    """
    linear = plain_layers("add_lora", model, Linear)
    if as_integer("add_lora", "rank", rank) < 1:
        raise ArgumentError(f"add_lora: the rank is {rank}; use a positive one, such as 8")
    scale = 1.0 if alpha is None else as_real("add_lora", alpha) / rank
    layers = picked("add_lora", linear, targets, "linear layer")
    if not layers:
        raise ArgumentError(f"add_lora: no layer of this {type(model).__name__} was picked; it adapts only nn.Linear")
    if taken := [path for path, layer in layers.items() if layer.lora is not None]:
        raise ArgumentError(f"add_lora: the layer {taken[0]!r} has an adapter; train that, or call merge_lora first")
    adapters = {}
    for path, layer in layers.items():
        with use_precision(layer.precision):
            adapters[path] = Adapter(layer, rank, scale, dropout)
    return _attach(model, adapters)


def lora_state_dict(model: Module) -> dict[str, Tensor]:
    """The adapters' part of `model.state_dict()`, for `pn.save` and `load_lora`."""
    return {
        _key(path, name): tensor
        for path, (_, adapter) in _adapted("lora_state_dict", model).items()
        for name, tensor in adapter.state_dict().items()
    }


def load_lora(model: M, state_dict: Mapping[str, Any]) -> M:
    """Freeze `model`, and give it the adapters in a `lora_state_dict` in place of any that it has.

    The ranks and scales come from the state. Nothing is dropped out. On any error nothing changes.
    """
    linear, adapters = plain_layers("load_lora", model, Linear), {}
    paths = [path for path in linear if _key(path, "down") in state_dict]
    known = {_key(path, name) for path in paths for name in ("down", "up", "scale")}
    problems = [f"{key} is missing" for key in sorted(known) if key not in state_dict]
    problems += [f"{key} is not part of an adapter for one of its layers" for key in state_dict if key not in known]
    if problems or not paths:
        problem = problems[0] if problems else "the state is empty"
        raise ArgumentError(
            f"load_lora: no adapter was loaded into {type(model).__name__}, because {problem}; pass what "
            "lora_state_dict gave for this kind of model"
        )
    for path in paths:
        state = {name: state_dict[_key(path, name)] for name in ("down", "up", "scale")}
        with use_precision(linear[path].precision):
            adapters[path] = skip_init(Adapter, linear[path], state["down"].shape[0])
        try:
            adapters[path].load_state_dict(state)
        except ArgumentError:
            raise ArgumentError(
                f"load_lora: the adapter for {path!r}, of shapes {state['up'].shape} and {state['down'].shape}, does "
                f"not fit a weight of {linear[path].out_features, linear[path].in_features}; load the model that it "
                "was trained on"
            ) from None
    for layer in linear.values():
        layer.lora = None
    return _attach(model, adapters)


def merge_lora(model: M) -> M:
    """Add each adapter into its layer's weight and remove it, in place, so that it no longer costs any time.

    The layer gets a new frozen weight, so whatever was tied to the old one is unchanged.
    """
    adapted = _adapted("merge_lora", model)
    if ternary := [path for path, (layer, _) in adapted.items() if layer._weights_are_ternary(layer.precision)]:
        raise ArgumentError(f"merge_lora: the ternary weight of {ternary[0]!r} cannot hold a sum; keep the adapters")
    if quantized := [path for path, (layer, _) in adapted.items() if isinstance(layer.weight, QuantizedWeight)]:
        raise ArgumentError(
            f"merge_lora: the quantized weight of {quantized[0]!r} cannot hold a sum; keep the adapters, or call "
            "nn.dequantize first"
        )
    for layer, _ in adapted.values():
        with use_precision(layer.precision):
            layer.weight = Parameter(merged_weight(layer).astype(layer.weight.dtype), requires_grad=False)
        layer.lora = None
    return model


def has_adapters(model: Module) -> bool:
    return any(isinstance(module, Adapter) for module in model.modules())


def merged_weight(layer: Linear) -> Tensor:
    """The matrix that the layer multiplies by, with its adapter if it has one, in `float32` or wider."""
    stored: Tensor | QuantizedWeight = layer.weight
    with no_grad():
        if layer._weights_are_ternary(layer.precision) and isinstance(stored, Tensor):
            stored = PackedWeight(stored)
        weight = stored.dequantize() if isinstance(stored, QuantizedWeight) else stored.astype(stored.dtype.arithmetic)
        if not isinstance(adapter := layer.lora, Adapter):
            return weight
        return weight + adapter.up.astype(weight.dtype) @ adapter.down.astype(weight.dtype) * adapter.scale


def _adapted(name: str, model: Module) -> dict[str, tuple[Linear, Adapter]]:
    layers = plain_layers(name, model, Linear)
    adapted = {path: (layer, layer.lora) for path, layer in layers.items() if isinstance(layer.lora, Adapter)}
    if not adapted:
        raise ArgumentError(f"{name}: this {type(model).__name__} has no adapters; call add_lora or load_lora first")
    return adapted


def _attach(model: M, adapters: dict[str, Adapter]) -> M:
    model.requires_grad_(False)
    for path, adapter in adapters.items():
        model.get_submodule(path).add_module("lora", adapter)
    for module in model.modules():
        if isinstance(module, Adapter):
            module.requires_grad_()
    return model


def _key(path: str, name: str) -> str:
    return f"{path}.lora.{name}".removeprefix(".")
