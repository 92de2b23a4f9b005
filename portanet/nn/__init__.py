"""Layers and losses, with PyTorch's names, defaults, initial weights and `state_dict` keys."""

# ruff: noqa: F403
from portanet.core.parameter import Parameter as Parameter
from portanet.graph.checkpoint import checkpoint as checkpoint
from portanet.nn import functional as functional
from portanet.nn import init as init
from portanet.nn import utils as utils
from portanet.nn.containers import *
from portanet.nn.layers.activations import *
from portanet.nn.layers.convolution import *
from portanet.nn.layers.dropout import *
from portanet.nn.layers.embedding import *
from portanet.nn.layers.linear import *
from portanet.nn.layers.losses import *
from portanet.nn.layers.norms import *
from portanet.nn.layers.pooling import *
from portanet.nn.layers.positions import *
from portanet.nn.layers.recurrent import *
from portanet.nn.layers.shapes import *
from portanet.nn.layers.transformer import *
from portanet.nn.module import Module as Module
from portanet.nn.ternary import *

if not __import__("typing").TYPE_CHECKING:
    __all__ = sorted([*(name for name in globals() if name[0].isupper()), "checkpoint", "functional", "init", "utils"])
