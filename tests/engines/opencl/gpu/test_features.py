"""What a GPU claims beyond OpenCL 1.2, and how each claim is proved before it is used."""

import os
import re
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import portanet as pn
from portanet.cli import main
from portanet.engines.disk_cache import DiskCache
from portanet.engines.opencl import engine as engine_module
from portanet.engines.opencl.common import source
from portanet.engines.opencl.engine import OpenCLEngine
from portanet.engines.opencl.gpu import probes, proving, units
from portanet.engines.opencl.gpu.capabilities import (
    AMD_SUBGROUPS,
    EXAMPLES,
    NVIDIA_SUBGROUPS,
    Capabilities,
    claimed_by,
    intel_subgroups,
)
from portanet.engines.opencl.gpu.probes import Probes
from portanet.engines.opencl.gpu.proving import FEATURES, MATRIX_UNITS, SUBGROUPS, Prover, features_for
from portanet.engines.opencl.runtime.failures import failure
from portanet.engines.optional_specs import BundleSpec
from portanet.engines.specs import MapSpec
from portanet.errors import EngineError, PortanetWarning
from tests.helpers.engines import gpu

EMULATED_UNIT = units.NVIDIA.emulated
VARIABLES = {SUBGROUPS: "PORTANET_OPENCL_SUBGROUPS", MATRIX_UNITS: "PORTANET_OPENCL_MATRIX_UNITS"}


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv("PORTANET_CACHE_DIR", str(tmp_path))
    for variable in VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)


def card(name, vendor, extensions="", platform=None, kind=cl.device_type.GPU, **more):
    return SimpleNamespace(
        name=name,
        vendor=vendor,
        type=kind,
        extensions=extensions,
        platform=SimpleNamespace(vendor=platform or vendor),
        single_fp_config=cl.device_fp_config.FMA,
        **more,
    )


def nvidia(major, minor):
    generation = {"compute_capability_major_nv": major, "compute_capability_minor_nv": minor}
    return card("NVIDIA card", "NVIDIA Corporation", "cl_nv_device_attribute_query", **generation)


def amd(name, extensions="cl_khr_fp16", platform=None):
    return card(name, "Advanced Micro Devices, Inc.", extensions, platform)


def intel(*more):
    extensions = ["cl_khr_fp16 cl_intel_subgroups cl_intel_required_subgroup_size"]
    extensions += [f"cl_intel_subgroup_{each}" for each in more]
    return card("Intel(R) Graphics", "Intel(R) Corporation", " ".join(extensions))


XMX = "matrix_multiply_accumulate"
CARDS = {
    "sm_75": (nvidia(7, 5), Capabilities("", "nvidia", 64, True, False, NVIDIA_SUBGROUPS)),
    "sm_80": (nvidia(8, 0), EXAMPLES["sm_80"]),
    "sm_89": (nvidia(8, 9), replace(EXAMPLES["sm_80"], lanes=128)),
    "sm_120": (nvidia(12, 0), replace(EXAMPLES["sm_80"], lanes=128)),
    "gfx90a": (amd("gfx90a:sramecc+:xnack-"), Capabilities("", "amd", 64, False, True, AMD_SUBGROUPS)),
    "gfx1030": (amd("gfx1030"), EXAMPLES["gfx1030"]),
    "gfx1100": (amd("gfx1100"), EXAMPLES["gfx1100"]),
    "gfx1100 with flags": (amd("gfx1100:xnack-"), EXAMPLES["gfx1100"]),
    "gfx1100 without half": (amd("gfx1100", ""), Capabilities("", "amd", 128, False, False, AMD_SUBGROUPS)),
    "gfx1201": (amd("gfx1201"), EXAMPLES["gfx1201"]),
    "Mesa on a Radeon": (
        amd("AMD Radeon RX 7900 XTX (radeonsi, navi31)", platform="Mesa/X.org"),
        Capabilities("", "amd", 64, False, True, is_mesa=True),
    ),
    "Mesa, naming an ISA": (
        amd("gfx1100", platform="Mesa/X.org"),
        Capabilities("", "amd", 128, False, True, is_mesa=True),
    ),
    "Mesa on Intel": (
        card("Mesa Intel(R) Arc(tm) A770", "Intel", platform="Mesa/X.org"),
        Capabilities("", "intel", 8, False, is_mesa=True),
    ),
    "Arc A": (intel(XMX, f"split_{XMX}"), EXAMPLES["dg2"]),
    "Arc B": (intel(XMX, "2d_block_io"), EXAMPLES["xe2"]),
    "Intel without XMX": (intel(), Capabilities("", "intel", 8, True, True, intel_subgroups(16))),
    "Mali": (card("Mali-G610 r0p0 ", "ARM", "cl_khr_fp16"), Capabilities("", "arm", 32, True, True)),
    "a CPU": (card("Xeon", "Intel(R) Corporation", kind=cl.device_type.CPU), Capabilities("", "other", 32)),
}


