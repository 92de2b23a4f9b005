"""Deep learning on OpenCL and pluggable engines. Importing it loads no driver and no plugin."""

import typing as _typing
from importlib import import_module as _import_module
from math import e, inf, nan, pi

import portanet.ops.gradients
import portanet.ops.indexing  # noqa: F401  (these two are reached only through Tensor's methods)
from portanet import distributed, engines, errors, graph, linalg, nn, optim, testing
from portanet.core.anomalies import detect_anomaly
from portanet.core.autodiff import no_grad
from portanet.core.offload import offload_activations
from portanet.core.placement import empty_cache, memory_stats, reset_peak_memory, set_engine, synchronize, use_engine
from portanet.core.precision import Precision, use_precision
from portanet.core.profiler import profile
from portanet.core.spellings import missing as _missing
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
)
from portanet.dtypes import bool_ as bool
from portanet.engines import Device, hookimpl
from portanet.errors import PortanetError, PortanetWarning
from portanet.files.saving import load, save
from portanet.graph.custom import custom_vjp
from portanet.graph.fuse import fuse
from portanet.graph.jit import jit
from portanet.graph.scan import scan
from portanet.graph.transforms import grad, hessian, jacobian, jvp, value_and_grad, vjp
from portanet.graph.vmap import vmap
from portanet.ops.arithmetic import (
    abs,
    add,
    clip,
    conj,
    divide,
    maximum,
    minimum,
    multiply,
    negate,
    negative,
    positive,
    real,
    reciprocal,
    subtract,
)
from portanet.ops.bits import bitcast_convert, bitwise_left_shift, bitwise_right_shift, clz, logical_right_shift, popc
from portanet.ops.casting import astype, stable
from portanet.ops.contractions import einsum, tensordot, vecdot
from portanet.ops.counters import Generator
from portanet.ops.creation import (
    arange,
    asarray,
    empty,
    empty_like,
    from_dlpack,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from portanet.ops.floats import copysign, isclose, isfinite, isinf, isnan, nan_to_num, nextafter, sign, signbit
from portanet.ops.gathering import one_hot, scatter_add, take, take_along_axis
from portanet.ops.grids import eye, linspace, meshgrid, tril, triu
from portanet.ops.images import resize
from portanet.ops.inspection import API_VERSION as __array_api_version__  # noqa: N811
from portanet.ops.inspection import NamespaceInfo as __array_namespace_info__  # noqa: N813
from portanet.ops.inspection import broadcast_shapes, can_cast, finfo, iinfo, isdtype, result_type
from portanet.ops.joining import concat, pad, roll, stack, tile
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
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    where,
)
from portanet.ops.powers import (
    cbrt,
    erf,
    exp,
    expm1,
    hypot,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    pow,
    rsqrt,
    sqrt,
    square,
)
from portanet.ops.products import matmul
from portanet.ops.random import get_rng_state, manual_seed, multinomial, rand, randint, randn, randperm, set_rng_state
from portanet.ops.reductions import argmax, argmin, max, mean, min, sum
from portanet.ops.rounding import ceil, floor, floor_divide, remainder, round, trunc
from portanet.ops.scans import cumulative_prod, cumulative_sum, diff, prod
from portanet.ops.sets import isin, nonzero, repeat, unique_all, unique_counts, unique_inverse, unique_values
from portanet.ops.sorting import argsort, searchsorted, sort, topk
from portanet.ops.splitting import split, unstack
from portanet.ops.statistics import all, any, count_nonzero, logsumexp, std, var
from portanet.ops.triangular import cholesky, triangular_solve
from portanet.ops.trigonometry import acos, acosh, asin, asinh, atan, atan2, atanh, cos, cosh, sin, sinh, tan, tanh
from portanet.ops.views import (
    broadcast_arrays,
    broadcast_to,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
)

newaxis = None

_ON_FIRST_USE = ("cli", "data", "models")

if _typing.TYPE_CHECKING:
    from portanet import cli as cli
    from portanet import data as data
    from portanet import models as models
else:

    def __getattr__(name: str) -> object:
        """These packages build on the names above, and many programs need none of them."""
        if name not in _ON_FIRST_USE:
            raise _missing("module 'portanet'", "pn", name)
        return _import_module(f"portanet.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})


__version__ = "0.2.0"

__all__ = [
    "DType",
    "Device",
    "Generator",
    "PortanetError",
    "PortanetWarning",
    "Precision",
    "Tensor",
    "__array_api_version__",
    "__array_namespace_info__",
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "bfloat16",
    "bitcast_convert",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "cbrt",
    "ceil",
    "cholesky",
    "clip",
    "clz",
    "concat",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "custom_vjp",
    "detect_anomaly",
    "diff",
    "distributed",
    "divide",
    "e",
    "einsum",
    "empty",
    "empty_cache",
    "empty_like",
    "engines",
    "equal",
    "erf",
    "errors",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "finfo",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "full",
    "full_like",
    "fuse",
    "get_rng_state",
    "grad",
    "graph",
    "greater",
    "greater_equal",
    "hessian",
    "hookimpl",
    "hypot",
    "iinfo",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isclose",
    "isdtype",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "jacobian",
    "jit",
    "jvp",
    "less",
    "less_equal",
    "linalg",
    "linspace",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_right_shift",
    "logical_xor",
    "logsumexp",
    "manual_seed",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "memory_stats",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multinomial",
    "multiply",
    "nan",
    "nan_to_num",
    "negate",
    "negative",
    "newaxis",
    "nextafter",
    "nn",
    "no_grad",
    "nonzero",
    "not_equal",
    "offload_activations",
    "one_hot",
    "ones",
    "ones_like",
    "optim",
    "pad",
    "permute_dims",
    "pi",
    "popc",
    "positive",
    "pow",
    "prod",
    "profile",
    "rand",
    "randint",
    "randn",
    "randperm",
    "real",
    "reciprocal",
    "remainder",
    "repeat",
    "reset_peak_memory",
    "reshape",
    "resize",
    "result_type",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scan",
    "scatter_add",
    "searchsorted",
    "set_engine",
    "set_rng_state",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stable",
    "stack",
    "std",
    "subtract",
    "sum",
    "synchronize",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "testing",
    "tile",
    "topk",
    "triangular_solve",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "use_engine",
    "use_precision",
    "value_and_grad",
    "var",
    "vecdot",
    "vjp",
    "vmap",
    "where",
    "zeros",
    "zeros_like",
]  # fmt: skip
