"""The training workloads. One definition serves portanet and PyTorch, which draw the same initial weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, Self

import numpy as np

import portanet as pn
from portanet.bench.rows import Array, Shapes

CLASSES, SIDE, HEADS, VOCABULARY = 10, 28, 4, 512
PHOTO_CLASSES, PHOTO_SIDE = 1000, 224
LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Network:
    name: str
    batch_size: int
    width: int
    """Of the mlp's first hidden layer, an image model's first convolution, or the gpt's blocks."""
    layers: int = 4
    tokens: int = 128
    heads: int = HEADS
    vocabulary: int = VOCABULARY
    is_published: bool = False
    """Whether the gpt is as GPT-2 is fine-tuned: its head is the token table, GELU is by tanh, and AdamW trains it."""

    def resized(self, shapes: Shapes) -> Self:
        asked = {name: getattr(shapes, name) for name in ("batch_size", "width", "layers", "tokens")}
        resized = replace(self, **{name: value for name, value in asked.items() if value})
        return replace(resized, heads=gcd(resized.heads, resized.width))

    def __str__(self) -> str:
        shape = {
            "mlp": f"{SIDE * SIDE}-{self.width}-{self.width // 2}-{CLASSES}",
            "cnn": f"{SIDE}×{SIDE}, {self.width} then {2 * self.width} channels",
            "gpt": f"{self.layers} blocks, width {self.width}, {self.tokens} tokens",
            "resnet": f"a ResNet-18 of width {self.width}, {PHOTO_SIDE}×{PHOTO_SIDE}",
        }
        return f"{shape[self.name]}, batch {self.batch_size}"

    def batches(self, count: int) -> list[tuple[Array, Array]]:
        """Random inputs and labels. A longer list starts as a shorter one does."""
        rng, size = np.random.default_rng(0), self.batch_size

        def batch() -> tuple[Array, Array]:
            if self.name == "gpt":
                words = self.vocabulary
                return rng.integers(0, words, (size, self.tokens)), rng.integers(0, words, size * self.tokens)
            if self.name == "resnet":
                return rng.random((size, 3, PHOTO_SIDE, PHOTO_SIDE), np.float32), rng.integers(0, PHOTO_CLASSES, size)
            shape = (size, 1, SIDE, SIDE) if self.name == "cnn" else (size, SIDE * SIDE)
            return rng.random(shape, np.float32), rng.integers(0, CLASSES, size)

        return [batch() for _ in range(count)]

    def build(self, library: Any) -> Any:
        """The model, from `portanet` or `torch`."""
        library.manual_seed(0)
        return {"mlp": _mlp, "cnn": _cnn, "gpt": _gpt, "resnet": _resnet}[self.name](library, self)

    def optimizer(self, library: Any) -> Any:
        """The class."""
        return library.optim.AdamW if self.is_published else library.optim.Adam

    def initial_weights(self) -> dict[str, Array]:
        """By PyTorch's names and in its layouts, for the rivals that draw other numbers."""
        with pn.use_engine("cpu"):
            return {name: tensor.numpy() for name, tensor in self.build(pn).state_dict().items()}


MLP, CNN, GPT = Network("mlp", 128, 512), Network("cnn", 64, 32), Network("gpt", 8, 128)
GPT2 = Network("gpt", 8, 768, layers=12, tokens=1024, heads=12, vocabulary=50257)
DISTILGPT2, RESNET18 = replace(GPT2, batch_size=4, layers=6, tokens=256, is_published=True), Network("resnet", 16, 64)


def _mlp(library: Any, network: Network) -> Any:
    nn, wide, narrow = library.nn, network.width, network.width // 2
    return nn.Sequential(
        nn.Linear(SIDE * SIDE, wide), nn.ReLU(), nn.Linear(wide, narrow), nn.ReLU(), nn.Linear(narrow, CLASSES)
    )


def _cnn(library: Any, network: Network) -> Any:
    nn, width = library.nn, network.width
    in_place = {} if library is pn else {"inplace": True}

    def block(inputs: int, outputs: int) -> list[Any]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(**in_place), nn.MaxPool2d(2)]

    blocks = [*block(1, width), *block(width, 2 * width)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(2 * width * (SIDE // 4) ** 2, CLASSES))


def _resnet(library: Any, network: Network) -> Any:
    nn, width = library.nn, network.width
    module: Any = nn.Module
    relu = nn.ReLU(**{} if library is pn else {"inplace": True})

    def normed(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Any]:
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]

    class Block(module):  # type: ignore[misc]
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            self.residual = nn.Sequential(*normed(inputs, outputs, 3, stride), relu, *normed(outputs, outputs, 3))
            self.shortcut = nn.Sequential(*normed(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            y = self.residual(x)
            y += self.shortcut(x)
            return relu(y)

    widths = [width << stage // 2 for stage in range(8)]
    stem, blocks = [*normed(3, width, 7, 2), relu, nn.MaxPool2d(3, 2, 1)], map(Block, [width, *widths], widths)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], PHOTO_CLASSES))


def _gpt(library: Any, network: Network) -> Any:
    nn, width, vocabulary = library.nn, network.width, network.vocabulary
    module: Any = nn.Module
    unstack = pn.unstack if library is pn else library.unbind
    gelu = nn.GELU(approximate="tanh" if network.is_published else "none")

    class Block(module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.norm2 = nn.LayerNorm(width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x: Any) -> Any:
            heads = self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, network.heads, -1).permute(2, 0, 3, 1, 4)
            attended = nn.functional.scaled_dot_product_attention(*unstack(heads), is_causal=True)
            x = x + self.out(attended.permute(0, 2, 1, 3).reshape(x.shape))
            return x + self.down(gelu(self.up(self.norm2(x))))

    class Transformer(module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(network.tokens, width)
            self.blocks = nn.ModuleList([Block() for _ in range(network.layers)])
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=not network.is_published)
            if network.is_published:
                self.words.weight = self.head.weight

        def forward(self, tokens: Any, through: Callable[[Any, Any], Any] | None = None) -> Any:
            x = self.words(tokens) + self.positions(library.arange(tokens.shape[1], device=tokens.device))
            for block in self.blocks:
                x = through(block, x) if through else block(x)
            return self.head(self.norm(x)).reshape(-1, vocabulary)

    return Transformer()