@pytest.mark.parametrize(("device", "expected"), CARDS.values(), ids=CARDS)
def test_what_a_device_claims(device, expected):
    assert claimed_by(device) == replace(expected, name=device.name.strip())


class Scripted:
    """Probes that pass, or raise `error`."""

    def __init__(self, error=None):
        self.error, self.tried = error, []

    def subgroups(self, schedule, plain=None):
        self.tried.append(features_of(schedule))
        if self.error:
            raise self.error
        return "it was right"

    matrix_unit = subgroups


def features_of(schedule):
    has = schedule.capabilities
    return {name for name, feature in ((SUBGROUPS, has.subgroups), (MATRIX_UNITS, has.matrix_unit)) if feature}


def new_prover(claims=EXAMPLES["sm_80"], driver="1.0"):
    """As a new process would have."""
    return Prover(claims, DiskCache("verdicts", driver))


def test_a_feature_is_probed_once_when_first_needed_and_used_only_then():
    prover, passing = new_prover(), Scripted()
    assert (features_of(prover.equip(gpu(4), [], passing)), passing.tried) == (set(), [])
    assert (features_of(prover.equip(gpu(4), [SUBGROUPS], passing)), passing.tried) == ({SUBGROUPS}, [{SUBGROUPS}])
    assert features_of(prover.equip(gpu(4), FEATURES, passing)) == set(FEATURES)
    assert passing.tried == [{SUBGROUPS}, {MATRIX_UNITS}]
    assert new_prover(Capabilities()).verdicts(gpu(4), FEATURES, passing) == {}


def test_only_a_first_compilation_reads_the_disk(opencl, monkeypatch):
    engine = claiming(EXAMPLES["sm_80"], monkeypatch)
    monkeypatch.setattr(engine_module, "Probes", lambda *_: Scripted())
    first = engine._proven(FEATURES)
    monkeypatch.setattr(DiskCache, "get", lambda *_: pytest.fail("the disk was read"))
    assert (engine._proven(FEATURES), features_of(first)) == (first, set(FEATURES))


def test_the_features_that_kernels_wait_for():
    sums, plain = probes._row_sums(4, 9), MapSpec(probes._keeping(0, (4,)))
    bundle = BundleSpec(((SimpleNamespace(spec=plain),), (SimpleNamespace(spec=sums),)))
    assert features_for([plain]) == set()
    assert features_for([sums]) == features_for([bundle]) == {SUBGROUPS}
    assert MATRIX_UNITS not in features_for([probes._product(pn.float32, 8, 8, 8)])
    for spec in probes._product(pn.bfloat16, 8, 8, 8), probes._attention(8, 8):
        assert MATRIX_UNITS in features_for([spec])


