"""Naming and choosing engines, memory, threads and the profiler."""

import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import portanet as pn
from portanet.engines import DeviceInfo, registry
from portanet.engines.cpu import CpuEngine
from portanet.errors import EngineError, PortanetWarning
from portanet.nn import functional as F
from tests.helpers.memory import resting_memory


class Mock(CpuEngine):
    """NumPy behind any description."""

    def __init__(self, name, **details):
        self.info = DeviceInfo(name=name, **details)

    def describe(self):
        return self.info


class FailsBuilds(Mock):
    def compile(self, specs):
        raise RuntimeError("unknown target CPU")


class ComputesNothing(Mock):
    def compile(self, specs):
        return [replace(kernel, launch=lambda regions, scalars: None) for kernel in super().compile(specs)]


@pytest.fixture
def machine(fresh, monkeypatch):
    """Pretends that these are the machine's OpenCL devices and plugins."""

    def with_devices(*opencl, **others):
        factories = {"cpu": CpuEngine, "opencl": lambda: opencl} | others
        monkeypatch.setattr(registry, "_factories", lambda: factories)

    return with_devices


@pytest.fixture
def workstation(machine):
    machine(
        Mock("Ryzen 9", platform="Portable Computing Language", kind="cpu"),
        Mock("Radeon Graphics", platform="AMD APP", kind="gpu"),
        Mock("Radeon RX 6800", platform="AMD APP", kind="gpu", priority=9),
    )


def default():
    return str(pn.asarray(0).device)


# Naming and choosing


@pytest.mark.parametrize(
    ("name", "canonical"),
    [
        ("cpu", "cpu:0"),
        ("opencl", "opencl:2"),
        ("opencl:1", "opencl:1"),
        ("OpenCL:RYZEN", "opencl:0"),
        ("opencl:portable", "opencl:0"),
        ("opencl:radeon rx", "opencl:2"),
        ("opencl:6800", "opencl:2"),
    ],
)
def test_names(workstation, name, canonical):
    device = pn.asarray(0, device=name).device
    assert str(device) == canonical
    assert device == name
    assert device == canonical
    assert pickle.loads(pickle.dumps(device)) is device
    assert {device: 1}[pn.asarray(0, device=canonical).device] == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuda", "no engine named 'cuda'; choose from cpu, opencl"),
        ("opencl:radeon", r"several devices; choose from opencl:1 \(Radeon Graphics.*opencl:2 \(Radeon RX 6800"),
        ("opencl:9", "fits no device; choose from opencl:0.*opencl:1.*opencl:2"),
        ("opencl:geforce", "fits no device"),
    ],
)
def test_bad_names_list_the_choices(workstation, name, message):
    with pytest.raises(RuntimeError, match=message):
        pn.set_engine(name)
    assert default() == "opencl:2"


def test_a_device_equals_no_other_name(workstation):
    device = pn.asarray(0, device="opencl:1").device
    assert [device == other for other in ("opencl", "cpu", "opencl:radeon", "cuda", 1, None)] == [False] * 6


def test_the_order_of_choosing(workstation, monkeypatch):
    assert default() == "opencl:2"
    monkeypatch.setenv("PORTANET_ENGINE", "opencl:1")
    assert default() == "opencl:1"
    pn.set_engine("opencl:0")
    assert default() == "opencl:0"
    with pn.use_engine("cpu"), ThreadPoolExecutor(1) as other_thread:
        assert (default(), other_thread.submit(default).result()) == ("cpu:0", "opencl:0")
        assert pn.zeros(1, device="opencl:2").device == "opencl:2"
    assert default() == "opencl:0"
    pn.set_engine(None)
    assert default() == "opencl:1"


def test_an_op_runs_where_its_operands_are(workstation):
    assert (pn.ones(2, device="cpu") * 2 + np.ones(2)).device == "cpu"


@pytest.mark.parametrize(
    ("devices", "chosen"),
    [
        ([Mock("a", kind="cpu", priority=99), Mock("b", kind="gpu")], "opencl:1"),
        ([FailsBuilds("a", kind="cpu", priority=1), Mock("b", kind="cpu")], "opencl:1"),
        ([FailsBuilds("a", kind="gpu"), Mock("b", kind="gpu", priority=1)], "opencl:1"),
        ([Mock("a", kind="simulator")], "cpu:0"),
        ([], "cpu:0"),
    ],
)
def test_automatic_choice_takes_the_best_that_works(machine, devices, chosen):
    machine(*devices, plugin=lambda: Mock("never by itself", kind="gpu", priority=99))
    assert default() == chosen


