"""Normalization. It is computed in the `stable` slot, and returned in the input's dtype.

The variance comes from the two-pass algorithm: the mean, then the squares of the deviations from it. The data is first
shifted by each row's first element, so a large mean costs no precision. One forward and one backward serve all norms.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from portanet.core.dispatch import Op
from portanet.core.fused import Fused
from portanet.core.tensor import Tensor
from portanet.dtypes import DType
from portanet.errors import ArgumentError, ShapeError
from portanet.layout import Shape
from portanet.ops.casting import stable_dtype
from portanet.ops.faults import no_fault
from portanet.ops.logic import where
from portanet.ops.operands import as_integer, as_real, as_shape, as_tensor, on_device_of, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.powers import rsqrt, square
from portanet.ops.primitives import barrier, broadcast, cast, copy, kept_shape, order_of, reshape, select, total

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]

_FEWEST_FOR_LONG_STEPS = 64  # channels in a group: see `_Rows.by_feature`


class _Rows(NamedTuple):
    """The input viewed as `shape`. Statistics are taken over `axes`, and the parameters vary along `features`."""

    shape: Shape
    axes: tuple[int, ...]
    features: tuple[int, ...]
    by_feature: bool = False
    """Whether a row has several features that lie last in memory. A loop along the row would then take short steps, so
    each feature is summed apart, and what is common to a row is repeated for each."""

    @property
    def length(self) -> int:
        return prod(self.shape[axis] for axis in self.axes)

    @property
    def not_features(self) -> tuple[int, ...]:
        return tuple([axis for axis in range(len(self.shape)) if axis not in self.features])

    @property
    def within_features(self) -> tuple[int, ...]:
        """The axes of a row along which the parameters do not vary."""
        return tuple([axis for axis in self.axes if axis not in self.features])

    @property
    def across_features(self) -> tuple[int, ...]:
        return tuple([axis for axis in self.axes if axis in self.features])

    def repeated(self, statistic: Tensor) -> Tensor:
        """One value for each row, in a form that is fast to broadcast."""
        if not self.by_feature:
            return statistic
        return copy(broadcast(statistic, kept_shape(self.shape, self.within_features)))

    def aligned(self, parameter: Tensor, dtype: DType) -> Tensor:
        return cast(reshape(parameter, kept_shape(self.shape, self.not_features)), dtype)

    def shifts(self, x: Tensor, dtype: DType) -> Tensor:
        """Each row's first element, which is subtracted before anything is summed."""
        ranges = tuple([range(length)[: 1 if axis in self.axes else None] for axis, length in enumerate(self.shape)])
        return cast(select(reshape(x.detach(), self.shape), ranges=ranges), dtype)

    def deviations(self, x: Tensor, centre: Sequence[Tensor], dtype: DType) -> Tensor:
        """`x` less each term of `centre` in turn. A kernel that needs this calls it anew, so that it is not stored."""
        result = cast(barrier(reshape(x, self.shape)), dtype)
        for term in centre:
            result = result - term
        return result


def _sums(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reshape(total(x, axes=axes), kept_shape(x.shape, axes)) if axes else x


def _moments(x: Tensor, rows: _Rows, is_centred: bool, working: DType) -> tuple[list[Tensor], Tensor]:
    """The terms that add up to each row's mean, and its variance."""
    if rows.by_feature:  # by the law of total variance
        each = _Rows(rows.shape, rows.within_features, rows.features)
        (shifts, rests), variances = _moments(x, each, is_centred, working)
        axes, count = rows.across_features, rows.length // each.length

        def means() -> Tensor:  # made anew for each use, or it would be stored by the kernel that reads `x`
            return barrier(shifts) - rows.shifts(x, working) + rests

        mean = _sums(means(), axes) / count
        return [shifts, rests - (means() - mean)], _sums(variances + square(means() - mean), axes) / count
    centre: list[Tensor] = []
    if is_centred:
        centre.append(rows.shifts(x, working))
        centre.append(_sums(rows.deviations(x, centre, working), rows.axes) / rows.length)
    return centre, _sums(square(rows.deviations(x, centre, working)), rows.axes) / rows.length


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    *,
    rows: _Rows,
    eps: float,
    is_centred: bool,
    working: DType,
) -> list[Tensor]:
    """The result, then for each row its variance, 1 / √(variance + eps), and the terms that add up to its mean."""
    if mean is not None and variance is not None:
        centre, variance = [rows.aligned(mean, working)], rows.aligned(variance, working)
    else:
        centre, variance = _moments(x, rows, is_centred, working)
    scale = rows.repeated(rsqrt(variance + eps))
    y = rows.deviations(x, centre, working) * scale
    if weight is not None:
        y = y * rows.aligned(weight, working)
    if bias is not None:
        y = y + rows.aligned(bias, working)
    return [reshape(cast(y, x.dtype), x.shape), variance, scale, *centre]


