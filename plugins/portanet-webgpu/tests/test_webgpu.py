"""What is particular to this engine. `portanet conform webgpu` checks every op on it."""

import ast
import gc
import json
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import wgpu
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
import portanet_webgpu
from portanet import nn
from portanet.errors import ArgumentError, DTypeError, EngineError, OutOfMemoryError
from portanet.nn import functional as F
from portanet_webgpu.adapters import INT64, Limits, find_adapters
from portanet_webgpu.engine import WebGpuEngine


@pytest.fixture(autouse=True)
def on_webgpu():
    with pn.use_engine("webgpu"):
        yield


def adapter():
    return next(each for each in find_adapters() if INT64 in each.features)


def own_device(**changes):
    """Another device on the same adapter, as the default one."""
    return pn.use_engine(pn.Device("own:0", WebGpuEngine(adapter()._replace(**changes)), resolve=None))


def wgpu_device():
    return pn.zeros(1).device.engine.queue._device


def spy(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, watched := Mock(wraps=getattr(owner, name)))
    return watched


def integers(*shape):
    """Their products and sums are exact."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def command(*arguments, cwd):
    done = subprocess.run([sys.executable, "-m", "portanet", *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_check_of_a_device_finds_every_kernel_right(tmp_path):
    report = command("check", "webgpu", "--seconds", "1", "--json", cwd=tmp_path)
    assert {each["status"] for each in report["results"] if each["part"] == "workout"} == {"ok"}


def test_it_imports_only_public_names():
    sources = [ast.parse(path.read_text("utf-8")) for path in Path(portanet_webgpu.__file__).parent.glob("*.py")]
    imports = [node for source in sources for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    used = {(each.module, name.name) for each in imports for name in each.names if each.module.startswith("portanet.")}
    assert {module for module, _ in used} == {"portanet.engines", "portanet.engines.codegen", "portanet.errors"}
    assert [name for module, name in used if name not in import_module(module).__all__] == []


def training_step():
    pn.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    optimizer, images, labels = pn.optim.Adam(model.parameters(), lr=0.01), pn.rand((5, 1, 4, 4)), pn.arange(5)

    @pn.jit
    def step():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(images), labels)).backward()
        optimizer.step()
        return loss

    return step


def test_a_compiled_step_is_right_and_is_one_submission_with_its_bind_groups_kept(monkeypatch):
    step, device = training_step(), wgpu_device()
    losses = [step().item() for _ in range(12)]
    submit, bind = spy(monkeypatch, device.queue, "submit"), spy(monkeypatch, device, "create_bind_group")
    read = spy(monkeypatch, device.queue, "read_buffer")  # each of which submits a copy
    losses.append(step().item())
    assert (submit.call_count - read.call_count, bind.call_count) == (1, 0)
    with pn.use_engine("cpu"):
        step = training_step()
        assert_allclose(losses, [step().item() for _ in losses], rtol=1e-4)


def test_large_work_starts_at_once_and_small_work_waits_for_more(monkeypatch):
    small, large = pn.arange(3), pn.arange(100_000)
    pn.synchronize()
    submit = spy(monkeypatch, wgpu_device().queue, "submit")
    assert [(x + 1, submit.call_count)[1] for x in (small, small, large)] == [0, 0, 1]


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores Ctrl-C."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize("when", ["before", "after"])
def test_ctrl_c_in_a_submission_loses_nothing_and_repeats_nothing(interruptible, monkeypatch, when):
    total, queue = pn.arange(4) + 1, wgpu_device().queue
    pn.synchronize()
    total += 40
    submit = queue.submit

    def interrupted(commands):
        if when == "before":
            signal.raise_signal(signal.SIGINT)
        submit(commands)
        if when == "after":
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patched:
        patched.setattr(queue, "submit", interrupted)
        with pytest.raises(KeyboardInterrupt):
            total.numpy()
    assert total.tolist() == [41, 42, 43, 44]


def test_bind_groups_keep_no_freed_buffer():
    with own_device():
        queue = (pn.ones(100) + pn.ones(100)).device.engine.queue
        assert queue._bind_groups
        gc.collect()
        pn.empty_cache()
        assert not queue._bind_groups


@pytest.mark.parametrize("dtype", [pn.bool, pn.int8, pn.uint16, pn.float16], ids=str)
def test_a_store_leaves_the_neighbours_in_its_word(dtype):
    expected = (integers(3, 4099) > 0).astype(dtype.numpy)
    x = pn.asarray(expected)
    for target, values in (x, pn.asarray(expected)), (expected, expected.copy()):
        target[:, 1:-1:3] = values[::-1, 2::3]
    assert_array_equal(x.numpy(), expected)
    assert_array_equal(x[1, 1:6].numpy(), expected[1, 1:6])  # which starts and ends within words


def test_groups_beyond_an_axis_of_a_dispatch():
    x = integers(70, 300)
    with own_device(limits=Limits(max_compute_workgroups_per_dimension=10)):
        assert_array_equal((pn.asarray(x) * 2).sum(1).numpy(), 2 * x.sum(1))
        with pytest.raises(EngineError, match="a kernel is too large"):
            pn.ones(101 * 256) + pn.arange(101 * 256)


@pytest.mark.parametrize("concurrent_groups", [1, 64])
def test_every_tile_and_split_of_a_product(concurrent_groups):
    with own_device(limits=Limits()):
        engine = pn.zeros(1).device.engine
        engine._schedule = replace(engine._schedule, concurrent_groups=concurrent_groups)
        for rows, depth, columns in (250, 37, 129), (100, 1100, 250), (5, 33, 60):
            a, b = integers(rows, depth), integers(depth, columns)
            assert_array_equal((pn.asarray(a) @ pn.asarray(b)).numpy(), a @ b)


def test_no_loop_runs_into_the_drivers_limit():
    """Lavapipe ends a shader's loops after 65,535 turns, in silence."""
    count, places = 200_000, np.random.default_rng(0).integers(0, 2, 200_000)
    a = np.random.default_rng(0).integers(-9, 9, (2, count), np.int32)
    assert_array_equal((pn.asarray(a) @ pn.asarray(a).T).numpy(), a @ a.T)
    added = pn.scatter_add(pn.zeros(2, dtype=pn.int32), pn.asarray(places), pn.asarray(a[0]))
    assert_array_equal(added.numpy(), np.bincount(places, a[0]))


