"""Convolution and pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from portanet.conformance.calls import Call, Input, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import FLOATS, NUMBERS, Record
from portanet.conformance.tolerances import CHOSEN, SUM, Tolerance
from portanet.conformance.values import ANY, FINITE, MODERATE, Domain
from portanet.dtypes import DType
from portanet.reference import convolution

_DISTINCT = Domain(-64, 64)  # so wide that a smooth volume has no ties, where a maximum has no derivative


def _sizes(d: Draw, count: int, *options: int) -> list[int]:
    return [d.option(*options) for _ in range(count)]


def _given(**settings: Sequence[int]) -> dict[str, Any]:
    """Each setting as a user would write it: left out at its default, and one number if all axes agree."""
    defaults = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}
    short = {name: sizes[0] if len(set(sizes)) == 1 else tuple(sizes) for name, sizes in settings.items()}
    return {name: size for name, size in short.items() if size != defaults.get(name)}


def _images(d: Draw, channels: int, least: Sequence[int], domain: Domain = MODERATE) -> Input:
    batch = d.option((d.length(most=3),), (2,), ())
    spare = 4 if len(least) < 3 else 2  # the references visit each position in Python
    return d.tensor((*batch, channels, *[max(each, 1) + d.length(most=spare) for each in least]), domain)


def _shortest(taps: Sequence[int], dilation: Sequence[int], padding: Sequence[int]) -> list[int]:
    return [step * (size - 1) + 1 - 2 * margin for size, step, margin in zip(taps, dilation, padding, strict=True)]


def _convolved(count: int, d: Draw) -> Call:
    """The weights are finite, since whether ∞ meets the zeros of the padding is the engine's to choose."""
    taps, stride, dilation = _sizes(d, count, 1, 2, 3, 3), _sizes(d, count, 1, 1, 2, 3), _sizes(d, count, 1, 1, 2)
    padding, named = _sizes(d, count, 0, 1, 3), d.option(None, None, None, "valid", "same")
    groups, channels, features = d.option(1, 1, 2, 3), d.length(most=3), d.length(most=3)
    x = _images(d, groups * channels, _shortest(taps, dilation, [0] * count if named else padding))
    settings = _given(stride=[1] if named == "same" else stride, padding=padding, dilation=dilation)
    settings |= {"padding": named} if named else {}
    weight = d.tensor((groups * features, channels, *taps), FINITE)
    return Call(x, weight, **d.some(bias=d.tensor((groups * features,), FINITE)), groups=groups, **settings)


