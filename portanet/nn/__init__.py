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
from portanet.nn.layers.dropout import Dropout
from portanet.nn.layers.embedding import Embedding
from portanet.nn.layers.linear import Linear
from portanet.nn.layers.losses import BCEWithLogitsLoss, CrossEntropyLoss, HuberLoss, L1Loss, MSELoss, NLLLoss
from portanet.nn.layers.norms import BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, LayerNorm, RMSNorm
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
from portanet.nn.layers.shapes import Flatten, Identity, Upsample
from portanet.nn.layers.transformer import TransformerEncoder, TransformerEncoderLayer
from portanet.nn.lora import add_lora, load_lora, lora_state_dict, merge_lora
from portanet.nn.module import Module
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
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "HuberLoss",
    "Identity",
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
    "RMSNorm",
    "ReLU",
    "RotaryEmbedding",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SinusoidalPositions",
    "Softmax",
    "Softplus",
    "SwiGLU",
    "Tanh",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Upsample",
    "add_lora",
    "checkpoint",
    "functional",
    "functional_call",
    "init",
    "load_lora",
    "lora_state_dict",
    "merge_lora",
    "pack_ternary",
    "utils",
]
