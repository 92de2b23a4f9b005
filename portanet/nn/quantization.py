"""Weight-only quantization: a model's matrices in 8 or 4 bits a weight, with its activations still in floats."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from portanet.core.parameter import Parameter
from portanet.core.precision import use_precision
from portanet.core.tensor import Tensor
from portanet.engines.block_formats import BLOCK_FORMATS
from portanet.errors import ArgumentError
from portanet.nn.layers.embedding import Embedding
from portanet.nn.layers.linear import Linear
from portanet.nn.module import Module
from portanet.nn.quantized_weight import QuantizedWeight
from portanet.nn.targets import picked, plain_layers
from portanet.ops.quantized import encode

__all__ = ["dequantize", "quantize"]

M = TypeVar("M", bound=Module)

ENCODABLE = {"q8_0": 127, "q4_0": 8}
"""The formats that `quantize` writes, each with its largest level."""
_LARGEST_SCALE = 65504  # of float16


def quantize(model: M, format: str, *, targets: Collection[str] | None = None) -> M:
    """Replace the weights of `model`'s `Linear` and `Embedding` layers by frozen `QuantizedWeight`s, in place.

    Each 32 weights of a row share a `float16` scale d. In "q8_0" a weight is d·q with q from −127 to 127, which takes
    8.5 bits, and in "q4_0" q is from −8 to 7, which takes 4.5. The blocks are those that llama.cpp makes.

    `targets` picks layers by the end of their paths; by default, all. Tied weights stay tied, and one that is tied to
    a layer that was not picked stays in floats. So do ternary layers. On any error nothing changes.
    """
    require_encodable("quantize", format)
    layers = plain_layers("quantize", model, Linear, Embedding)
    chosen = picked("quantize", layers, targets, "linear layer or embedding").values()
    weights = dict(quantizable(model, chosen))
    if not weights:
        raise ArgumentError(
            f"quantize: this {type(model).__name__} has no nn.Linear or nn.Embedding with a weight of floats to itself"
        )
    paths = {parameter: path for path, parameter in model.named_parameters()}
    encoded = {weight: encoded_rows(f"quantize: {paths[weight]}", weight, format) for weight in weights}
    for weight, users in weights.items():
        install(users, encoded[weight], format)
    return model


def dequantize(model: M) -> M:
    """Replace each `QuantizedWeight` by a frozen parameter with its values, in place. Tied weights stay tied."""
    parameters: dict[int, Parameter] = {}
    layers: list[Any] = list(plain_layers("dequantize", model, Linear, Embedding).values())
    for layer, weight in [(layer, layer.weight) for layer in layers]:
        if isinstance(weight, QuantizedWeight):
            if id(weight) not in parameters:
                with use_precision(layer.precision):
                    parameters[id(weight)] = Parameter(weight.dequantize(layer.precision.param), requires_grad=False)
            layer.weight = parameters[id(weight)]
    return model


def is_quantized(model: Module) -> bool:
    return any(isinstance(module, QuantizedWeight) for module in model.modules())


def require_encodable(name: str, format: object) -> None:
    if not isinstance(format, str) or format not in ENCODABLE:
        raise ArgumentError(f"{name}: {format!r} is not a format to quantize to; use {' or '.join(ENCODABLE)}")


def quantizable(model: Module, layers: Collection[Module] | None = None) -> Iterator[tuple[Parameter, list[Module]]]:
    """Each weight of floats that only these layers use, with those that do. By default they are all that could."""
    allowed = set(map(id, plain_layers("quantize", model, Linear, Embedding).values() if layers is None else layers))
    uses: defaultdict[Parameter, list[tuple[Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module._direct_parameters():
            uses[parameter].append((module, name))
    for weight, users in uses.items():
        if weight.dtype.is_float and all(
            name == "weight" and id(layer) in allowed and not layer._weights_are_ternary(layer.precision)
            for layer, name in users
        ):
            yield weight, [layer for layer, _ in users]


def encoded_rows(subject: str, weights: Tensor, format: str) -> Tensor:
    """The blocks of some rows of a matrix. `subject` begins the error if the format cannot hold them."""
    weights, limit = weights.detach(), ENCODABLE[format] * _LARGEST_SCALE
    if weights.size and not (largest := float(abs(weights).max())) <= limit:
        raise ArgumentError(f"{subject} holds {largest:g}, and {format} only finite weights up to ±{limit:,}")
    return encode(weights, format=BLOCK_FORMATS[format])


def install(layers: Collection[Any], blocks: Tensor, format: str) -> None:
    """Make these blocks the weight that the layers share."""
    first = next(iter(layers))
    with use_precision(first.precision):
        weight = QuantizedWeight(blocks, format, first.weight.shape[1]).train(first.training)
    for layer in layers:
        layer.weight = weight
