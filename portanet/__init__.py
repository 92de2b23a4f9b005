"""Deep learning on OpenCL and pluggable engines. Importing it loads no driver and no plugin."""

import portanet.ops.gradients
import portanet.ops.indexing  # noqa: F401  (these two are reached only through Tensor's methods)
from portanet import engines, errors, nn, optim
from portanet.core.autodiff import no_grad
from portanet.core.placement import empty_cache, memory_stats, reset_peak_memory, set_engine, synchronize, use_engine
from portanet.core.precision import Precision, use_precision
from portanet.core.profiler import profile
from portanet.core.tensor import Tensor
from portanet.dtypes import (
    DType,
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)  # fmt: skip
from portanet.dtypes import bool_ as bool
from portanet.engines import Device, hookimpl
from portanet.errors import PortanetError, PortanetWarning
from portanet.files.saving import load, save
from portanet.graph.jit import jit
from portanet.ops.arithmetic import abs, add, divide, maximum, minimum, multiply, negative, positive, subtract
from portanet.ops.casting import astype, stable
from portanet.ops.creation import arange, asarray, full, full_like, ones, ones_like, zeros, zeros_like
from portanet.ops.gathering import take, take_along_axis
from portanet.ops.logic import (
    bitwise_and,
    bitwise_invert,
    bitwise_or,
    bitwise_xor,
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    not_equal,
    where,
)  # fmt: skip
from portanet.ops.powers import exp, expm1, log, log1p, pow, sqrt, square, tanh
from portanet.ops.products import matmul
from portanet.ops.random import get_rng_state, manual_seed, rand, randint, randn, randperm, set_rng_state
from portanet.ops.reductions import argmax, argmin, max, mean, min, sum
from portanet.ops.views import broadcast_to, expand_dims, matrix_transpose, permute_dims, reshape, squeeze

__version__ = "0.1.0"

__all__ = [
    "DType", "Device", "PortanetError", "PortanetWarning", "Precision", "Tensor", "abs", "add", "arange", "argmax",
    "argmin", "asarray", "astype", "bfloat16", "bitwise_and", "bitwise_invert", "bitwise_or", "bitwise_xor", "bool",
    "broadcast_to", "divide", "empty_cache", "engines", "equal", "errors", "exp", "expand_dims", "expm1", "float16",
    "float32", "float64", "full", "full_like", "get_rng_state", "greater", "greater_equal", "hookimpl", "int8", "int16",
    "int32", "int64", "jit", "less", "less_equal", "load", "log", "log1p", "manual_seed", "matmul", "matrix_transpose",
    "max", "maximum", "mean", "memory_stats", "min", "minimum", "multiply", "negative", "nn", "no_grad", "not_equal",
    "ones", "ones_like", "optim", "permute_dims", "positive", "pow", "profile", "rand", "randint", "randn", "randperm",
    "reset_peak_memory", "reshape", "save", "set_engine", "set_rng_state", "sqrt", "square", "squeeze", "stable",
    "subtract", "sum", "synchronize", "take", "take_along_axis", "tanh", "uint8", "uint16", "uint32", "uint64",
    "use_engine", "use_precision", "where", "zeros", "zeros_like",
]  # fmt: skip