def test_indices_of_64_bits(monkeypatch):
    """A kernel that needs them has over a billion points, so small ones are made to use them."""
    monkeypatch.setattr("portanet_webgpu.shader.fits_32_bits", lambda spec: False)
    with own_device():
        loss = training_step()().item()
        x, places = integers(100, 3), pn.arange(100) % 2
        assert pn.scatter_add(pn.zeros(2), places, pn.asarray(x[:, 0])).tolist() == [x[::2, 0].sum(), x[1::2, 0].sum()]
        table = nn.quantize(nn.Linear(32, 3, bias=False), "q4_0")
        assert table(pn.zeros((1, 32))).tolist() == [[0, 0, 0]]
    assert loss == training_step()().item()


def test_fused_arithmetic_rounds_as_its_separate_ops_do():
    def formulas(x, y):
        return pn.stack([(x + y) - y, x * x - x * x, x * 0.0, x + 0.0, (x + 3.0) + 1e8, x * y + x * 3, x / x * 0.0])

    x, y = np.float32([1e-3, np.inf, -0.0, 3e30, 1.1]), np.float32([1e8, 1, 0, -3, -3.0001])
    with pn.use_engine("cpu"):
        expected = formulas(pn.asarray(x), pn.asarray(y)).numpy()
    found = pn.jit(formulas)(pn.asarray(x), pn.asarray(y)).numpy()
    assert_array_equal(found, expected)
    assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_where_they_are_hardest(dtype):
    """Angles of every size beside multiples of π/2, and powers that magnify a logarithm's error most."""
    if dtype is np.float64 and not pn.zeros(1).device.info.float64:
        pytest.skip("this adapter has no float64")
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    angles = np.append(2.0 ** rng.uniform(-1, info.maxexp - 1, 4000), np.arange(1, 4000) * np.pi / 2).astype(dtype)
    for name in "sin", "cos":
        found = getattr(pn, name)(pn.asarray(angles, dtype=dtype)).numpy()
        assert_allclose(found, getattr(np, name)(angles.astype(np.float64)), rtol=4 * info.eps)
    bases = rng.uniform(0.5, 2, 8000).astype(dtype)
    exponents = (rng.uniform(-1, 1, 8000) * (info.maxexp - 4) / np.log2(bases)).astype(dtype)
    found = pn.pow(pn.asarray(bases, dtype=dtype), pn.asarray(exponents, dtype=dtype)).numpy()
    assert_allclose(found, bases.astype(np.float64) ** exponents, rtol=8 * info.eps)
    assert_array_equal(pn.log10(pn.asarray(10.0 ** np.arange(-30, 31), dtype=dtype)).numpy(), np.arange(-30, 31))
    x = rng.uniform(0.99, 1.01, 4000).astype(dtype)  # where two formulas meet
    assert_allclose(pn.erf(pn.asarray(x, dtype=dtype)).numpy(), list(map(math.erf, x)), rtol=4 * info.eps)