@pytest.mark.parametrize(
    ("devices", "chosen", "reason"),
    [
        ([FailsBuilds("a", kind="gpu"), Mock("b", kind="cpu")], "opencl:1", "unknown target CPU"),
        ([FailsBuilds("a", kind="gpu", priority=1), Mock("b", kind="gpu")], "opencl:1", "unknown target CPU"),
        ([ComputesNothing("a", kind="gpu")], "cpu:0", "gave wrong results"),
    ],
)
def test_passing_over_a_broken_gpu_warns_once(machine, devices, chosen, reason):
    machine(*devices)
    with pytest.warns(PortanetWarning, match=rf"opencl:0 \(a\) cannot run, so {chosen} .*{reason}") as caught:
        assert (default(), default(), str(registry.resolve(chosen.partition(":")[0]))) == (chosen,) * 3
    assert len(caught) == 1


def test_naming_an_engine_warns_of_its_broken_gpu_and_naming_a_device_does_not(machine):
    machine(FailsBuilds("a", kind="gpu"), Mock("b", kind="cpu"))
    pn.set_engine("opencl:1")
    with pytest.warns(PortanetWarning, match="PORTANET_ENGINE=opencl:1"):
        pn.set_engine("opencl")


def test_a_driver_that_cannot_describe_its_devices_is_not_passed_over_in_silence(fresh, monkeypatch):
    monkeypatch.setattr(registry, "_factories", lambda: {"cpu": CpuEngine, "opencl": lambda: 1 / 0})
    with pytest.warns(PortanetWarning, match="the engine 'opencl' cannot run, so cpu:0 .*division by zero"):
        assert default() == "cpu:0"


@pytest.mark.parametrize(("discrete", "taken"), [(1, [1, 1, 1]), (2, [1, 2, 1])])
def test_ranks_leave_an_integrated_gpu_beside_a_discrete_one(machine, monkeypatch, discrete, taken):
    machine(Mock("Iris", kind="gpu", integrated=True), *[Mock("Arc", kind="gpu", priority=9) for _ in range(discrete)])
    for turn, index in enumerate(taken):
        monkeypatch.setattr(registry, "_named", {})
        monkeypatch.setattr(registry, "_local_rank", turn)
        assert default() == f"opencl:{index}"


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ([FailsBuilds("Broken")], r"opencl:0 \(Broken\) cannot run: unknown target CPU.*portanet devices"),
        ([ComputesNothing("Broken")], "gave wrong results"),
        ([], "found no device"),
    ],
)
def test_nothing_is_substituted_for_a_named_engine(machine, monkeypatch, devices, message):
    machine(*devices)
    with pytest.raises(EngineError, match=message):
        pn.use_engine("opencl")
    monkeypatch.setenv("PORTANET_ENGINE", "opencl")
    with pytest.raises(EngineError, match=f"PORTANET_ENGINE=opencl: .*{message}"):
        default()


def test_available_lists_the_names_that_work(machine):
    machine(FailsBuilds("a"), Mock("b", kind="simulator"), dead=lambda: 1 / 0)
    assert pn.engines.available() == ["cpu", "cpu:0", "opencl", "opencl:1"]


def test_a_device_without_float64_suggests_float32(machine):
    machine(Mock("a", float64=False, kind="gpu"))
    for make in (lambda: pn.asarray(np.ones(1)), lambda: pn.ones(1).astype(pn.float64)):
        with pytest.raises(TypeError, match=r"no float64.*dtype=pn\.float32"):
            make()


@pytest.mark.parametrize(
    "mix",
    [pn.add, pn.matmul, F.mse_loss, lambda x, y: x.__setitem__(..., y), lambda x, y: (x + 1, pn.jit(pn.add)(x, y))],
)
def test_mixing_devices_names_both(workstation, mix):
    with pytest.raises(RuntimeError, match=r"cpu:0.*opencl:2.*to_device"):
        mix(pn.ones(2, device="cpu"), pn.ones(2))


def test_gradients_flow_back_across_devices(workstation):
    x = pn.ones(2, device="cpu", requires_grad=True)
    (x.to_device("opencl") * 3).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("cpu", [3, 3])


@pytest.mark.parametrize("variable", ["PORTANET_DEBUG", "PORTANET_OPENCL_SCHEDULE", "PORTANET_JIT"])
def test_a_misspelt_setting_raises_and_is_not_taken_for_a_broken_driver(fresh, monkeypatch, variable):
    monkeypatch.setenv(variable, "maybe")
    with pytest.raises(ValueError, match=f"{variable}='maybe' is not understood; unset it or use one of"):
        pn.jit(default)()


# Importing


