"""Sizes on both sides of the edges of vectors, tiles and work-groups. The smallest come first, and so are reported.

An eager kernel takes its sizes as arguments, so a long list of them costs an engine little.
"""

from itertools import combinations
from typing import Any

import numpy as np
import pytest

from portanet.conformance.calls import Call, Input
from portanet.conformance.checks import check_values
from portanet.conformance.gradients import check_gradient
from portanet.conformance.layouts import fitted
from portanet.conformance.record import ALL, NUMBERS
from portanet.conformance.records.attention import SMALL
from portanet.conformance.records.linalg import dominant, positive_definite, shuffled
from portanet.conformance.search import verify
from portanet.conformance.subject import Subject
from portanet.conformance.values import Domain, sample
from portanet.dtypes import DType, bfloat16, bool_, float16, float32, int8, int32, int64
from portanet.layout import Shape

LENGTHS = sorted({2**power + step for power in range(2, 17) for step in (-1, 0, 1)})
SOME_LENGTHS = [3, 15, 16, 17, 255, 256, 257, 1025, 4097, 32767, 32768, 32769]
PRODUCTS = [  # rows, depth, columns
    (3, 0, 4), (2, 3, 2), (5, 7, 15), (6, 8, 16), (7, 9, 17), (13, 33, 31), (16, 16, 32), (17, 15, 33), (31, 255, 63),
    (32, 256, 64), (33, 257, 65), (63, 31, 129), (64, 64, 128), (65, 17, 127), (129, 513, 70), (3, 4099, 5),
    (257, 5, 259),
]  # fmt: skip
IMAGES = [  # batch, channels, features, height, width
    (2, 3, 5, 4, 7), (2, 7, 6, 5, 15), (3, 8, 7, 4, 16), (2, 9, 13, 6, 17), (2, 16, 16, 4, 18), (2, 17, 33, 5, 33),
    (2, 33, 17, 4, 34), (2, 30, 65, 4, 9), (2, 2, 3, 9, 66),
]  # fmt: skip
SEQUENCES = [(2, 3), (7, 9), (8, 8), (15, 17), (16, 16), (17, 15), (33, 31), (63, 65), (65, 64), (129, 130)]  # q, k
ATTENTION = "nn.functional.scaled_dot_product_attention"
ORDINARY = Domain(beyond="nothing", wraps=True)


def noise(*shape: int, dtype: DType = float32, layout: str = "contiguous", domain: Domain = ORDINARY) -> Input:
    values = sample(np.random.default_rng([*shape, len(layout)]), dtype, shape, domain, "noise")
    return Input(fitted(values, layout), dtype, None, layout)


def positions(length: int, *shape: int) -> Input:
    """Indices that include both ends of their range."""
    indices = np.random.default_rng(shape).integers(-length, length, shape)
    indices.flat[:2] = length - 1, -length
    return Input(indices, int64, operand=False)


def heads(queries: int, keys: int, depth: int, value_depth: int) -> list[Input]:
    """A query, a key and a value."""
    rng, shapes = np.random.default_rng(0), [(queries, depth), (keys, depth), (keys, value_depth)]
    return [Input(sample(rng, float32, (2, *shape), SMALL, "noise")) for shape in shapes]


