"""Layers and losses, with PyTorch's names, defaults, initial weights and `state_dict` keys."""

from portanet.core.parameter import Parameter
from portanet.graph.checkpoint import checkpoint
from portanet.nn import functional, init, utils
from portanet.nn.containers import ModuleDict, ModuleList, Sequential
from portanet.nn.layers.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    SwiGLU,
    Tanh,
)
from portanet.nn.layers.attention import MultiheadAttention
from portanet.nn.layers.convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from portanet.nn.layers.dropout import Dropout, Dropout1d, Dropout2d, Dropout3d
from portanet.nn.layers.embedding import Embedding
from portanet.nn.layers.linear import Linear
from portanet.nn.layers.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from portanet.nn.layers.norms import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
)
from portanet.nn.layers.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from portanet.nn.layers.positions import RotaryEmbedding, SinusoidalPositions
from portanet.nn.layers.recurrent import GRU, LSTM, GRUCell, LSTMCell
from portanet.nn.layers.shapes import Flatten, Identity, PixelShuffle, PixelUnshuffle, Upsample
from portanet.nn.layers.similarity import CosineSimilarity
from portanet.nn.layers.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from portanet.nn.lora import add_lora, load_lora, lora_state_dict, merge_lora
from portanet.nn.module import Module
from portanet.nn.parameter_containers import ParameterDict, ParameterList
from portanet.nn.quantization import dequantize, quantize
from portanet.nn.quantized_weight import QuantizedWeight
from portanet.nn.reparametrize import functional_call
from portanet.nn.ternary import BitLinear, pack_ternary

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BitLinear",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CosineSimilarity",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "HuberLoss",
    "Identity",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "KLDivLoss",
    "L1Loss",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "Parameter",
    "ParameterDict",
    "ParameterList",
    "PixelShuffle",
    "PixelUnshuffle",
    "QuantizedWeight",
    "RMSNorm",
    "ReLU",
    "RotaryEmbedding",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SinusoidalPositions",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "SwiGLU",
    "Tanh",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Upsample",
    "add_lora",
    "checkpoint",
    "dequantize",
    "functional",
    "functional_call",
    "init",
    "load_lora",
    "lora_state_dict",
    "merge_lora",
    "pack_ternary",
    "quantize",
    "utils",
]