@pytest.mark.parametrize(
    ("error", "verdict"),
    [(None, "in use: it was right"), (EngineError("it was wrong"), "not in use, because it was wrong")],
)
def test_a_verdict_holds_for_later_processes_on_the_same_driver(error, verdict):
    assert new_prover().verdicts(gpu(4), FEATURES, Scripted(error)) == dict.fromkeys(FEATURES, verdict)
    later = Scripted(EngineError("it was probed again"))
    assert new_prover().verdicts(gpu(4), FEATURES, later) == dict.fromkeys(FEATURES, verdict)
    assert features_of(new_prover().equip(gpu(4), FEATURES, later)) == (set() if error else set(FEATURES))
    assert later.tried == []
    assert "probed again" in new_prover(driver="2.0").verdicts(gpu(4), FEATURES, later)[MATRIX_UNITS]


def driver_error(status):
    error = failure(SimpleNamespace(name="card"), "waiting", cause := type("Error", (Exception,), {"code": status})())
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), MemoryError(), driver_error(cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE)]
)
def test_an_interrupt_or_a_full_device_is_no_verdict(error, monkeypatch):
    with pytest.raises(type(error)):
        new_prover().equip(gpu(4), FEATURES, Scripted(error))
    monkeypatch.setattr(proving, "_LONGEST_PROBE", -1)
    assert features_of(new_prover().equip(gpu(4), FEATURES, Scripted())) == set(FEATURES)


def test_a_kernel_that_faults_is_refused_although_the_driver_calls_it_a_lack_of_resources():
    new_prover().equip(gpu(4), [MATRIX_UNITS], Scripted(driver_error(cl.status_code.OUT_OF_RESOURCES)))
    assert "because a kernel crashed" in new_prover().verdicts(gpu(4), FEATURES, Scripted())[MATRIX_UNITS]


def test_a_long_build_log_keeps_its_error():
    log = EngineError(f"the driver failed: {'a note, ' * 200}error: no such instruction {'(an option) ' * 200}")
    verdict = new_prover().verdicts(gpu(4), [SUBGROUPS], Scripted(log))[SUBGROUPS]
    assert re.fullmatch("not in use, because the driver failed: .{,150}error: no such instruction.{,150}", verdict)


