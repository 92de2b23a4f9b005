"""The precision slots choose the types of buffers, with no help from the layer."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import portanet as pn
from portanet import nn, optim
from portanet.nn import functional as F

f16, bf16, f32, f64 = pn.float16, pn.bfloat16, pn.float32, pn.float64


class Custom(nn.Module):
    """A layer that names no dtype."""

    def __init__(self, forward):
        self.weight = nn.Parameter(pn.ones((2, 2)))
        self.function = forward

    def forward(self, x):
        return self.function(x, self.weight)


def built(precision, forward):
    with pn.use_precision(precision):
        return Custom(forward)


@pytest.mark.parametrize(
    ("precision", "param", "output", "loss", "state"),
    [
        ("f32", f32, f32, f32, f32),
        ("mixed_f16", f32, f16, f32, f32),
        ("mixed_bf16", f32, bf16, f32, f32),
        ("f64", f64, f64, f64, f64),
        (pn.Precision(optimizer=f64), f32, f32, f32, f64),
        (pn.Precision(param="bfloat16", compute="float16"), bf16, f16, f32, f32),
        (pn.Precision(compute=f16, stable=f16), f32, f16, f32, f32),
        (pn.Precision(stable=f64), f32, f32, f64, f32),
    ],
)
def test_slots_choose_the_dtypes_of_a_step(cpu, run, precision, param, output, loss, state):
    with pn.use_precision(precision):
        model, criterion = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.LogSoftmax()), nn.CrossEntropyLoss()
    opt, weight = optim.Adam(model.parameters(), lr=0.1), model[0].weight

    @run
    def step(x, y):
        out = model(x)
        value = criterion(out, y)
        value.backward()
        opt.step()
        return out.dtype, value.dtype

    assert step(pn.ones((2, 3)), pn.asarray([0, 1])) == (output, loss)
    assert (weight.dtype, weight.grad.dtype) == (param, param)
    assert (opt.state[weight]["exp_avg"].dtype, opt.state[weight]["exp_avg_sq"].dtype) == (state, state)


@pytest.mark.parametrize(("precision", "dtype"), [("mixed_f16", f16), ("mixed_bf16", bf16)])
def test_operands_and_results_are_rounded_to_the_compute_slot(engine, run, precision, dtype):
    x, weight = np.random.default_rng(0).uniform(1, 2, (2, 2, 2)).astype(np.float32)
    model = built(precision, pn.matmul)
    model.load_state_dict({"weight": weight})

    def rounded(array):
        return array.astype(dtype.numpy).astype(np.float32)

    assert run(model)(pn.asarray(x)).tolist() == rounded(rounded(x) @ rounded(weight)).tolist()


@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        pytest.param(lambda x, w: x @ x, f16, id="matmul operands"),
        pytest.param(lambda x, w: w * 2, f16, id="a parameter"),
        pytest.param(lambda x, w: w.T, f16, id="a parameter's view"),
        pytest.param(lambda x, w: w[0], f16, id="a parameter's row"),
        pytest.param(lambda x, w: x * w, f32, id="promotion"),
        pytest.param(lambda x, w: w.astype(f32) * 2, f32, id="astype holds"),
        pytest.param(lambda x, w: pn.exp((x @ w).astype(f32)), f32, id="astype of a result holds"),
        pytest.param(lambda x, w: x.astype(f64) @ w, f64, id="float64 is not narrowed"),
        pytest.param(lambda x, w: pn.stable(x @ w), f32, id="stable"),
        pytest.param(lambda x, w: F.softmax(x @ w), f16, id="softmax"),
        pytest.param(lambda x, w: F.mse_loss(x @ w, x @ w), f32, id="a loss"),
        pytest.param(lambda x, w: x.astype(pn.int32) @ x.astype(pn.int32), pn.int32, id="integers"),
    ],
)
def test_what_the_compute_slot_governs(cpu, run, forward, dtype):
    assert run(built("mixed_f16", forward))(pn.ones((2, 2))).dtype is dtype


def test_astype_reads_the_parameter_at_its_stored_precision(cpu, run):
    model = built("mixed_f16", lambda x, w: w.astype(f32))
    model.load_state_dict({"weight": np.full((2, 2), 1 + 2**-20)})
    assert run(model)(None)[0, 0].item() == 1 + 2**-20


def test_slots_end_with_the_forward(cpu):
    model = built("mixed_f16", lambda x, w: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(None)
    assert (model.weight @ model.weight).dtype is f32


def test_a_submodule_keeps_its_own_profile(cpu, run):
    with pn.use_precision("mixed_f16"):
        with pn.use_precision("f32"):
            head = nn.Linear(2, 2)
        model = nn.Sequential(nn.Linear(2, 2), head)
    assert (model.precision.compute, head.precision) == (f16, pn.Precision())
    assert run(model)(pn.ones((1, 2))).dtype is f32


def test_f64_is_double_throughout(engine, run):
    weight = built("f64", None).weight
    weight.grad = pn.asarray(np.full((2, 2), 1e-3))
    run(optim.Adam([weight], lr=1e-10, eps=0).step)()
    assert_allclose(1 - weight.numpy(), 1e-10, rtol=1e-5)


def test_the_profile_is_read_only_and_survives_copies(cpu):
    model = built("mixed_bf16", pn.matmul)
    with pytest.raises(AttributeError):
        model.precision = pn.Precision()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.precision == twin.weight.precision == pn.Precision(compute=bf16)


def test_calling_inside_another_profile_warns(cpu):
    model = built("f32", pn.matmul)
    with pn.use_precision("f32"):
        model(pn.ones((2, 2)))
    with pn.use_precision("mixed_f16"), pytest.warns(pn.PortanetWarning, match="no effect on calling Custom"):
        assert model(pn.ones((2, 2))).dtype is f32


def test_bad_profiles_raise():
    with pytest.raises(ValueError, match=r"'half' is not a precision.*mixed_f16"):
        pn.use_precision("half")
    with pytest.raises(TypeError, match="the compute slot cannot be int8"):
        pn.Precision(compute=pn.int8)
