"""Training, eager and compiled, follows the CPU's."""

import copy
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import portanet as pn

DEVICE = "portanet"


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="portanet", **options)


def trained(model, inputs, device, optimizer=torch.optim.Adam, wrap=lambda model: model, **settings):
    """Its state after a few steps."""
    model = copy.deepcopy(model).to(device)
    forward, optimizer = wrap(model), optimizer(model.parameters(), **{"lr": 0.01} | settings)
    for _ in range(3):
        optimizer.zero_grad()
        out = forward(inputs.to(device))
        out = out[0] if isinstance(out, tuple) else out
        F.cross_entropy(out.flatten(1), torch.arange(len(out), device=device) % 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return {name: each.cpu() for name, each in model.state_dict().items()}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, {}) for name in ("Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")],
        *[
            (name, settings | form)
            for form in ({"foreach": False}, {"foreach": True}, {"fused": True})
            for name, settings in (
                ("Adam", {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
                ("AdamW", {}),
                ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
                ("Adagrad", {"lr_decay": 0.1}),
            )
        ],
    ],
    ids=str,
)
def test_optimizers(name, settings):
    given, optimizer = (mlp(), torch.randn(6, 4)), getattr(torch.optim, name)
    assert_close(trained(*given, DEVICE, optimizer, **settings), trained(*given, "cpu", optimizer, **settings))


@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_an_optimizers_step_is_about_one_kernel_a_parameter_and_is_traced_once(form, monkeypatch):
    parameters = [torch.ones(length, 9, device=DEVICE, requires_grad=True) for length in (30, 40, 50)]
    optimizer = torch.optim.AdamW(parameters, **{form: True})
    for step in range(3):
        sum((each * each).sum() for each in parameters).backward()
        optimizer.param_groups[0]["lr"] /= 2
        if step == 2:
            monkeypatch.delattr(pn, "fuse")
        with pn.profile() as profile:
            optimizer.step()
            torch.portanet.synchronize()
    # The fused form also counts each parameter's steps on the device, in kernels of one element.
    assert len(profile.kernels) <= len(parameters) * (1 if form == "foreach" else 2)


MODELS = {
    "cnn": (
        lambda: nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)),
        lambda: torch.randn(4, 2, 6, 6),
    ),
    "transformer": (
        lambda: nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8, 0), nn.RMSNorm(8)),
        lambda: torch.randint(9, (5, 3)),
    ),
    "lstm": (lambda: nn.LSTM(3, 4, bidirectional=True), lambda: torch.randn(4, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4), lambda: torch.randn(4, 2, 3)),
}


@pytest.mark.parametrize(
    ("name", "is_compiled"), [*[(name, False) for name in MODELS], ("cnn", True), ("transformer", True)]
)
def test_models(name, is_compiled):
    given, wrap = [make() for make in MODELS[name]], {"wrap": compiled} if is_compiled else {}
    assert_close(
        trained(*given, DEVICE, torch.optim.SGD, lr=0.5, **wrap), trained(*given, "cpu", torch.optim.SGD, lr=0.5)
    )


def test_an_encoder_runs_in_inference_mode_with_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.inference_mode():
        assert_close(encoder.to(DEVICE)(x.to(DEVICE), src_key_padding_mask=padding.to(DEVICE)).cpu(), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_with_a_scaler_skips_an_overflow_and_then_learns(fused):
    model, x = mlp().to(DEVICE), torch.randn(16, 4, device=DEVICE)
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.05, fused=fused), torch.amp.GradScaler(DEVICE, 2.0**22)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = F.cross_entropy(logits := model(x), (x[:, 0] > 0).long())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert losses[1] == losses[0] > 2 * losses[-1]
    assert scaler.get_scale() < 2.0**22


def test_attention_drops_the_same_scores_in_both_passes():
    q, k = torch.randn(2, 1, 2, 8, 8, device=DEVICE)
    v = torch.eye(8, device=DEVICE).expand(1, 2, 8, 8).clone().requires_grad_()
    weights = F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    weights.backward(v.detach())
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert_close(v.grad.cpu(), weights.mT.cpu())


def test_a_checkpoint_draws_the_same_mask_again():
    x = torch.ones(100, device=DEVICE, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_second_derivatives_pass_through_the_fused_ops():
    def penalty_gradient(x):
        pooled = F.rms_norm(F.max_pool2d(x.requires_grad_(), 2), (3,))
        out = F.scaled_dot_product_attention(pooled[0], pooled[0], pooled[0])[0]
        loss = F.cross_entropy(out, torch.arange(3, device=x.device))
        (torch.autograd.grad(loss, x, create_graph=True)[0] ** 2).sum().backward()
        return x.grad.cpu()

    x = torch.randn(1, 1, 6, 6)
    assert_close(penalty_gradient(x.to(DEVICE)), penalty_gradient(x))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_may_pin_memory(workers):
    loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True, num_workers=workers)
    assert [batch.to(DEVICE, non_blocking=True).sum().to("cpu", non_blocking=True) for batch in loader] == [1, 5]


def test_a_compiled_function_writes_through_views_and_returns_aliases():
    def function(x, y):
        x[1:].mul_(2)
        z = x + y
        return z, z[1:], y[:1]

    x, y = torch.ones(3, device=DEVICE), torch.ones(3, device=DEVICE)
    z, tail, head = compiled(function)(x, y)
    tail.zero_(), head.zero_()
    assert [each.tolist() for each in (x, y, z)] == [[1, 2, 2], [0, 1, 1], [2, 0, 0]]


