"""One small case of each layer and loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

import portanet as pn
from portanet import nn
from portanet.conformance.layouts import Array
from portanet.dtypes import float32
from portanet.layout import Shape


def grid(shape: Shape, seed: int, reach: float = 2) -> Array:
    """Odd multiples of reach / 128, which every float dtype holds exactly.

    So no conversion of an operand rounds, and none moves it across a kink. Nor can a ternary weight lie on its
    threshold, half of its row's mean magnitude, if the row's length is odd.
    """
    return np.asarray((2 * np.random.default_rng(seed).integers(-64, 64, shape) + 1) * reach / 128)


@dataclass(frozen=True)
class LayerCase:
    build: Callable[[], nn.Module]
    inputs: tuple[Array, ...]
    """Floats come in the `compute` dtype, as from a layer before. The first gets a gradient."""
    kind: Literal["plain", "product", "loss"] = "plain"
    """A product is given `float32`, and must itself convert to `compute`. A loss returns the `stable` dtype."""
    depth: int = 1
    """How many ops lie on the longest path through the layer."""


_ROWS, _LINES, _IMAGES, _TOKENS = grid((5, 9), 0), grid((2, 4, 9), 0), grid((2, 4, 5, 6), 0), grid((3, 2, 9), 0)
_VOLUMES = grid((2, 4, 3, 4, 3), 0)
_MEMORY = grid((4, 2, 9), 1)
_CLASSES, _TARGETS = np.array([0, 8, 3, 3, 5]), grid((5, 9), 1, 1)


def _class_weights() -> pn.Tensor:
    return pn.asarray(np.abs(grid((9,), 2)), dtype=float32)


def _block() -> nn.Module:
    """With GELU, since after a product, rounding could move a value across the kink of ReLU."""
    return nn.TransformerEncoderLayer(9, 3, 11, 0.0, "gelu")


def _decoder_block() -> nn.Module:
    return nn.TransformerDecoderLayer(9, 3, 11, 0.0, "gelu")


# The layers of a group are alike, and a quick run on an engine that compiles checks only the first.
GROUPS: dict[str, dict[str, LayerCase]] = {
    "linear": {"Linear": LayerCase(lambda: nn.Linear(9, 4), (_ROWS,), "product")},
    "ternary": {"BitLinear": LayerCase(lambda: nn.BitLinear(9, 4), (_ROWS,), "product")},
    "embedding": {"Embedding": LayerCase(lambda: nn.Embedding(9, 4, padding_idx=5), (_CLASSES,))},
    "convolution": {
        "Conv2d": LayerCase(lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2), (_IMAGES,), "product"),
        "Conv1d": LayerCase(lambda: nn.Conv1d(4, 3, 2, stride=2, dilation=2), (_LINES,), "product"),
        "ConvTranspose1d": LayerCase(lambda: nn.ConvTranspose1d(4, 3, 3), (_LINES,), "product"),
        "ConvTranspose2d": LayerCase(lambda: nn.ConvTranspose2d(4, 3, 3, stride=2), (_IMAGES,), "product"),
        "Conv3d": LayerCase(lambda: nn.Conv3d(4, 3, 2, padding=1), (_VOLUMES,), "product"),
        "ConvTranspose3d": LayerCase(lambda: nn.ConvTranspose3d(4, 3, 2, stride=2), (_VOLUMES,), "product"),
    },
    "resampling": {
        "MaxPool2d": LayerCase(lambda: nn.MaxPool2d(2), (_IMAGES,)),
        "MaxPool1d": LayerCase(lambda: nn.MaxPool1d(3, 2, 1), (_LINES,)),
        "AvgPool1d": LayerCase(lambda: nn.AvgPool1d(3), (_LINES,)),
        "AvgPool2d": LayerCase(lambda: nn.AvgPool2d(3, 2, 1), (_IMAGES,)),
        "AdaptiveAvgPool1d": LayerCase(lambda: nn.AdaptiveAvgPool1d(4), (_LINES,)),
        "AdaptiveAvgPool2d": LayerCase(lambda: nn.AdaptiveAvgPool2d(1), (_IMAGES,)),
        "MaxPool3d": LayerCase(lambda: nn.MaxPool3d(2), (_VOLUMES,)),
        "AvgPool3d": LayerCase(lambda: nn.AvgPool3d(2, 1), (_VOLUMES,)),
        "AdaptiveAvgPool3d": LayerCase(lambda: nn.AdaptiveAvgPool3d(1), (_VOLUMES,)),
        "Upsample": LayerCase(lambda: nn.Upsample(scale_factor=2, mode="linear"), (_LINES,)),
        "PixelShuffle": LayerCase(lambda: nn.PixelShuffle(2), (_IMAGES,)),
        "PixelUnshuffle": LayerCase(lambda: nn.PixelUnshuffle(2), (_IMAGES[:, :, :4],)),
        "Flatten": LayerCase(nn.Flatten, (_IMAGES,)),
        "Identity": LayerCase(nn.Identity, (_ROWS,)),
    },
    "batch norm": {
        "BatchNorm2d": LayerCase(lambda: nn.BatchNorm2d(4), (_IMAGES,)),
        "BatchNorm1d": LayerCase(lambda: nn.BatchNorm1d(9).eval(), (_ROWS,)),
        "BatchNorm3d": LayerCase(lambda: nn.BatchNorm3d(4), (_VOLUMES,)),
    },
    "norms": {
        "RMSNorm": LayerCase(lambda: nn.RMSNorm(9, eps=1e-6), (_ROWS,)),
        "LayerNorm": LayerCase(lambda: nn.LayerNorm(9), (_ROWS,)),
        "GroupNorm": LayerCase(lambda: nn.GroupNorm(2, 4), (_LINES,)),
        "InstanceNorm1d": LayerCase(lambda: nn.InstanceNorm1d(4), (_LINES,)),
        "InstanceNorm2d": LayerCase(lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), (_IMAGES,)),
        "InstanceNorm3d": LayerCase(lambda: nn.InstanceNorm3d(4), (_VOLUMES,)),
        "CosineSimilarity": LayerCase(nn.CosineSimilarity, (_ROWS, _TARGETS)),
    },
    "dropout": {
        "Dropout": LayerCase(lambda: nn.Dropout(0.3), (_ROWS,)),
        "Dropout1d": LayerCase(lambda: nn.Dropout1d(0.3), (_LINES,)),
        "Dropout2d": LayerCase(lambda: nn.Dropout2d(0.3), (_IMAGES,)),
        "Dropout3d": LayerCase(lambda: nn.Dropout3d(0.3), (_VOLUMES,)),
    },
    "activations": {
        layer.__name__: LayerCase(layer, (_IMAGES,))
        for layer in (nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.Sigmoid, nn.Tanh, nn.Softplus, nn.SwiGLU)
    },
    "softmax": {"Softmax": LayerCase(nn.Softmax, (_ROWS,)), "LogSoftmax": LayerCase(nn.LogSoftmax, (_ROWS,))},
    "positions": {
        "RotaryEmbedding": LayerCase(nn.RotaryEmbedding, (_IMAGES,)),
        "SinusoidalPositions": LayerCase(lambda: nn.SinusoidalPositions(9), (_LINES,)),
    },
    "transformer": {
        "MultiheadAttention": LayerCase(
            lambda: nn.MultiheadAttention(9, 3), (_TOKENS, _MEMORY, grid((4, 2, 9), 2)), "product", depth=4
        ),
        "TransformerEncoderLayer": LayerCase(_block, (_TOKENS,), depth=8),
        "TransformerEncoder": LayerCase(lambda: nn.TransformerEncoder(_block(), 2), (_TOKENS,), depth=16),
        "TransformerDecoderLayer": LayerCase(_decoder_block, (_TOKENS, _MEMORY), depth=13),
        "TransformerDecoder": LayerCase(
            lambda: nn.TransformerDecoder(_decoder_block(), 1), (_TOKENS, _MEMORY), depth=13
        ),
        "Transformer": LayerCase(lambda: nn.Transformer(9, 3, 1, 1, 11, 0.0, "gelu"), (_MEMORY, _TOKENS), depth=23),
    },
    "recurrent": {
        "LSTMCell": LayerCase(lambda: nn.LSTMCell(9, 4), (_ROWS,), "product", depth=3),
        "GRUCell": LayerCase(lambda: nn.GRUCell(9, 4), (_ROWS,), "product", depth=3),
        "LSTM": LayerCase(lambda: nn.LSTM(9, 4), (_TOKENS,), "product", depth=7),
        "GRU": LayerCase(lambda: nn.GRU(9, 4), (_TOKENS,), "product", depth=7),
    },
    "class losses": {
        "CrossEntropyLoss": LayerCase(
            lambda: nn.CrossEntropyLoss(_class_weights(), ignore_index=5, label_smoothing=0.1),
            (_ROWS, _CLASSES),
            "loss",
        ),
        "NLLLoss": LayerCase(lambda: nn.NLLLoss(_class_weights()), (-np.abs(_ROWS), _CLASSES), "loss"),
    },
    "other losses": {
        "BCEWithLogitsLoss": LayerCase(nn.BCEWithLogitsLoss, (_ROWS, np.abs(_TARGETS)), "loss"),
        "BCELoss": LayerCase(nn.BCELoss, (np.abs(_ROWS) / 2, np.abs(_TARGETS)), "loss"),
        "KLDivLoss": LayerCase(lambda: nn.KLDivLoss(reduction="batchmean"), (-np.abs(_ROWS), np.abs(_TARGETS)), "loss"),
        "SmoothL1Loss": LayerCase(nn.SmoothL1Loss, (_ROWS, _TARGETS), "loss"),
        **{loss.__name__: LayerCase(loss, (_ROWS, _TARGETS), "loss") for loss in (nn.MSELoss, nn.L1Loss, nn.HuberLoss)},
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
