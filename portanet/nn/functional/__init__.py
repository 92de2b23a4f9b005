"""The layers' arithmetic as functions."""

# ruff: noqa: F403
from portanet.nn.functional.activations import *
from portanet.nn.functional.attention import *
from portanet.nn.functional.convolution import *
from portanet.nn.functional.dropout import *
from portanet.nn.functional.embedding import *
from portanet.nn.functional.linear_maps import *
from portanet.nn.functional.losses import *
from portanet.nn.functional.losses import Reduction as Reduction
from portanet.nn.functional.norms import *
from portanet.nn.functional.pooling import *
from portanet.nn.functional.positions import *
from portanet.nn.functional.ternary import *
from portanet.nn.functional.upsampling import *

if not __import__("typing").TYPE_CHECKING:
    __all__ = sorted(name for name, each in globals().items() if getattr(each, "is_op", False))