def test_every_half_is_read_and_every_tie_is_rounded_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    wide = halves.astype(np.float32)
    assert_array_equal(pn.asarray(halves).astype(pn.float32).numpy(), wide)
    ties = (wide[:0x7BFF] + wide[1:0x7C00]) / 2
    near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    assert_array_equal(pn.asarray(near).astype(pn.float16).numpy(), near.astype(np.float16))


def test_threads_share_a_device():
    def work(number):
        with pn.use_engine("webgpu"):
            return [(pn.full(70, number) + turn).sum().item() for turn in range(30)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[70 * (n + turn) for turn in range(30)] for n in range(4)]


def test_uploads_and_launches_keep_their_order_without_a_read():
    """The pool hands each upload a buffer that a waiting launch has yet to read."""
    for size, turns in (3, 2000), (4000, 200), (5000, 200):
        total = pn.zeros(size, dtype=pn.int32)
        for turn in range(turns):
            total = total + pn.asarray(np.full(size, turn, np.int32))
        assert total.tolist() == [sum(range(turns))] * size


def test_an_adapter_without_int64_says_so():
    device = pn.Device("own:0", WebGpuEngine(adapter()._replace(features=frozenset())), resolve=None)
    assert "lacks shader-int64" in device.problem


def test_the_default_limits_have_eight_bindings_and_no_float64(monkeypatch):
    monkeypatch.setenv("PORTANET_WEBGPU_LIMITS", "default")
    with own_device():
        assert wgpu_device().limits["max-storage-buffers-per-shader-stage"] == 8
        assert pn.jit(sum)([pn.full(3, float(n)) + pn.arange(3) for n in range(20)]).tolist() == [190, 210, 230]
        with pytest.raises(DTypeError, match="no float64"):
            pn.ones(3, dtype=pn.float64)
        with pytest.raises(OutOfMemoryError, match="over the limit of 134,217,728 for one buffer"):
            pn.arange(1 << 25)


def test_a_setting_that_is_not_understood_is_refused(monkeypatch):
    monkeypatch.setenv("PORTANET_WEBGPU_LIMITS", "low")
    with pytest.raises(ArgumentError, match="PORTANET_WEBGPU_LIMITS='low'"):
        find_adapters()


def test_running_out_of_memory_raises_and_the_next_op_works(monkeypatch):
    """Lavapipe never runs out, so wgpu's error is planted."""
    with own_device():
        with monkeypatch.context() as patched:
            device = wgpu_device()
            real = device.create_buffer
            refuse = Mock(side_effect=wgpu.GPUOutOfMemoryError("no room"))
            patched.setattr(
                device, "create_buffer", lambda **given: (refuse if given["size"] > 4096 else real)(**given)
            )
            with pytest.raises(OutOfMemoryError, match="no room for"):
                pn.arange(1 << 20)
        assert pn.arange(1 << 20)[-1].item() == (1 << 20) - 1


@pytest.mark.parametrize("use", [lambda x: x.numpy(), lambda x: (x + 1).numpy(), lambda x: pn.synchronize(x.device)])
def test_a_lost_device_raises(use):
    with own_device():
        x = pn.arange(3) + 1
        wgpu_device().destroy()
        for _ in range(2):
            with pytest.raises(EngineError, match="was lost, with its tensors"):
                use(x)


def test_a_forked_process_is_refused(monkeypatch):
    x = pn.arange(3)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(EngineError, match="forked"):
        x.numpy()