@pytest.mark.skipif(os.name != "posix", reason="elsewhere only its age tells that a probe has died")
def test_a_probe_that_killed_its_process_is_not_tried_again(python):
    script = """
        import os, signal
        from types import SimpleNamespace
        from portanet.engines.disk_cache import DiskCache
        from portanet.engines.opencl.gpu.capabilities import EXAMPLES
        from portanet.engines.opencl.gpu.proving import MATRIX_UNITS, Prover
        from portanet.engines.opencl.gpu.schedule import GpuSchedule

        probes = SimpleNamespace(matrix_unit=lambda *_: signal.raise_signal(signal.SIGKILL))
        if os.fork() == 0:
            prover = Prover(EXAMPLES["sm_80"], DiskCache("verdicts", "1.0"))
            prover.verdicts(GpuSchedule(4, 16, 32 << 10, 256), [MATRIX_UNITS], probes)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert int(python(script).stdout) == -signal.SIGKILL
    prover, later = new_prover(), Scripted()
    with pytest.warns(PortanetWarning, match=f"matrix units are not in use.*{VARIABLES[MATRIX_UNITS]}=0") as caught:
        assert (features_of(prover.equip(gpu(4), FEATURES, later)), later.tried) == ({SUBGROUPS}, [{SUBGROUPS}])
    assert "the probe never finished" in prover.verdicts(gpu(4), FEATURES, later)[MATRIX_UNITS]  # with no warning
    Path(re.search(r"delete (.*) \(or", str(caught[0].message))[1]).unlink()
    assert features_of(new_prover().equip(gpu(4), FEATURES, later)) == set(FEATURES)
    assert later.tried == [{SUBGROUPS}, {MATRIX_UNITS}]


@pytest.mark.parametrize(
    "mended", ["gpu/kernels/matmul.cl", "common/kernels/half.cl", "gpu/slabs.py", "gpu/tuned.toml"]
)
def test_a_mended_kernel_is_probed_again(monkeypatch, tmp_path, mended):
    shutil.copytree(Path(source.__file__).parents[1], tmp_path / "package")
    monkeypatch.setattr(source, "files", lambda _: tmp_path / "package")
    monkeypatch.setattr(proving, "digest_of_gpu_schedule", source.digest_of_gpu_schedule.__wrapped__)
    new_prover().equip(gpu(4), FEATURES, Scripted(EngineError("it was wrong")))
    (tmp_path / "package" / mended).write_text("mended")
    assert features_of(new_prover().equip(gpu(4), FEATURES, Scripted())) == set(FEATURES)


@pytest.mark.filterwarnings("ignore:.*the probe never finished")
@pytest.mark.parametrize(("age", "expected"), [(0, {SUBGROUPS}), (proving._LONGEST_PROBE + 1, set())])
def test_another_rank_s_probe_is_taken_to_hang_only_when_it_is_old(monkeypatch, age, expected):
    def meanwhile(schedule):
        monkeypatch.setattr(proving, "time", SimpleNamespace(time=lambda: time.time() + age))
        assert features_of(new_prover().equip(gpu(4), [SUBGROUPS], Scripted())) == expected
        return "it was right"

    assert features_of(new_prover().equip(gpu(4), [SUBGROUPS], SimpleNamespace(subgroups=meanwhile))) == {SUBGROUPS}


@pytest.mark.parametrize(("feature", "variable"), VARIABLES.items())
def test_a_variable_turns_a_feature_off_whatever_its_verdict(monkeypatch, feature, variable):
    others = set(FEATURES) - {feature}
    for _ in "before", "after":  # it has passed
        monkeypatch.setenv(variable, "0")
        prover, passing = new_prover(), Scripted()
        assert features_of(prover.equip(gpu(4), FEATURES, passing)) == others
        assert {feature} not in passing.tried
        assert prover.verdicts(gpu(4), FEATURES, passing)[feature] == f"not in use, because {variable} turns them off"
        monkeypatch.delenv(variable)
        assert features_of(new_prover().equip(gpu(4), FEATURES, passing)) == set(FEATURES)


@pytest.mark.parametrize("variable", VARIABLES.values())
def test_a_bad_value_is_refused_by_name(fresh, monkeypatch, capsys, variable):
    monkeypatch.setenv(variable, "maybe")
    assert main(["devices"]) == 2
    assert f"{variable}='maybe' is not understood" in capsys.readouterr().err


def claiming(claims, monkeypatch):
    """An engine on the GPU schedule for the tests' device, which claims these, as do later ones."""
    monkeypatch.setenv("PORTANET_OPENCL_SCHEDULE", "gpu")
    monkeypatch.setattr(engine_module, "claimed_by", lambda device: claims)
    return OpenCLEngine(pn.asarray(0).device.engine.device)


