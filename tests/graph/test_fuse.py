"""`pn.fuse` makes a function into one op."""

import numpy as np
import pytest

import portanet as pn
from portanet.errors import DTypeError, GradientError, TraceError
from portanet.nn import functional as F
from tests.helpers.transforms import assert_same, random


@pn.fuse
def scaled(x, factor, *, power=1):
    return (x * factor) ** power + 1


def test_it_is_one_kernel_for_any_number(engine, compilations):
    x = pn.asarray([1.0, 2.0])
    scaled(x, 1.0)
    compilations.clear()
    with pn.profile() as profile:
        assert scaled(x, 3.0).tolist() == [4, 7]
    assert (len(profile.kernels), compilations) == (1, [])
    assert scaled(x, 3.0, power=2).tolist() == [10, 37]


def test_a_number_keeps_its_kind_and_several_results_are_a_tuple(cpu):
    made = pn.fuse(lambda *numbers: numbers)(True, 2, 0.5, np.float64(0.1))
    assert [(each.dtype, each.item()) for each in made] == [
        (pn.bool, True),
        (pn.int64, 2),
        (pn.float32, 0.5),
        (pn.float64, 0.1),
    ]


def test_it_composes_with_the_transforms(cpu, run):
    xs = random(3, 2)
    assert_same(run(pn.vmap(pn.grad(lambda x: scaled(x, 2.0, power=2).sum())))(xs), 8 * xs)


def test_a_write_in_the_body_does_not_reach_the_operand(cpu):
    @pn.fuse
    def without_the_first(x):
        x[0] = 0
        return x

    for x in pn.ones(2), pn.ones(2, requires_grad=True) * 1:
        assert (without_the_first(x).tolist(), x.tolist()) == ([0, 1], [1, 1])


def test_an_update_writes_its_first_results_and_returns_the_rest(cpu, run):
    total, accumulate = pn.ones(2), pn.fuse(lambda total, x: (total + x, total.sum()))
    snapshot = total.copy()
    (before,) = run(lambda x: accumulate.update([total], x))(pn.ones(2))
    assert (total.tolist(), before.item(), snapshot.tolist()) == ([2, 2], 2, [1, 1])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: scaled(x, "2"), DTypeError, "not str; pass it by name"),
        (lambda x: scaled(x, 2, power=[1]), DTypeError, "hashable"),
        (lambda x: pn.fuse(lambda y: x + y)(1.0), TraceError, "pass it as an operand"),
        (lambda x: pn.fuse(lambda y: {"y": y})(x), DTypeError, "a tensor or a sequence"),
        (lambda x: pn.fuse(lambda y: y.sum()).update([x]), pn.errors.ShapeError, "shape"),
        (lambda x: scaled.update([x.requires_grad_()], 2), GradientError, "no_grad"),
    ],
)
def test_mistakes_are_named(cpu, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(pn.ones(2))


def test_a_dropout_key_decides_what_attention_drops(cpu):
    x, keys = random(1, 8, 4), pn.randint(0, 2**32, (2, 2), dtype=pn.uint32)
    first, again, other = (
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, dropout_key=keys[at]).tolist() for at in (0, 0, 1)
    )
    assert first == again != other


def test_settings_that_only_look_equal_are_told_apart_and_float64_is_not_rounded(cpu):
    times = pn.fuse(lambda x, *, factor: x * factor)
    assert [times(pn.arange(2), factor=each).dtype for each in (1, 1.0)] == [pn.int64, pn.float32]
    assert pn.fuse(pn.multiply)(pn.ones((), dtype=pn.float64), 0.1).item() == 0.1


def test_the_form_of_the_result_may_not_change(cpu):
    either = pn.fuse(lambda x, *, both: (x, x) if both else x)
    either(1.0, both=True)
    with pytest.raises(DTypeError, match="now a tensor, and now a sequence"):
        either(1.0, both=False)