def verify_both_passes(subject: Subject, name: str, calls: list[Call], *, compiled: bool = False) -> None:
    """Values and gradients. Under `jit` each size is a new kernel, so a quick run compiles one, if `compiled`."""
    runs = [(call, "eager") for call in calls]
    if subject.thorough:
        runs += [(call, "compiled") for call in calls]
    elif compiled:
        runs.append((calls[len(calls) // 2], "compiled"))
    for call, mode in runs:
        verify(subject, check_values, name, call, mode)
        verify(subject, check_gradient, name, call, mode)


@pytest.mark.parametrize("name", ["add"])
@pytest.mark.parametrize("dtype", [float32, float16, int8], ids=str)
def test_map_lengths(subject: Subject, name: str, dtype: DType) -> None:
    for n in LENGTHS:
        verify(subject, check_values, name, Call(noise(n, dtype=dtype), noise(n, dtype=dtype, layout="offset")))
    for n in SOME_LENGTHS:
        verify(subject, check_values, name, Call(noise(3, n, dtype=dtype), noise(3, 1, dtype=dtype)))


@pytest.mark.parametrize("name", ["matmul"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("contiguous", "contiguous"),
        ("contiguous", "transposed"),
        ("transposed", "offset"),
        ("transposed", "transposed"),
        ("strided", "reversed"),
        ("broadcast", "stretched"),
    ],
)
def test_product_layouts(subject: Subject, name: str, left: str, right: str) -> None:
    for m, k, n in PRODUCTS:
        verify(subject, check_values, name, Call(noise(m, k, layout=left), noise(k, n, layout=right)))


@pytest.mark.parametrize("name", ["matmul"])
@pytest.mark.parametrize("dtype", [dtype for dtype in NUMBERS if dtype is not float32], ids=str)
def test_product_dtypes(subject: Subject, name: str, dtype: DType) -> None:
    subject.require(dtype)
    layout = "transposed" if NUMBERS.index(dtype) % 2 else "contiguous"
    for m, k, n in PRODUCTS[4::3] if subject.is_quick else PRODUCTS:
        verify(subject, check_values, name, Call(noise(m, k, dtype=dtype), noise(k, n, dtype=dtype, layout=layout)))


@pytest.mark.parametrize("name", ["matmul"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 17, 33), (3, 33, 35)),
        ((2, 1, 9, 259), (3, 259, 18)),
        ((7, 20), (4, 20, 19)),
        ((300,), (300, 67)),
        ((67, 300), (300,)),
        ((32769,), (32769,)),
        ((33, 1), (1, 35)),
    ],
    ids=str,
)
def test_batched_and_thin_products(subject: Subject, name: str, left: Shape, right: Shape) -> None:
    verify(subject, check_values, name, Call(noise(*left), noise(*right)))


@pytest.mark.parametrize("name", ["nn.functional.linear"])
@pytest.mark.parametrize(
    ("sizes", "dtype"), [((33, 257, 65), float32), ((64, 64, 128), float32), ((13, 300, 35), bfloat16)], ids=str
)
def test_compiled_product_with_an_epilogue(subject: Subject, name: str, sizes: Shape, dtype: DType) -> None:
    m, k, n = sizes
    call = Call(noise(m, k, dtype=dtype), noise(n, k, dtype=dtype), noise(n, dtype=dtype))
    verify(subject, check_values, name, call, "compiled")


@pytest.mark.parametrize(("name", "dtype"), [("sum", float32), ("sum", int32), ("argmax", float32)], ids=str)
def test_reduction_lengths(subject: Subject, name: str, dtype: DType) -> None:
    for n in LENGTHS:
        verify(subject, check_values, name, Call(noise(n, dtype=dtype)))
        verify(subject, check_values, name, Call(noise(3, n, dtype=dtype), axis=1))
        verify(subject, check_values, name, Call(noise(n, 3, dtype=dtype), axis=0))
    for axis in range(2):  # too large for a cache, so an engine may read it in another order
        verify(subject, check_values, name, Call(noise(523, 531, dtype=dtype), axis=axis))


@pytest.mark.parametrize("name", ["sum"])
@pytest.mark.parametrize("axes", [axes for count in range(1, 5) for axes in combinations(range(4), count)], ids=str)
def test_every_pattern_of_axes(subject: Subject, name: str, axes: tuple[int, ...]) -> None:
    for shape in [(2, 3, 4, 5), (3, 17, 5, 33), (33, 2, 65, 16)]:
        verify(subject, check_values, name, Call(noise(*shape), axis=axes))


@pytest.mark.parametrize("name", ["sum", "max"])
@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_reduction_dtypes(subject: Subject, name: str, dtype: DType) -> None:
    subject.require(dtype)
    axis = (ALL.index(dtype) + (name == "max")) % 2
    for shape in [(19, 35), (65, 257)]:
        verify(subject, check_values, name, Call(noise(*shape, dtype=dtype), axis=axis))


@pytest.mark.parametrize("name", ["max", "min"])
def test_nan_is_found_in_any_position(subject: Subject, name: str) -> None:
    for n in SOME_LENGTHS:
        rows = noise(4, n).values
        rows[[0, 1, 2], [0, n // 2, n - 1]] = np.nan
        verify(subject, check_values, name, Call(Input(rows), axis=1))
        verify(subject, check_values, name, Call(Input(rows.T), axis=0))


@pytest.mark.parametrize("name", ["mean"])
@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_half_precision_accumulates_wider(subject: Subject, name: str, dtype: DType) -> None:
    verify(subject, check_values, name, Call(Input(np.ones(100_000), dtype)))


@pytest.mark.parametrize("name", ["cumulative_sum", "sort", "argsort"])
def test_scan_and_sort_lengths(subject: Subject, name: str) -> None:
    for n in SOME_LENGTHS:
        ties = Domain(-99, 99, beyond="nothing")
        verify(subject, check_values, name, Call(noise(n, dtype=int32, domain=ties)))


@pytest.mark.parametrize("name", ["topk"])
def test_top_k_lengths(subject: Subject, name: str) -> None:
    for n, k in (17, 16), (257, 1), (257, 24), (1025, 25), (4097, 300):
        for values in noise(2, n, dtype=int32, domain=Domain(-99, 99, beyond="nothing")).values, np.arange(n)[None]:
            verify(subject, check_values, name, Call(Input(values, int32), k))


@pytest.mark.parametrize("name", ["take"])
@pytest.mark.parametrize("dtype", [float32, int8, float16, int64], ids=str)
def test_gather_sizes(subject: Subject, name: str, dtype: DType) -> None:
    for n in SOME_LENGTHS:
        verify(subject, check_values, name, Call(noise(n, 5, dtype=dtype), positions(n, 257), axis=0))
        verify(subject, check_values, name, Call(noise(3, 65, dtype=dtype), positions(65, n), axis=1))


@pytest.mark.parametrize("name", ["scatter_add"])
@pytest.mark.parametrize("dtype", [float32, float16, int8], ids=str)
def test_scatter_adds_every_duplicate(subject: Subject, name: str, dtype: DType) -> None:
    for n in SOME_LENGTHS:
        for axis, target, updates in (
            [(0, (7, 17), (n, 17)), (1, (3, 300), (3, n))] if n < 5000 else [(0, (7, 2), (n, 2))]
        ):
            call = Call(
                noise(*target, dtype=dtype), positions(target[axis], *updates), noise(*updates, dtype=dtype), axis=axis
            )
            verify(subject, check_values, name, call)


@pytest.mark.parametrize("name", ["x[arrays] = v"])
def test_the_last_duplicate_wins(subject: Subject, name: str) -> None:
    for n in SOME_LENGTHS:
        verify(subject, check_values, name, Call(noise(65, 3), (positions(65, n),), noise(n, 3)))


@pytest.mark.parametrize("name", ["cholesky", "triangular_solve", "linalg.solve"])
def test_factoring_sizes(subject: Subject, name: str) -> None:
    rng = np.random.default_rng(0)
    for n in [15, 16, 17, 31, 32, 33, 64, 65, 130] if subject.thorough else [17, 32, 33, 70]:
        make = {"cholesky": positive_definite, "triangular_solve": dominant, "linalg.solve": shuffled}[name]
        sides = [] if name == "cholesky" else [noise(2, n, 5)]
        verify(subject, check_values, name, Call(Input(make(rng, (2, n, n))), *sides))


@pytest.mark.parametrize("name", ["nn.functional.linear", "nn.functional.cross_entropy", "take"])
def test_compiled_gradients_of_a_training_step(subject: Subject, name: str) -> None:
    call = {
        "nn.functional.linear": Call(noise(33, 70), noise(19, 70), noise(19)),
        "nn.functional.cross_entropy": Call(noise(33, 19), Input(np.arange(33) % 19, int64, operand=False)),
        "take": Call(noise(19, 17), positions(19, 70), axis=0),
    }[name]
    verify(subject, check_gradient, name, call, "compiled")


@pytest.mark.parametrize(
    ("name", "taps", "settings"),
    [
        ("nn.functional.conv2d", 3, {"padding": 1}),
        ("nn.functional.conv2d", 2, {"stride": 2, "dilation": (1, 3), "groups": 2}),
        ("nn.functional.conv_transpose2d", 3, {"stride": 2, "padding": 1, "output_padding": 1}),
    ],
    ids=str,
)
def test_convolution_sizes(subject: Subject, name: str, taps: int, settings: dict[str, Any]) -> None:
    groups, calls = settings.get("groups", 1), []
    for batch, channels, features, *lengths in IMAGES:
        sides = (channels, features) if "transpose" in name else (groups * features, channels)
        weight, bias = noise(*sides, taps, taps), noise(groups * features)
        calls.append(Call(noise(batch, groups * channels, *lengths), weight, bias, **settings))
    verify_both_passes(subject, name, calls, compiled="stride" not in settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("nn.functional.max_pool2d", {"kernel_size": 2}),
        ("nn.functional.max_pool2d", {"kernel_size": 4, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("nn.functional.avg_pool2d", {"kernel_size": 3, "stride": 1, "padding": 1, "count_include_pad": False}),
        ("nn.functional.adaptive_avg_pool2d", {"output_size": 1}),
        ("nn.functional.adaptive_avg_pool2d", {"output_size": (3, 11)}),
    ],
    ids=str,
)
def test_pooling_sizes(subject: Subject, name: str, settings: dict[str, Any]) -> None:
    def apart(*shape: int) -> Input:
        """No two values are so close that a finite difference would change a maximum."""
        return Input(noise(*shape).values.argsort(axis=None) / 256, float32, shape)

    calls = [Call(apart(batch, min(channels, 3), *lengths), **settings) for batch, channels, _, *lengths in IMAGES]
    verify_both_passes(subject, name, calls)


@pytest.mark.parametrize("name", ["nn.functional.max_pool2d"])
@pytest.mark.parametrize("taps", [2, 4])
def test_nan_is_found_in_any_tap(subject: Subject, name: str, taps: int) -> None:
    for windows in 3, 16, 17, 33:
        x = noise(2, taps**2, 2 * taps, windows * taps).values
        for tap in range(taps**2):
            x[:, tap, tap // taps, tap % taps :: 2 * taps] = np.nan
        verify(subject, check_values, name, Call(Input(x), taps))


@pytest.mark.parametrize("name", [ATTENTION])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_lengths(subject: Subject, name: str, is_causal: bool) -> None:
    calls = [Call(*heads(queries, keys, 16, 16), is_causal=is_causal) for queries, keys in SEQUENCES]
    verify_both_passes(subject, name, calls, compiled=is_causal)


@pytest.mark.parametrize("name", [ATTENTION])
def test_attention_depths(subject: Subject, name: str) -> None:
    """The last is too deep for an engine's own kernel."""
    depths = [(17, 6), (64, 64), (1, 1), (7, 8), (15, 33), (32, 31), (128, 130), (256, 256), (257, 4)]
    for depth, value_depth in depths[:2] if subject.is_quick else depths:
        verify_both_passes(subject, name, [Call(*heads(19, 35, depth, value_depth))])


@pytest.mark.parametrize("name", [ATTENTION])
@pytest.mark.parametrize("dtype", [bool_, float32], ids=str)
def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(subject: Subject, name: str, dtype: DType) -> None:
    calls = []
    for queries, keys in SEQUENCES[1::3]:
        seen = noise(queries, keys).values > 0
        seen[[0, -1]] = seen[1, :-1] = False  # and a query whose only key is in the last tile
        seen[1, -1] = True
        mask = Input(seen if dtype is bool_ else np.where(seen, 0, -np.inf), dtype, operand=False)
        calls.append(Call(*heads(queries, keys, 4, 4), mask))
    verify_both_passes(subject, name, calls)
