"""The layers' arithmetic as functions."""

from portanet.nn.functional.activations import log_softmax, relu, softmax
from portanet.nn.functional.linear_maps import linear
from portanet.nn.functional.losses import Reduction as Reduction
from portanet.nn.functional.losses import cross_entropy, mse_loss

__all__ = ["cross_entropy", "linear", "log_softmax", "mse_loss", "relu", "softmax"]
