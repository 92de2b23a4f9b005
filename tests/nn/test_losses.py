"""Losses: PyTorch's results, half precision, impossible classes, and the manual's loss for probabilities."""

import math
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet import nn, optim
from portanet.nn import functional as F
from tests.helpers.manual import examples
from tests.helpers.memory import resting_memory
from tests.helpers.parity import assert_function_parity, assert_parity, normal
from tests.helpers.paths import ROOT

SCORES = 3 * normal(6, 4, 2)
CLASSES = np.array([[0, 1], [3, 2], [-100, 1], [2, 2], [1, -100], [0, 3]])
PROBABILITIES = np.random.default_rng(0).random(SCORES.shape, np.float32)
WEIGHT = np.array([0.5, 2, 0, 1.25], np.float32)
LOSSES = {
    "mse": ("MSELoss", PROBABILITIES, {}),
    "l1": ("L1Loss", PROBABILITIES, {}),
    "huber": ("HuberLoss", PROBABILITIES, {"delta": 1.5}),
    "smooth l1": ("SmoothL1Loss", PROBABILITIES, {"beta": 1.5}),
    "smooth l1 without a parabola": ("SmoothL1Loss", PROBABILITIES, {"beta": 0.0}),
    "divergence": ("KLDivLoss", PROBABILITIES, {}),
    "binary": ("BCEWithLogitsLoss", PROBABILITIES, {}),
    "weighted binary": ("BCEWithLogitsLoss", PROBABILITIES, {"weight": WEIGHT[:, None], "pos_weight": WEIGHT[:2]}),
    "nll": ("NLLLoss", CLASSES, {}),
    "weighted nll": ("NLLLoss", CLASSES % 4, {"weight": WEIGHT, "ignore_index": 1}),
    "indices": ("CrossEntropyLoss", CLASSES, {}),
    "weighted indices": ("CrossEntropyLoss", CLASSES % 4, {"weight": WEIGHT, "ignore_index": 1}),
    "smoothed indices": ("CrossEntropyLoss", CLASSES, {"label_smoothing": 0.1}),
    "weighted, smoothed indices": ("CrossEntropyLoss", CLASSES, {"weight": WEIGHT, "label_smoothing": 0.1}),
    "probabilities": ("CrossEntropyLoss", PROBABILITIES, {}),
    "weighted, smoothed probabilities": ("CrossEntropyLoss", PROBABILITIES, {"weight": WEIGHT, "label_smoothing": 0.1}),
}
ALL_BUT_NLL = [F.mse_loss, F.l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits, F.cross_entropy]