def _transposed(count: int, d: Draw) -> Call:
    taps, stride, dilation = _sizes(d, count, 1, 2, 3, 4), _sizes(d, count, 1, 2, 2, 3), _sizes(d, count, 1, 1, 2)
    padding = _sizes(d, count, 0, 1, 2)
    extra = [d.option(*range(max(pair))) for pair in zip(stride, dilation, strict=True)]
    groups, channels, features = d.option(1, 1, 2, 3), d.length(most=3), d.length(most=3)
    x = _images(d, groups * channels, [1 + -(-2 * cut // step) for cut, step in zip(padding, stride, strict=True)])
    settings = _given(stride=stride, padding=padding, output_padding=extra, dilation=dilation)
    weight = d.tensor((groups * channels, features, *taps), FINITE)
    return Call(x, weight, **d.some(bias=d.tensor((groups * features,), FINITE)), groups=groups, **settings)


def _pooled(count: int, d: Draw, domain: Domain, dilations: Sequence[int], **options: Any) -> Call:
    taps, dilation = _sizes(d, count, 1, 2, 3, 4 if count > 1 else 10), _sizes(d, count, *dilations)
    padding = [d.option(*range(size // 2 + 1)) for size in taps]
    x = _images(d, d.length(most=3), _shortest(taps, dilation, padding), domain)
    chosen = d.some(stride=tuple(_sizes(d, count, 1, 2, 3)), ceil_mode=True, **options)
    return Call(x, **_given(kernel_size=taps, padding=padding, dilation=dilation), **chosen)


def _maxima(count: int, d: Draw) -> Call:
    return _pooled(count, d, _DISTINCT if d.smooth and count == 3 else ANY, (1, 1, 2))


def _means(count: int, d: Draw) -> Call:
    options = {"divisor_override": 5} if count > 1 and d.flag() else {}
    return _pooled(count, d, MODERATE, (1,), count_include_pad=False, **options)


def _adapted(count: int, d: Draw) -> Call:
    sizes = _sizes(d, count, 1, 2, 3, 7 if count < 3 else 4)
    lengths = [size * d.option(1, 2, 4) + d.option(0, 0, 1, -size // 2 + 1) for size in sizes]
    x = d.tensor((*d.shape(range(1, 3), elements=4), *lengths), MODERATE)
    return Call(x, d.option(tuple(sizes), sizes[0], (*sizes[:-1], None)))


def _bad_filters(count: int) -> list[Call]:
    x, weight = ones(1, 2, *[4] * count), ones(2, 2, *[3] * count)
    return [
        Call(ones(*[4] * count), weight),
        Call(ones(1, 3, *[4] * count), weight),
        Call(ones(1, 2, *[0] * count), weight),
        Call(x, ones(2, 2)),
        Call(x, weight, ones(3)),
        Call(x, weight, stride=0),
        Call(x, weight, stride=(1,) * (count + 1)),
        Call(x, weight, padding=-1),
        Call(x, weight, groups=3),
    ]


def _bad_convolutions(count: int) -> list[Call]:
    x, weight = ones(1, 2, *[4] * count), ones(2, 2, *[3] * count)
    others: list[dict[str, Any]] = [{"dilation": 2}, {"padding": "full"}, {"padding": "same", "stride": 2}]
    return [*_bad_filters(count), *[Call(x, weight, **each) for each in others]]


def _bad_transposes(count: int) -> list[Call]:
    x, weight = ones(1, 2, *[4] * count), ones(2, 2, *[3] * count)
    return [*_bad_filters(count), Call(x, weight, output_padding=1), Call(x, weight, padding=3)]


def _bad_sizes(count: int) -> list[Call]:
    x = ones(1, 2, *[4] * count)
    return [Call(ones(*[4] * count), 2), Call(x, 0), Call(x, (2,) * (count + 1))]


def _bad_windows(count: int) -> list[Call]:
    x = ones(1, 2, *[4] * count)
    return [*_bad_sizes(count), Call(x, 5), Call(x, 2, stride=0), Call(x, 2, padding=2)]


def _in_each_rank(
    name: str,
    reference: Callable[..., Any],
    arguments: Callable[[int, Draw], Call],
    refused: Callable[[int], list[Call]],
    tolerance: Tolerance = SUM,
    dtypes: tuple[DType, ...] = FLOATS,
) -> list[Record]:
    return [
        Record(
            f"nn.functional.{name}{count}d",
            partial(reference, count),
            partial(arguments, count),
            tolerance,
            dtypes=dtypes,
            costly=count == 1,
            brief=count == 3,
            raises={ValueError: refused(count)},
        )
        for count in (1, 2, 3)
    ]


RECORDS = [
    *_in_each_rank("conv", convolution.convolution, _convolved, _bad_convolutions),
    *_in_each_rank("conv_transpose", convolution.transposed_convolution, _transposed, _bad_transposes),
    *_in_each_rank("max_pool", convolution.max_pool, _maxima, _bad_windows, tolerance=CHOSEN, dtypes=NUMBERS),
    *_in_each_rank("avg_pool", convolution.average_pool, _means, _bad_windows),
    *_in_each_rank("adaptive_avg_pool", convolution.adaptive_average_pool, _adapted, _bad_sizes),
]
