"""Views, writes, copies and errors behave as on the CPU."""

import copy
import io
import os
import pickle
import random
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import portanet as pn

DEVICE = "portanet"


def random_view(x, rng):
    axis = rng.randrange(x.ndim) if x.ndim else 0
    if not x.ndim or not x.numel():
        return x[None]
    start = rng.randrange(x.shape[axis])
    return rng.choice(
        [
            lambda: x.transpose(0, axis),
            lambda: x.select(axis, start),
            lambda: x[(slice(None),) * axis + (slice(start, None, rng.randint(1, 3)),)],
            lambda: x.reshape(-1),
            lambda: x.unsqueeze(axis),
            lambda: x.diagonal() if x.ndim > 1 else x,
            lambda: x.unfold(axis, 2, 2) if x.shape[axis] > 1 else x,
        ]
    )()


@pytest.mark.parametrize("seed", range(40))
def test_writes_through_any_chain_of_views_reach_every_alias(seed):
    def run(device):
        rng = random.Random(seed)
        views = [torch.arange(120.0).view(4, 5, 6).to(device)]
        for _ in range(12):
            views.append(view := random_view(rng.choice(views), rng))
            rng.choice([lambda x: x.add_(1), lambda x: x.fill_(7), lambda x: x.copy_(x * 2), lambda x: x])(view)
        return [(each.cpu(), each.stride(), each.storage_offset()) for each in views]

    assert_close(run(DEVICE), run("cpu"), rtol=0, atol=0)


def test_copies_do_not_alias():
    x = torch.zeros(4, device=DEVICE)
    copies = x.clone(), copy.deepcopy(x), torch.empty_like(x).copy_(x), x + 0, pickle.loads(pickle.dumps(x))
    x += 1
    copies[0][0] = 5
    assert [each.tolist() for each in (x, *copies)] == [[1] * 4, [5, 0, 0, 0], *[[0] * 4] * 4]


