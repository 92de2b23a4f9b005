"""The layers' arithmetic as functions."""

from portanet.nn.functional.activations import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    swiglu,
    tanh,
)
from portanet.nn.functional.attention import scaled_dot_product_attention
from portanet.nn.functional.classification_losses import cross_entropy, nll_loss
from portanet.nn.functional.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from portanet.nn.functional.dropout import dropout, dropout1d, dropout2d, dropout3d
from portanet.nn.functional.embedding import embedding
from portanet.nn.functional.linear_maps import linear
from portanet.nn.functional.losses import Reduction as Reduction
from portanet.nn.functional.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from portanet.nn.functional.norms import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from portanet.nn.functional.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from portanet.nn.functional.positions import rotary, sinusoidal_positions
from portanet.nn.functional.sampling import affine_grid, grid_sample
from portanet.nn.functional.shuffling import pixel_shuffle, pixel_unshuffle
from portanet.nn.functional.similarity import cosine_similarity, normalize
from portanet.nn.functional.ternary import bit_linear
from portanet.nn.functional.upsampling import interpolate

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "affine_grid",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "bit_linear",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "embedding",
    "gelu",
    "grid_sample",
    "group_norm",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mse_loss",
    "nll_loss",
    "normalize",
    "pixel_shuffle",
    "pixel_unshuffle",
    "relu",
    "rms_norm",
    "rotary",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "sinusoidal_positions",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "swiglu",
    "tanh",
]