def _norm_pullback(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    given_mean: Tensor | None,
    given_variance: Tensor | None,
    variance: Tensor,
    scale: Tensor,
    *centre: Tensor,
    rows: _Rows,
    eps: float,
    is_centred: bool,
    working: DType,
) -> list[Tensor | None]:
    """With n the normalized input and g = grad · weight, grad_x = scale · (g − mean(g) − n · mean(g · n))."""

    def wide_grad() -> Tensor:
        return rows.deviations(grad, (), working)

    def normalized() -> Tensor:
        return rows.deviations(x, centre, working) * scale

    def weighted(terms: Tensor) -> Tensor:
        return terms if weight is None else terms * rows.aligned(weight, working)

    def summed(terms: Callable[[], Tensor], parameter: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The weighted mean of each row, and the sum for each feature. An axis common to both is summed once."""
        shared = rows.within_features
        for_rows = _sums(terms(), shared)
        for_features = for_rows if shared else terms()
        means = rows.repeated(_sums(weighted(for_rows), rows.across_features) / rows.length)
        if parameter is None:
            return means, None
        sums = _sums(for_features, tuple([axis for axis in rows.not_features if axis not in shared]))
        return means, reshape(cast(sums, parameter.dtype), parameter.shape)

    mean_gn, grad_weight = summed(lambda: wide_grad() * normalized(), weight)
    mean_g, grad_bias = summed(wide_grad, bias)
    grad_x = weighted(wide_grad())
    if given_mean is None:
        grad_x = (grad_x - mean_g if is_centred else grad_x) - normalized() * mean_gn
    return [reshape(cast(grad_x * scale, x.dtype), x.shape), grad_weight, grad_bias, None, None]


_fused_norm = Fused(_norm, _norm_pullback)


def _normalized(
    name: str,
    x: Tensor,
    rows: _Rows,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Sequence[Tensor | None] = (None, None),
    *,
    is_centred: bool = True,
) -> list[Tensor]:
    eps = as_real(name, eps)
    if not eps >= 0:
        raise ArgumentError(f"{name}: eps is {eps}, and is added to a variance; use a small positive number")
    operands = [x, weight, bias, *statistics]
    working = stable_dtype(*[each for each in operands if each is not None]).arithmetic
    return _fused_norm(*operands, rows=rows, eps=float(eps), is_centred=is_centred, working=working)


def _floats(name: str, input: Tensor) -> Tensor:
    x = as_tensor(name, input)
    require(name, x.dtype, FLOATS)
    return x


def _per_feature(name: str, x: Tensor, shape: Shape, **given: Tensor | None) -> list[Tensor | None]:
    tensors = [None if each is None else _floats(name, on_device_of(name, x, each, x.dtype)) for each in given.values()]
    for role, tensor in zip(given, tensors, strict=True):
        if tensor is not None and tensor.shape != shape:
            raise ShapeError(
                f"{name}: the {role} has shape {tensor.shape}, but an input of shape {x.shape} needs {shape}; "
                "build the layer for that many features, or permute the input"
            )
    return tensors


def _channels(name: str, x: Tensor) -> int:
    if x.ndim < 2:
        raise ShapeError(f"{name}: the shape {x.shape} has no channel axis; reshape it to (batch, channels, ...)")
    return x.shape[1]


def _last_axes(name: str, x: Tensor, shape: Shape) -> _Rows:
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{name}: an input of shape {x.shape} does not end in the normalized_shape {shape}; "
            "give the lengths of one or more of its last axes"
        )
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    return _Rows(x.shape, axes, axes)


@operation(compute="nothing", pytorch_names=True)
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(input − mean) / √(variance + eps) · weight + bias, over the last axes.

    Those axes, `weight` and `bias` have `normalized_shape`. The variance is the biased one.
    """
    x, shape = _floats("layer_norm", input), as_shape("layer_norm", normalized_shape)
    rows = _last_axes("layer_norm", x, shape)
    weight, bias = _per_feature("layer_norm", x, shape, weight=weight, bias=bias)
    return _normalized("layer_norm", x, rows, eps, weight, bias)[0]


@operation(compute="nothing", pytorch_names=True)
def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """input / √(mean(input²) + eps) · weight, over the last axes. Those and `weight` have `normalized_shape`.

    By default `eps` is the epsilon of `float32`, or of `float64` for such an input.
    """
    x, shape = _floats("rms_norm", input), as_shape("rms_norm", normalized_shape)
    rows = _last_axes("rms_norm", x, shape)
    (weight,) = _per_feature("rms_norm", x, shape, weight=weight)
    eps = float(np.finfo(x.dtype.arithmetic.numpy).eps) if eps is None else eps
    return _normalized("rms_norm", x, rows, eps, weight, None, is_centred=False)[0]


@operation(compute="nothing", pytorch_names=True)
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(input − mean) / √(variance + eps) · weight + bias, over each example's groups of adjacent channels.

    `input` is (batch, channels, ...), and `weight` and `bias` are (channels,).
    """
    x = _floats("group_norm", input)
    channels = _channels("group_norm", x)
    shape = (x.shape[0], num_groups, group_size("group_norm", channels, num_groups), *x.shape[2:])
    weight, bias = _per_feature("group_norm", x, (channels,), weight=weight, bias=bias)
    by_feature = order_of(x)[-1] == 1 and 1 < shape[2] < _FEWEST_FOR_LONG_STEPS and prod(shape[3:]) > 1
    rows = _Rows(shape, tuple(range(2, len(shape))), (1, 2), by_feature)
    return _normalized("group_norm", x, rows, eps, weight, bias)[0]


def group_size(name: str, channels: int, groups: int) -> int:
    if as_integer(name, "num_groups", groups) <= 0 or channels % groups:
        raise ShapeError(f"{name}: {channels} channels do not make {groups} equal groups; choose a divisor")
    return channels // groups


@operation(compute="nothing", pytorch_names=True)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """(input − mean) / √(variance + eps) · weight + bias, for each channel of (batch, channels, ...).

    The other tensors are (channels,). Unless `training`, the mean and the variance are the running ones, which get no
    gradient. In training they are the batch's, and each running one that is given is moved in place by `momentum` of
    the way to the batch's mean, or to its unbiased variance.
    """
    x = _floats("batch_norm", input)
    shape = (_channels("batch_norm", x),)
    rows = _Rows(x.shape, (0, *range(2, x.ndim)), (1,))
    weight, bias, *given = _per_feature(
        "batch_norm", x, shape, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    running = [each for each in given if each is not None]
    if len(running) == 1 or not (running or training):
        raise ArgumentError("batch_norm: pass both running_mean and running_var, or neither with training=True")
    if not training:
        return _normalized("batch_norm", x, rows, eps, weight, bias, [each.detach() for each in running])[0]
    if rows.length == 1:
        raise ShapeError(
            f"batch_norm: the shape {x.shape} has one value a channel, which has no variance to train with; "
            "use a larger batch, drop a last batch of one, or call eval()"
        )
    y, variance, _, *centre = _normalized("batch_norm", x, rows, eps, weight, bias)
    if running and x.size:
        rate = on_device_of("batch_norm", x, momentum, variance.dtype)
        _track.update(running, rate, variance, *centre, count=rows.length)
    return y


@operation(compute="nothing", pytorch_names=True)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """(input − mean) / √(variance + eps) · weight + bias, for each channel of each example of (batch, channels, ...).

    The other tensors are (channels,). Unless `use_input_stats`, the mean and the variance are the running ones.
    Otherwise those, if given, move in place by `momentum` of the way to the batch's average of the examples' means and
    unbiased variances.
    """
    name = "instance_norm"
    x = _floats(name, input)
    weight, bias, *given = _per_feature(
        name, x, (_channels(name, x),), weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    running = [each for each in given if each is not None]
    if len(running) == 1 or not (running or use_input_stats):
        raise ArgumentError(f"{name}: pass both running_mean and running_var, or neither with use_input_stats=True")
    rows = _Rows(x.shape, tuple(range(2, x.ndim)), (1,))
    if not use_input_stats:
        return _normalized(name, x, rows, eps, weight, bias, [each.detach() for each in running])[0]
    if rows.length == 1:
        raise ShapeError(
            f"{name}: the shape {x.shape} has one value in each channel of an example, which has no variance; pass "
            "(batch, channels, ...) with more"
        )
    y, variance, _, *centre = _normalized(name, x, rows, eps, weight, bias)
    if running and x.size:
        rate = on_device_of(name, x, momentum, variance.dtype)
        _track.update(running, rate, *[each.mean(0) for each in (variance, *centre)], count=rows.length)
    return y


@Op
def _track(
    running_mean: Tensor,
    running_var: Tensor,
    momentum: Tensor,
    variance: Tensor,
    shift: Tensor,
    shifted_mean: Tensor,
    *,
    count: int,
) -> list[Tensor]:
    """Update the running statistics, unless an out-of-range index on the device has spoiled this batch."""
    is_sound = no_fault(momentum.device)

    def moved(old: Tensor, of_batch: Tensor) -> Tensor:
        new = (1 - momentum) * cast(old, of_batch.dtype) + momentum * reshape(of_batch, old.shape)
        return where(is_sound, cast(new, old.dtype), old)

    return [moved(running_mean, shift + shifted_mean), moved(running_var, variance * (count / (count - 1)))]
