"""GPT-2 and ResNet in plain PyTorch, as functions of a state dict. They share no code with portanet's models."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Weights = Mapping[str, Any]


class Layer(NamedTuple):
    """The names of a convolution and of the batch norm after it."""

    convolution: str
    norm: str
    stride: int

    def statistics(self) -> list[str]:
        return [f"{self.norm}.{name}" for name in ("running_mean", "running_var", "weight", "bias")]


STEM = Layer("conv1", "bn1", 2)


def resnet_blocks(weights: Weights) -> Iterator[tuple[list[Layer], Layer | None]]:
    """Each block's layers and its shortcut's. The names of the weights say how many there are, and of which kind."""
    blocks = [name.removesuffix(".conv1.weight") for name in weights if name.endswith(".conv1.weight")]
    for block in sorted(blocks, key=lambda name: (name[:6], int(name[7:]))):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
        layers = [Layer(f"{block}.conv{at}", f"{block}.bn{at}", each) for at, each in enumerate(strides, 1)]
        shortcut = Layer(f"{block}.downsample.0", f"{block}.downsample.1", stride)
        yield layers, shortcut if f"{shortcut.convolution}.weight" in weights else None


def resnet(torch: Any, weights: Weights, images: Any) -> Any:
    """The logits."""
    functional = torch.nn.functional

    def apply(layer: Layer, x: Any) -> Any:
        filters = weights[f"{layer.convolution}.weight"]
        x = functional.conv2d(x, filters, None, layer.stride, filters.shape[-1] // 2)
        return functional.batch_norm(x, *[weights[name] for name in layer.statistics()])

    x = functional.max_pool2d(apply(STEM, images).relu_(), 3, 2, 1)
    for (first, *others), shortcut in resnet_blocks(weights):
        y = apply(first, x)
        for layer in others:
            y = apply(layer, y.relu_())
        x = y.add_(apply(shortcut, x) if shortcut else x).relu_()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


class GPT2:
    """Reads one text, with a cache that is made once and sliced to its filled part. Weights are (out, in)."""

    def __init__(self, torch: Any, weights: Weights, heads: int, capacity: int) -> None:
        self._functional, self._weights, self._heads = torch.nn.functional, weights, heads
        layers, table = sum(name.endswith("ln_1.bias") for name in weights), weights["wte.weight"]
        self._cache = table.new_zeros((layers, 2, 1, heads, capacity, table.shape[1] // heads)).unbind()

    def next_logits(self, tokens: Any, start: int) -> Any:
        """`tokens` is the prompt, at 0, or a single later token."""
        functional, weights, end = self._functional, self._weights, start + len(tokens)
        x = weights["wte.weight"][tokens] + weights["wpe.weight"][start:end]
        for number, cache in enumerate(self._cache):
            mixed = self._linear(self._norm(x, f"h.{number}.ln_1"), f"h.{number}.attn.c_attn")
            parts = mixed.view(1, len(tokens), 3, self._heads, -1).permute(2, 0, 3, 1, 4)
            cache[..., start:end, :] = parts[1:]
            seen = functional.scaled_dot_product_attention(parts[0], *cache[..., :end, :], is_causal=not start)
            x = x + self._linear(seen.transpose(1, 2).reshape(x.shape), f"h.{number}.attn.c_proj")
            hidden = self._linear(self._norm(x, f"h.{number}.ln_2"), f"h.{number}.mlp.c_fc")
            x = x + self._linear(functional.gelu(hidden, approximate="tanh"), f"h.{number}.mlp.c_proj")
        return functional.linear(self._norm(x[-1:], "ln_f"), weights["wte.weight"])

    def _linear(self, x: Any, name: str) -> Any:
        return self._functional.linear(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _norm(self, x: Any, name: str) -> Any:
        weights = self._weights
        return self._functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])