def test_devices_shows_the_verdicts(opencl, fresh, monkeypatch, capsys):
    monkeypatch.setenv("PORTANET_OPENCL_SCHEDULE", "gpu")
    monkeypatch.setattr(engine_module, "claimed_by", lambda device: EXAMPLES["sm_80"])
    monkeypatch.setattr(Probes, "subgroups", lambda *_: "sums were exact")
    monkeypatch.setattr(Probes, "matrix_unit", Scripted(EngineError("it was wrong")).matrix_unit)
    assert main(["devices"]) == 0
    shown = r"^opencl:\d+ .*\n +subgroups: in use: sums were exact\n +matrix units: not in use, because it was wrong$"
    assert re.search(shown, capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(
    ("ours", "error", "verdict"),
    [
        (1.0, 1, "not in use, because a large product came out wrong"),
        (1.0, 0, "in use: products were exact, at 4.0× the speed of the plain ones"),
        (8.0, 0, "not in use, because a product ran at only 0.50× the speed of the plain one"),
    ],
)
def test_a_matrix_unit_must_match_and_beat_the_plain_kernel(monkeypatch, ours, error, verdict):
    monkeypatch.setattr(Probes, "exact_products", lambda *_: None)
    monkeypatch.setattr(Probes, "_seconds", lambda _, schedule, arrays: ours if features_of(schedule) else 4.0)
    monkeypatch.setattr(Probes, "_result", lambda _, kernel, *rest: np.full(1, error if features_of(kernel) else 0))
    timed = Probes(None, lambda specs, schedule: [schedule])
    assert new_prover().verdicts(gpu(4), [MATRIX_UNITS], timed) == {MATRIX_UNITS: verdict}


@pytest.mark.long
@pytest.mark.parametrize(
    ("result", "reason"), [("value", "a sum came out wrong"), ("planted", ".* failed while building.*planted.*")]
)
def test_a_shuffle_that_is_wrong_or_does_not_build_is_refused(opencl, monkeypatch, result, reason):
    shuffle = f"uint shuffle_xor(uint value, int mask) {{ return {result}; }}"
    monkeypatch.setattr(
        "portanet.engines.opencl.gpu.target.template",
        lambda name: shuffle if name == NVIDIA_SUBGROUPS.template else source.template(name),
    )
    engine = claiming(Capabilities(subgroups=NVIDIA_SUBGROUPS), monkeypatch)
    assert re.fullmatch(f"not in use, because {reason}", engine.features()[SUBGROUPS])


@pytest.mark.long
@pytest.mark.skipif(os.name != "posix", reason="it forks")
def test_nvidia_s_bindings_are_refused_by_a_cpu_and_products_stay_right(opencl, python):
    """On x86, LLVM aborts at the matrix instruction's registers, so a first process may not survive the probe."""
    if pn.asarray(0).device.info.kind != "cpu":
        pytest.skip("a GPU might build them")
    script = """
        import os
        if is_second := os.fork():
            os.wait()
        import numpy as np
        import portanet as pn
        from portanet.engines.opencl import engine
        from portanet.engines.opencl.gpu.capabilities import EXAMPLES

        engine.claimed_by = lambda device: EXAMPLES["sm_80"]
        a = np.arange(40 * 24).reshape(40, 24).astype(np.float16) % 7
        np.testing.assert_array_equal(pn.asarray(a) @ pn.asarray(a.T), a @ a.T)
        if is_second:
            print(*pn.asarray(0).device.engine.features().values(), sep="\\n")
    """
    verdicts = python(script, PORTANET_ENGINE=opencl, PORTANET_OPENCL_SCHEDULE="gpu").stdout.splitlines()
    assert [each.partition(", because")[0] for each in verdicts] == ["not in use"] * 2


@pytest.mark.long
def test_an_emulated_unit_passes_the_probe(opencl, monkeypatch):
    engine = claiming(Capabilities(), monkeypatch)
    Probes(engine, engine._compile).exact_products(
        replace(gpu(4), capabilities=Capabilities(matrix_unit=EMULATED_UNIT))
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("right", "wrong", "what"),
    [
        ("(uint4)(q[0], q[1], q[2], q[3])", "(uint4)(q[0], q[2], q[1], q[3])", "a product of float16"),
        ("(pairs[0], pairs[2], pairs[1], pairs[3])", "(pairs[0], pairs[1], pairs[2], pairs[3])", "attention"),
    ],
    ids=["operands", "sums as an operand"],
)
def test_an_emulated_unit_with_a_fault_in_its_layout_is_refused(opencl, monkeypatch, right, wrong, what):
    template = units.template
    assert right in template("gpu/unit_nvidia")
    monkeypatch.setattr(units, "template", lambda name: template(name).replace(right, wrong))
    engine = claiming(Capabilities(matrix_unit=EMULATED_UNIT), monkeypatch)
    assert engine.features() == {MATRIX_UNITS: f"not in use, because {what} came out wrong"}