def after_a_layer(library_nn, asarray, name, options):
    class Model(library_nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = library_nn.Linear(2, 2)
            given = {key: asarray(each) if isinstance(each, np.ndarray) else each for key, each in options.items()}
            self.loss = getattr(library_nn, name)(**given)

        def forward(self, x, target):
            return self.loss(self.layer(x), target)

    return Model()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", LOSSES)
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")  # PyTorch's, of KLDivLoss
def test_a_loss_is_pytorchs(cpu, run, torch, case, reduction):
    name, target, options = LOSSES[case]

    def build(library_nn):
        asarray = pn.asarray if library_nn is nn else torch.tensor
        return after_a_layer(library_nn, asarray, name, options | {"reduction": reduction})

    assert_parity(build, SCORES, target, run=run)
    assert repr(build(nn)) == repr(build(torch.nn))


@pytest.mark.parametrize("loss", [*ALL_BUT_NLL, F.nll_loss])
def test_a_summed_half_precision_loss_does_not_overflow(each_engine, loss):
    x = pn.full((40_000, 2), -8.0, dtype=pn.float16, requires_grad=True)
    target = pn.zeros(40_000, dtype=pn.int64) if loss is F.nll_loss else pn.full(x.shape, 4.0, dtype=pn.float16)
    with pn.use_precision(pn.Precision(compute=pn.float16, stable=pn.float16)):
        summed = loss(x, target, reduction="sum")
    one_row = loss(x[:1].astype(pn.float32), target[:1], reduction="sum")
    assert summed.dtype is pn.float32
    assert summed.item() == pytest.approx(40_000 * one_row.item(), rel=1e-4)
    assert summed.item() > pn.finfo(pn.float16).max
    summed.backward()
    assert x.grad.dtype is pn.float16
    assert np.isfinite(x.grad.numpy()).all()


@pytest.mark.parametrize("loss", ALL_BUT_NLL)
def test_a_loss_follows_the_stable_slot(cpu, loss):
    with pn.use_precision(pn.Precision(stable=pn.float64)):
        assert loss(pn.ones((2, 3)), pn.ones((2, 3))).dtype is pn.float64


@pytest.mark.parametrize("loss", ALL_BUT_NLL)
def test_no_wide_copy_is_kept_for_the_backward_pass(cpu, loss):
    x = pn.ones((64, 1024), dtype=pn.float16, requires_grad=True)
    target = pn.ones(x.shape, dtype=pn.float16)
    before = resting_memory()
    value = loss(x, target)
    assert value.requires_grad
    assert pn.memory_stats().in_use - before < x.size / 8


@pytest.mark.parametrize("target", [[1], [[0.0, 1.0, 0.0]]], ids=["index", "probabilities"])
def test_a_class_that_is_ruled_out_costs_nothing(each_engine, run, target):
    logits = pn.asarray([[-math.inf, 1e4, 1e4]])
    loss, gradient = run(pn.value_and_grad(F.cross_entropy))(logits, pn.asarray(target))
    assert loss.item() == pytest.approx(math.log(2))
    assert_allclose(gradient.numpy(), [[0, -0.5, 0.5]], atol=1e-6)


def test_certain_answers_have_finite_binary_losses(each_engine, run):
    logits, target = pn.asarray([math.inf, -math.inf, 200, -200]), pn.asarray([1.0, 0, 0, 1])
    loss = partial(F.binary_cross_entropy_with_logits, reduction="sum")
    value, gradient = run(pn.value_and_grad(loss))(logits, target)
    assert value.item() == 400
    assert gradient.tolist() == [0, 0, 1, -1]


@pytest.mark.parametrize("loss", [F.nll_loss, F.cross_entropy, partial(F.cross_entropy, label_smoothing=0.1)])
def test_an_ignored_row_does_not_count_whatever_it_holds(cpu, run, loss):
    x = pn.asarray([[math.nan, math.inf], [-1.0, -2.0]])
    value, gradient = run(pn.value_and_grad(loss))(x, pn.asarray([-100, 1]))
    alone, its_gradient = pn.value_and_grad(loss)(x[1:], pn.asarray([1]))
    assert value.item() == pytest.approx(alone.item())
    assert_allclose(gradient.numpy(), [[0, 0], *its_gradient.numpy()], rtol=1e-6)
    value, gradient = run(pn.value_and_grad(loss))(x, pn.asarray([-100, -100]))
    assert math.isnan(value.item())
    assert_array_equal(gradient.numpy(), 0)


def test_many_rows_of_few_classes_have_the_losses_of_their_halves(cpu):
    x, target, weight = pn.randn((70_000, 4)), pn.randint(0, 4, (70_000,)), pn.rand(4)
    loss = partial(F.nll_loss, weight=weight, ignore_index=2, reduction="none")
    assert_array_equal(
        loss(x, target), pn.concat([loss(x[:35_000], target[:35_000]), loss(x[35_000:], target[35_000:])])
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_bad_class_is_found_under_every_reduction(cpu, run, reduction):
    with pytest.raises(IndexError, match="nll_loss: the target -1 is not one of the 2 classes"):
        run(partial(F.nll_loss, reduction=reduction))(pn.ones((2, 2)), pn.asarray([0, -1])).numpy()


def test_a_weight_that_needs_a_gradient_is_refused(cpu, run):
    weight = pn.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"weight\.detach"):
        run(F.cross_entropy)(pn.ones((1, 3)), pn.asarray([0]), weight)


def test_a_layer_refuses_a_bad_reduction_when_it_is_built():
    with pytest.raises(ValueError, match="L1Loss: 'average' is not a reduction"):
        nn.L1Loss(reduction="average")


@pytest.fixture
def probability_loss(cpu):
    namespace = {}
    for example in examples(ROOT / "docs" / "losses.md"):
        exec(example, namespace)
    return namespace["probability_loss"]


def test_the_loss_of_probabilities_is_that_of_their_logits(probability_loss, run):
    logits, target = pn.asarray(SCORES[..., 0]), pn.asarray(CLASSES[:, 0])
    ours = run(pn.value_and_grad(lambda x: probability_loss(F.softmax(x), target)))(logits)
    for found, expected in zip(ours, pn.value_and_grad(F.cross_entropy)(logits, target), strict=True):
        assert_allclose(found.numpy(), expected.numpy(), atol=1e-6)


@pytest.mark.parametrize(("dtype", "cost"), [(pn.float32, 87.3), (pn.bfloat16, 87.3), (pn.float16, 9.7)], ids=str)
def test_a_probability_may_underflow_to_zero(probability_loss, run, dtype, cost):
    logits = pn.asarray([[0, -200, -9.5]], dtype=dtype)
    assert F.softmax(logits)[0, 1].item() == 0
    bare = pn.grad(lambda x: F.nll_loss(pn.log(F.softmax(x)), pn.asarray([0])))(logits)
    assert np.isnan(bare.numpy()).any()
    floored = run(pn.value_and_grad(lambda x, target: probability_loss(F.softmax(x), target)))
    for target, expected, derivatives in [(0, 0, [0, 0, 0]), (1, cost, [0, 0, 0]), (2, 9.5, [1, 0, -1])]:
        loss, gradient = floored(logits, pn.asarray([target]))
        assert loss.item() == pytest.approx(expected, abs=0.05)
        assert_allclose(gradient.numpy(), [derivatives], atol=0.01)


def test_only_the_right_loss_mends_the_confident_mistakes_of_a_model_that_ends_in_softmax(probability_loss):
    def accuracy_after(loss):
        model = nn.Sequential(nn.Linear(10, 10, bias=False), nn.Softmax(dim=1))
        opt, x, target = optim.SGD(model.parameters(), lr=5), pn.eye(10), pn.arange(10)
        model.load_state_dict({"0.weight": 10 * pn.roll(x, 1, axis=0)})
        for _ in range(30):
            opt.zero_grad()
            loss(model(x), target).backward()
            opt.step()
        return (model(x).argmax(1) == target).mean().item()

    assert (accuracy_after(probability_loss), accuracy_after(F.cross_entropy)) == (1, 0)


@pytest.mark.parametrize("ignored", [0, 1])
def test_an_ignored_class_does_not_count_toward_the_mean(cpu, ignored):
    targets = pn.asarray([ignored, 2, 2, 2])
    assert F.nll_loss(pn.full((4, 3), -2.0), targets, ignore_index=ignored).item() == 2


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_binary_cross_entropy_is_pytorchs(cpu, torch, reduction):
    def build(library_nn):
        return library_nn.BCELoss((pn if library_nn is nn else torch).asarray(WEIGHT[:, None]), reduction=reduction)

    assert_parity(build, PROBABILITIES, PROBABILITIES[::-1])


def test_a_certain_prediction_costs_at_most_100_and_has_pytorchs_gradient(cpu, torch):
    def results(library):
        x = library.asarray([0.0, 0, 1, 1], requires_grad=True)
        losses = library.nn.functional.binary_cross_entropy(x, library.asarray([0.0, 1, 0, 1]), reduction="none")
        losses.sum().backward()
        return losses.tolist(), x.grad.tolist()

    assert_allclose(results(pn), results(torch), rtol=1e-6)


def test_logits_in_the_place_of_probabilities_are_named(cpu, run):
    with pytest.raises(ValueError, match="for logits, use binary_cross_entropy_with_logits"):
        run(F.binary_cross_entropy)(pn.asarray(SCORES), pn.asarray(PROBABILITIES)).item()


def test_a_divergence_from_logarithms_by_batch_is_pytorchs(cpu, torch):
    assert_function_parity("kl_div", SCORES, np.log(PROBABILITIES), reduction="batchmean", log_target=True)


def test_a_class_that_both_distributions_rule_out_adds_no_divergence(cpu):
    x, target = (pn.asarray(each, requires_grad=True) for each in ([0, -math.inf], [1.0, 0]))
    loss = F.kl_div(x, target, reduction="sum")
    loss.backward()
    assert (loss.item(), x.grad.tolist(), target.grad.tolist()) == (0, [-1, 0], [1, 0])