def test_importing_loads_no_driver_plugin_or_optional_package(python):
    loaded = python("import sys, portanet; print(*sys.modules)").stdout.split()
    unwanted = ("pyopencl", "portanet.engines.opencl", "portanet.engines.cpu", "torch", "hypothesis", "pytest")
    assert [name for name in loaded if name.startswith(unwanted)] == []


def test_the_cpu_engine_loads_no_driver(python):
    python("""
        import sys, portanet as pn
        assert (pn.ones(1, device="cpu") + 1).device != "opencl"
        assert "pyopencl" not in sys.modules
    """)


# Memory


def kibibytes(count):
    return pn.asarray(np.zeros(count << 10, np.uint8))


def test_memory_is_counted_reused_and_given_back(engine):
    gc.collect()
    pn.empty_cache()
    start = resting_memory()

    def counts():
        stats = pn.memory_stats()
        return (stats.in_use - start) / 1024, (stats.peak - start) / 1024, stats.cached / 1024

    x, y = kibibytes(64), kibibytes(16)
    view = x[:1]
    del x, y
    assert counts() == (64, 80, 16)
    del view
    similar = kibibytes(63)
    assert counts() == (64, 80, 16)
    del similar
    pn.reset_peak_memory()
    pn.empty_cache()
    assert counts() == (0, 0, 0)


def test_recycled_buffers_do_not_show_through(engine):
    dirty = [pn.asarray(np.full(12, np.nan, np.float32)) for _ in range(8)]
    a, b = pn.zeros((3, 0)), pn.zeros((0, 4))
    del dirty
    assert_array_equal(a @ b, np.zeros((3, 4)))


def test_one_byte_past_the_largest_buffer(machine):
    machine(Mock("Tiny", kind="gpu", max_buffer=1000))
    with pytest.raises(MemoryError, match=r"1,001 bytes is over the limit of 1,000 .* Tiny"):
        pn.zeros(1001, dtype=pn.uint8)
    assert_array_equal(pn.ones(1000, dtype=pn.uint8), np.ones(1000))


def test_a_full_device_raises_with_the_sizes_and_recovers(machine):
    machine(Mock("Tiny", kind="gpu", memory=100 << 10))
    held = kibibytes(64)
    with pytest.raises(MemoryError, match=r"no room for 49,152 more bytes, with 65,6\d\d of 102,400 in use"):
        kibibytes(48)
    del held
    assert kibibytes(96).size == 96 << 10  # which needs the idle buffer freed


def test_garbage_is_collected_before_memory_runs_out(machine):
    machine(Mock("Tiny", kind="gpu", memory=100 << 10))
    cycle = [kibibytes(64)]
    cycle.append(cycle)
    del cycle
    assert kibibytes(80).size == 80 << 10


def test_a_buffer_is_not_finalized_with_the_garbage_that_held_it(machine):
    class Handle(np.ndarray):
        is_released = False

        def __del__(self):
            self.is_released = True

    class WithHandles(Mock):
        def allocate(self, nbytes):
            return Handle(nbytes, np.uint8)

    machine(WithHandles("Handles", kind="gpu"))
    cycle = [kibibytes(64)]
    cycle.append(cycle)
    pool = cycle[0].device.pool
    del cycle
    gc.collect()
    assert not pool.take(64 << 10).buffer.is_released


def test_an_absurd_size_raises_and_the_next_op_works(engine):
    with pytest.raises(MemoryError, match=f"{2**62:,}") as caught:
        pn.zeros(2**60)
    assert isinstance(caught.value, pn.PortanetError)
    assert pn.zeros(2).tolist() == [0, 0]


def test_changing_sizes_are_not_hoarded(machine):
    machine()
    for mebibytes in range(1, 33):
        pn.asarray(0).device.pool.take(mebibytes << 20)
    assert pn.memory_stats().cached <= 4 * pn.memory_stats().peak


# Threads


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_threads_each_get_their_own_result(engine, run, frequent_switches):
    function, start = run(lambda x, y: x * y + x), threading.Barrier(4)

    def work(number):
        x = pn.asarray(np.full(1000, number, np.float32), device=engine)
        start.wait(60)
        return {value for _ in range(100) for value in function(x, x).tolist()}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [{0}, {2}, {6}, {12}]


def test_a_trace_and_no_grad_belong_to_one_thread(cpu):
    x = pn.asarray([1.0], requires_grad=True)

    @pn.jit
    def meanwhile():
        with pn.no_grad(), ThreadPoolExecutor(1) as other_thread:
            return other_thread.submit(lambda: ((x * 2).item(), (x * 2).requires_grad)).result()

    assert meanwhile() == (2, True)