def test_a_cloned_slice_lets_its_source_go():
    before = torch.portanet.memory_allocated()
    row = torch.ones(1000, 1000, device=DEVICE).cumsum(0)[3].clone()
    assert torch.portanet.memory_allocated() - before < 100_000
    assert row[0] == 4


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.bfloat16, torch.int64])
def test_a_view_as_another_dtype_shares_the_bytes(dtype):
    def run(device):
        x = torch.arange(8.0).to(device)
        x.view(dtype)[1:3] = 1
        x[-1] = 3
        return x.cpu(), x.view(dtype).cpu()

    assert_close(run(DEVICE), run("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16])
def test_arithmetic_promotes_as_on_the_cpu(dtype):
    def run(device):
        x, other = torch.tensor([0, 1, 3]).to(device, dtype), torch.tensor([2, 2, 2], dtype=torch.int32, device=device)
        made = x + x, x * 2, x * 0.5, x / other, x // other, x > 0.5, x.sum(), x.max(), x + torch.tensor(2), x.cumsum(0)
        return [each.cpu() for each in (*made, torch.where(x == 1, x, 2), torch.cat([x, other]), x.clone().mul_(x))]

    assert_close(run(DEVICE), run("cpu"))


def test_out_is_resized_and_written():
    x, out = torch.arange(3.0, device=DEVICE), torch.empty(0, device=DEVICE)
    assert torch.add(x, x, out=out) is out
    assert out.resize_(5)[:3].tolist() == [0, 2, 4]


def test_saving_keeps_ties_and_loads_anywhere():
    x, file = torch.arange(6.0, device=DEVICE), io.BytesIO()
    torch.save({"whole": x, "part": x[2:], "flag": x > 2}, file)
    for location, kind in (None, DEVICE), ("cpu", "cpu"):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        loaded["part"].zero_()
        assert loaded["whole"].device.type == kind
        assert (loaded["whole"].tolist(), loaded["flag"].sum().item()) == ([0, 1, 0, 0, 0, 0], 3)


def test_seeding_repeats_draws_and_their_distributions_are_right():
    def draws():
        empty = torch.empty(20_000, device=DEVICE)
        return [
            torch.rand_like(empty),
            torch.randn_like(empty),
            torch.randint_like(empty, 10),
            torch.bernoulli(torch.full_like(empty, 0.25)),
            empty.clone().exponential_(2),
            empty.clone().geometric_(0.5),
            empty.clone().log_normal_(0, 0.25),
            torch.nn.functional.dropout(torch.ones_like(empty), 0.2),
            torch.multinomial(torch.tensor([1.0, 3.0], device=DEVICE), len(empty), replacement=True).float(),
            torch.nn.init.trunc_normal_(empty.clone(), a=0, b=9),
        ]

    torch.manual_seed(0)
    first, second = draws(), draws()
    torch.manual_seed(0)
    assert all(map(torch.equal, first, draws()))
    assert not any(map(torch.equal, first, second))
    means = [0.5, 0.0, 4.5, 0.25, 0.5, 2.0, 1.032, 1.0, 0.75, 0.798]
    deviations = [0.289, 1.0, 2.872, 0.433, 0.5, 1.414, 0.262, 0.5, 0.433, 0.603]
    assert_close([each.mean().item() for each in first], means, rtol=0.02, atol=0.02)
    assert_close([each.std().item() for each in first], deviations, rtol=0.04, atol=0)
    assert sorted(torch.randperm(50, device=DEVICE).tolist()) == list(range(50))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x + torch.ones(3), RuntimeError, "same device"),
        (lambda x: x + x[:2], RuntimeError, "broadcast|size"),
        (lambda x: x.long().add_(0.5), RuntimeError, "can't be cast"),
        (lambda x: x.expand(2, 3).add_(1), RuntimeError, "clone"),
        (lambda x: x.to(torch.complex64), TypeError, "complex64"),
        (lambda x: x.to("portanet:1"), RuntimeError, "no portanet device"),
        (lambda x: x.normal_(generator=torch.Generator()), RuntimeError, "manual_seed"),
        (lambda x: x[torch.tensor([3])].cpu(), IndexError, "3"),
        (lambda x: x.gather(0, torch.tensor([-1], device=DEVICE)).cpu(), IndexError, "index"),
        (lambda x: torch.linalg.svd(x[None]), NotImplementedError, "svd.*PORTANET_TORCH_FALLBACK"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(torch.ones(3, device=DEVICE))


def test_the_fallback_runs_on_the_cpu_and_warns_once(monkeypatch):
    monkeypatch.setenv("PORTANET_TORCH_FALLBACK", "1")
    x = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
    with pytest.warns(pn.PortanetWarning, match="linalg_qr, so it runs on the CPU") as warned:
        found = [torch.linalg.qr(x.to(DEVICE)).R for _ in range(2)]
    assert len(warned) == 1
    assert found[1].device.type == DEVICE
    assert_close(found[1].cpu(), torch.linalg.qr(x).R)


def test_another_version_of_pytorch_that_fails_is_named():
    script = "import torch; torch.__version__ = '2.9.1'; del torch._C._acc; import portanet_torch"
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    assert "does not work with PyTorch 2.9.1" in failed.stderr
    assert "torch==2.13.*" in failed.stderr


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.long().fill_(123456789.0),
        lambda x: x.bool().fill_(0.5),
        lambda x: x.bool().masked_fill(x < 1, 256),
        lambda x: (x - 128).to(torch.int8).fmod(3),
        lambda x: torch._neg_view(x) + torch._neg_view(x).clone(),
        lambda x: torch.nn.functional.embedding(x.long(), x.outer(x), max_norm=1),
    ],
)
def test_corner_cases(compute):
    assert_close(compute(torch.arange(3.0, device=DEVICE)).cpu(), compute(torch.arange(3.0)))


def test_the_default_dtype_is_followed(request):
    x = torch.arange(3, device=DEVICE)
    assert (x / 3).dtype is torch.float32
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert (x / 3).dtype is torch.float64


def test_it_is_pytorchs_accelerator():
    x = torch.ones(1000, device=torch.accelerator.current_accelerator())
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    assert x.device.type == DEVICE
    assert torch.accelerator.max_memory_allocated() >= torch.accelerator.memory_allocated() > 0