def test_a_compiled_function_is_fused_and_draws_anew():
    function, x = compiled(lambda x: F.dropout(x.sin() * 2 + 1).relu()), torch.ones(64, device=DEVICE)
    first = function(x)
    with pn.profile() as profile:
        second = function(x)
    assert len(profile.kernels) == 2  # the other prepares the random key
    assert not torch.equal(first, second)


def test_a_graph_that_cannot_be_fused_says_so():
    with pytest.warns(pn.PortanetWarning, match="op by op: it takes a tensor that is on the CPU"):
        assert compiled(lambda x, at: x[at] + 1)(torch.arange(3, device=DEVICE), torch.tensor([2])).tolist() == [3]


def test_a_setting_for_another_backend_is_refused():
    with pytest.raises(Exception, match="takes no mode"):
        compiled(torch.sin, mode="max-autotune")(torch.ones(1, device=DEVICE))


def test_moving_a_model_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    tied = model[1].weight = model[0].weight
    for device in DEVICE, "cpu":
        assert model.to(device)[0].weight is model[1].weight is tied
        assert tied.device.type == device


def test_torch_func_passes_through_the_fused_ops():
    def derivatives(x):
        def function(x):
            x = F.layer_norm(F.max_pool2d(x, 2), (3,))
            return F.scaled_dot_product_attention(x, x, x).pow(3).sum()

        found = torch.func.jvp(function, (x[0],), (x[1],))[1], torch.func.vmap(torch.func.grad(function))(x)
        return [each.cpu() for each in found]

    x = torch.randn(2, 1, 6, 6)
    assert_close(derivatives(x.to(DEVICE)), derivatives(x), rtol=1e-4, atol=1e-4)


def test_weight_norm_trains():
    given = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), torch.randn(4, 2, 3)
    assert_close(trained(*given, DEVICE, torch.optim.SGD, lr=1), trained(*given, "cpu", torch.optim.SGD, lr=1))


def test_threads_see_their_own_deferred_ops():
    def count(_):
        x, seen = torch.zeros(2, device=DEVICE), []
        for _ in range(100):
            torch._foreach_add_([x], 1.0)
            seen.append(torch._foreach_mul([x], 1.0)[0][0].item())
        return seen

    interval = sys.getswitchinterval()
    try:
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(count, range(2))) == [list(range(1, 101))] * 2
    finally:
        sys.setswitchinterval(interval)


def test_a_draw_on_the_cpu_is_not_frozen_into_a_compiled_graph():
    function, x = compiled(lambda x: x + torch.randn(2).to(x.device)), torch.ones(2, device=DEVICE)
    with pytest.warns(pn.PortanetWarning, match="draws random numbers on the CPU"):
        assert not torch.equal(function(x), function(x))


def test_a_graph_may_break_and_take_a_float_that_changes():
    function, x = compiled(lambda x, factor: x[x > 0].sum() * factor), torch.tensor([-1.0, 1.0], device=DEVICE)
    assert [function(x, factor).item() for factor in (0.5, 1.5, 2.5)] == [0.5, 1.5, 2.5]


def test_a_compiled_checkpoint_keeps_its_mask():
    x = torch.ones(100, device=DEVICE, requires_grad=True)
    y = compiled(lambda x: checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False))(x)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


@pytest.fixture
def opencl():
    runtime = getattr(pn.asarray(0).device.engine, "runtime", None)
    return runtime or pytest.skip("only OpenCL has these kernels")


@pytest.mark.parametrize(
    ("function", "shape", "family", "most"),
    [
        (lambda x: F.scaled_dot_product_attention(x, x, x), (2, 2, 32, 16), "attention", 8),
        (lambda x: F.conv2d(x, x[:, :, :2, :3]), (16, 16, 8, 8), "contraction", 16),
        (lambda x: F.conv2d(x, x[:, :, :3, :3]), (16, 16, 8, 8), "winograd|contraction", 16),  # a CPU's, or a GPU's
        (lambda x: F.layer_norm(x, (32,)), (8, 32), "row", 3),  # the backward pass finds the statistics again
        (lambda x: F.cross_entropy(x, torch.tensor([1, 0]).to(DEVICE)), (2, 32), "row", 6),
    ],
    ids=["attention", "convolution", "3x3", "layer_norm", "cross_entropy"],
)
def test_opencl_runs_both_passes_on_its_fused_kernels(opencl, function, shape, family, most):
    x = torch.randn(shape).to(DEVICE).requires_grad_()
    with pn.profile() as forward:
        y = function(x)
    with pn.profile() as backward:
        y.backward(y.detach())
    assert all(any(re.search(family, kernel.name) for kernel in each.kernels) for each in (forward, backward))
    assert len(forward.kernels) + len(backward.kernels) <= most


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_opencl_builds_no_kernel_for_later_lengths(opencl, is_compiled):
    layer = nn.Linear(32, 32).to(DEVICE)

    def attend(x):
        heads = layer(x).view(2, -1, 2, 16).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads)

    function, built = compiled(attend) if is_compiled else attend, []
    for length in 40, 33, 50, 64, 37, 100:
        out = function(torch.randn(2, length, 32).to(DEVICE))
        out.backward(out.detach())
        built.append(opencl.kernels_built)
    assert len(set(built[2:])) == 1
