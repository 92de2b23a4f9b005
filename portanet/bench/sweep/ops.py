"""How the sweep calls each op, in portanet and in PyTorch. Views, which take no time, are left out."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from portanet.bench.sweep.operands import Operands

Call = Callable[[Operands], Any]
Arguments = Callable[[Operands], tuple[Any, ...]]

OPS: dict[str, Call] = {}
WITHOUT_GRADIENT: set[str] = set()
RANDOM = {"rand", "randn", "randint", "randperm", "multinomial", "dropout", "dropout1d", "dropout2d", "dropout3d"}

_PYTORCH_NAMES = {
    "bitwise_invert": "bitwise_not",
    "clip": "clamp",
    "cumulative_prod": "cumprod",
    "cumulative_sum": "cumsum",
    "equal": "eq",
    "max": "amax",
    "min": "amin",
    "take_along_axis": "take_along_dim",
    "vecdot": "linalg.vecdot",
    "cholesky": "linalg.cholesky",
    "linalg.outer": "outer",
    "linalg.cholesky_solve": "cholesky_solve",
    "unique_values": "unique",
}


def _alike(names: str, arguments: Arguments, *, along: bool = False, gradient: bool = True, **options: Any) -> None:
    """Ops that take the same arguments in both libraries, and if they work `along` the axis, that under its name."""

    def add(name: str, path: str) -> None:
        def call(a: Operands) -> Any:
            axis = {"axis" if a.is_ours else "dim": a.axis} if along else {}
            function = attrgetter(path if a.is_ours else _PYTORCH_NAMES.get(path, path))(a.library)
            return function(*arguments(a), **axis, **options)

        _add(name, call, gradient)

    prefix, _, names = names.rpartition(":")
    for name in names.split():
        add(name, {"F": "nn.functional.", "linalg": "linalg.", "": ""}[prefix] + name)


def _unlike(
    name: str, ours: Callable[[Any, Operands], Any], theirs: Callable[[Any, Operands], Any], gradient: bool = True
) -> None:
    _add(name, lambda a: (ours if a.is_ours else theirs)(a.library, a), gradient)


def _add(name: str, call: Call, gradient: bool = True) -> None:
    OPS[name] = call
    WITHOUT_GRADIENT.update([] if gradient else [name])


# Element-wise
_alike("abs asinh atan cos cosh erf exp expm1 nan_to_num negative sin sinh square tanh", lambda a: (a.x,))
_alike("acos asin atanh log log10 log1p log2 reciprocal rsqrt sqrt tan", lambda a: (a.between(0.1, 0.9),))
_alike("acosh", lambda a: (a.between(1.1, 9),))
_alike("ceil floor isfinite isinf isnan round sign signbit trunc", lambda a: (a.x,), gradient=False)
_alike("add atan2 copysign hypot logaddexp maximum minimum multiply subtract", lambda a: (a.x, a.y))
_alike("divide pow remainder", lambda a: (a.between(1, 9), a.between(1, 2, seed=1)))
_alike("floor_divide", lambda a: (a.x, a.between(1, 2)), gradient=False)
_alike("equal greater greater_equal isclose less less_equal nextafter not_equal", lambda a: (a.x, a.y), gradient=False)
_alike(
    "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor",
    lambda a: (a.integers(1000), a.integers(8)),
    gradient=False,
)
_alike("bitwise_invert", lambda a: (a.integers(1000),), gradient=False)
_alike("logical_and logical_or logical_xor", lambda a: (a.flags(), a.flags(1)), gradient=False)
_alike("logical_not", lambda a: (a.flags(),), gradient=False)
_alike("clip", lambda a: (a.x, -1, 1))
_alike("where", lambda a: (a.flags(), a.x, a.y))
_alike("F: elu gelu leaky_relu relu sigmoid silu softplus", lambda a: (a.x,))
_unlike("astype", lambda pn, a: pn.astype(a.x, pn.float16), lambda torch, a: a.x.half())

# Along an axis
_alike("cumulative_sum diff logsumexp max mean min sum", lambda a: (a.x,), along=True)
_alike("linalg: vector_norm", lambda a: (a.x,), along=True)
_alike("std var", lambda a: (a.x,), along=True, correction=1)
_alike("cumulative_prod prod", lambda a: (a.between(0.999, 1.001),), along=True)
_alike("all any count_nonzero", lambda a: (a.flags(),), along=True, gradient=False)
_alike("argmax argmin", lambda a: (a.x,), along=True, gradient=False)
_alike("argsort", lambda a: (a.x,), along=True, gradient=False, stable=True)
_alike("sort", lambda a: (a.x,), along=True, stable=True)
_alike("topk", lambda a: (a.x, min(a.length // 2, 30)), along=True)
_alike("vecdot", lambda a: (a.x, a.y), along=True)
_alike("F: log_softmax softmax", lambda a: (a.x, a.axis))
_alike("F: normalize", lambda a: (a.x, 2.0, a.axis))
_alike("F: cosine_similarity", lambda a: (a.x, a.y, a.axis))

# Moving elements
_alike("concat stack", lambda a: ([a.x, a.y],), along=True)
_alike("take_along_axis", lambda a: (a.x, a.integers(a.length)), along=True)
_alike("tril triu", lambda a: (a.x,))
_alike("tile", lambda a: (a.x, (2, 2)))
_alike("F: embedding", lambda a: (a.integers(a.shape[0], a.shape[:1]), a.x))
_alike("F: pixel_shuffle pixel_unshuffle", lambda a: (a.image(), 2))
_add("reshape", lambda a: a.x.mT.reshape(-1) + a.y.reshape(-1))  # one of the two is a copy
_add("mask", lambda a: a.x[a.flags()])
_unlike("roll", lambda pn, a: pn.roll(a.x, 3, axis=a.axis), lambda torch, a: torch.roll(a.x, 3, a.axis))
_unlike("flip", lambda pn, a: pn.flip(a.x, axis=a.axis) + a.y, lambda torch, a: a.x.flip(a.axis) + a.y)
_unlike("pad", lambda pn, a: pn.pad(a.x, 1), lambda torch, a: a.functional.pad(a.x, (1,) * 4))
_unlike("repeat", lambda pn, a: pn.repeat(a.x, 2, axis=a.axis), lambda torch, a: a.x.repeat_interleave(2, a.axis))
_unlike(
    "take",
    lambda pn, a: pn.take(a.x, a.integers(a.length, (a.length,)), axis=a.axis),
    lambda torch, a: a.x.index_select(a.axis, a.integers(a.length, (a.length,))),
)
_unlike(
    "scatter_add",
    lambda pn, a: pn.scatter_add(a.x, a.integers(a.length), a.y, a.axis),
    lambda torch, a: a.x.scatter_add(a.axis, a.integers(a.length), a.y),
)

# Searching
_alike("unique_values", lambda a: (a.integers(a.length),), gradient=False)
_alike("searchsorted", lambda a: (a.ordered(), a.x), gradient=False)
_alike("isin", lambda a: (a.integers(4 * a.length), a.integers(4 * a.length, (a.length,), 1)), gradient=False)
_unlike("nonzero", lambda pn, a: pn.nonzero(a.flags()), lambda torch, a: a.flags().nonzero(as_tuple=True), False)
_unlike(
    "unique_counts",
    lambda pn, a: pn.unique_counts(a.integers(a.length))[1],
    lambda torch, a: a.integers(a.length).unique(return_counts=True)[1],
    False,
)
_unlike(
    "unique_inverse",
    lambda pn, a: pn.unique_inverse(a.integers(a.length))[1],
    lambda torch, a: a.integers(a.length).unique(return_inverse=True)[1],
    False,
)

# Creation
_alike("ones_like zeros_like", lambda a: (a.x,), gradient=False)
_alike("full_like", lambda a: (a.x, 3), gradient=False)
_alike("multinomial", lambda a: (a.between(0, 1), 2), gradient=False)
_add("arange", lambda a: a.library.arange(a.elements, device=a.device), gradient=False)
_add("linspace", lambda a: a.library.linspace(0, 1, a.elements, device=a.device), gradient=False)
_add("eye", lambda a: a.library.eye(*a.shape, device=a.device), gradient=False)
_add("rand", lambda a: a.library.rand(a.shape, device=a.device), gradient=False)
_add("randn", lambda a: a.library.randn(a.shape, device=a.device), gradient=False)
_add("randint", lambda a: a.library.randint(0, 100, a.shape, device=a.device), gradient=False)
_add("randperm", lambda a: a.library.randperm(a.elements, device=a.device), gradient=False)
_add(
    "one_hot",
    lambda a: (a.library if a.is_ours else a.functional).one_hot(a.integers(a.shape[1], a.shape[:1]), a.shape[1]),
    gradient=False,
)

# Products and linear algebra
_alike("matmul", lambda a: (a.matrices(), a.matrices(1)))
_alike(
    "einsum",
    lambda a: (
        "ij,ik->jk" if a.axis == 0 else "ij,kj->ik",
        a.x,
        a.normal((a.length, 8) if a.axis == 0 else (8, a.length), 1),
    ),
)
_alike("F: linear", lambda a: (a.x, a.normal((8, a.shape[1]), 1), a.normal((8,), 2)))
_alike("F: scaled_dot_product_attention", lambda a: (a.sequences(), a.sequences(1), a.sequences(2)))
_alike("linalg: outer", lambda a: (a.normal(a.shape[:1]), a.normal(a.shape[1:], 1)))
_alike("cholesky", lambda a: (a.matrices(),))
_alike("linalg: det inv", lambda a: (a.matrices(),))
_alike("linalg: cholesky_solve solve", lambda a: (a.matrices(), a.matrices(1)))
_add("trace", lambda a: (a.library.linalg if a.is_ours else a.library).trace(a.x))
_add("slogdet", lambda a: a.library.linalg.slogdet(a.matrices())[1])
_unlike("tensordot", lambda pn, a: pn.tensordot(a.x, a.y), lambda torch, a: torch.tensordot(a.x, a.y))
_unlike(
    "triangular_solve",
    lambda pn, a: pn.triangular_solve(a.matrices(), a.matrices(1), upper=False),
    lambda torch, a: torch.linalg.solve_triangular(a.matrices(), a.matrices(1), upper=False),
)

# Norms and losses
_alike("F: layer_norm rms_norm", lambda a: (a.x, a.shape[1:], a.normal(a.shape[1:], 1)))
_alike("F: group_norm", lambda a: (a.image(), 2, a.per_channel(1), a.per_channel(2)))
_alike("F: batch_norm instance_norm", lambda a: (a.image(), None, None, a.per_channel(1), a.per_channel(2), True))
_alike("F: cross_entropy nll_loss", lambda a: (a.x, a.integers(a.shape[1], a.shape[:1])))
_alike("F: huber_loss l1_loss mse_loss smooth_l1_loss", lambda a: (a.x, a.y))
_alike(
    "F: binary_cross_entropy binary_cross_entropy_with_logits kl_div",
    lambda a: (a.between(0.1, 0.9), a.between(0.1, 1, seed=1)),
    reduction="sum",
)

# Images
_alike("F: dropout", lambda a: (a.x,))
_alike(
    "F: grid_sample",
    lambda a: (a.image(), a.between(-1, 1, (a.image_shape()[0], *a.image_shape()[2:], 2), 1)),
    align_corners=False,
)
_alike("F: affine_grid", lambda a: (a.normal((a.image_shape()[0], 2, 3)), a.image_shape()), align_corners=False)
_alike("F: interpolate", lambda a: (a.image(),), scale_factor=2)
_add("interpolate-bilinear", lambda a: a.functional.interpolate(a.image(), scale_factor=1.5, mode="bilinear"))
_add("conv2d-strided", lambda a: a.functional.conv2d(a.image(), a.filters(2), stride=2, padding=1))
_add(
    "conv2d-depthwise",
    lambda a: a.functional.conv2d(
        a.image(), a.normal((a.image_shape()[1], 1, 3, 3), 1), padding=1, groups=a.image_shape()[1]
    ),
)
_add("max_pool2d-overlapping", lambda a: a.functional.max_pool2d(a.image(), 3, 2, 1))
_add("avg_pool2d-overlapping", lambda a: a.functional.avg_pool2d(a.image(), 3, 1, 1))


def _on_images(count: int) -> None:
    _alike(f"F: conv{count}d", lambda a: (a.image(count), a.filters(count)), padding=1)
    _alike(f"F: conv_transpose{count}d", lambda a: (a.image(count), a.filters(count)), stride=2)
    _alike(f"F: avg_pool{count}d max_pool{count}d", lambda a: (a.image(count), 2))
    _alike(f"F: adaptive_avg_pool{count}d", lambda a: (a.image(count), 3))
    _alike(f"F: dropout{count}d", lambda a: (a.image(count),))


for _count in 1, 2, 3:
    _on_images(_count)
