"""The kernel workout on every runtime that needs no GPU: `make test-portability`."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from portanet.workout import EXERCISES
from portanet.workout.emulation import EMULATED
from tests.helpers.availability import missing

pytestmark = pytest.mark.portability

GPU = {"PORTANET_OPENCL_SCHEDULE": "gpu"}
CPU = {"PORTANET_OPENCL_SCHEDULE": "cpu"}
RUSTICL = {"RUSTICL_ENABLE": "llvmpipe,swrast", "LP_CL": "1", "MESA_SHADER_CACHE_DISABLE": "true"}
# Scalar code does not depend on a device's limits, so runs that only vary those leave it out.
FAMILIES = ["--families"]
ATTENTION = [name for name in EXERCISES if "attention" in name]
ALL_BUT_ATTENTION = [name for name in EXERCISES if name not in ATTENTION]
SMALL_GPU = "--uninitialized --max-wgsize 64 --local-mem-size 8192"
EXHAUSTIVE = pytest.mark.exhaustive
ON_A_MATRIX_UNIT = ["half_products", "half_attention", "half_quantized_products"]
REMEDIES = {
    "portable": "apt install pocl-opencl-icd",
    "intel(r) opencl": "make test-portability installs it",
    "rusticl": "apt install mesa-opencl-icd",
}
# Before each build, pyopencl asks any device for its NVIDIA compute capability.
NVIDIA_QUESTION = (
    "\nOclgrind - OpenCL runtime error detected\n\tFunction: clGetDeviceInfo\n"
    "\tError:    CL_INVALID_VALUE\n\tFor argument 'param_name'\n\n"
)


@pytest.fixture
def start(tmp_path):
    """Runs a command with empty caches, so that every kernel meets the compiler."""

    def run(*command, **variables):
        caches = {"PORTANET_CACHE_DIR": str(tmp_path), "POCL_CACHE_DIR": str(tmp_path)}
        environment = os.environ | caches | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200, check=False)

    return run


@pytest.fixture
def work_out(start):
    def on(driver, *options, **variables):
        done = start(sys.executable, "-m", "portanet.workout", f"opencl:{driver}", *options, **variables)
        if re.search("fits no device|the engine 'opencl' cannot run", done.stderr):
            missing(f"opencl:{driver}", REMEDIES[driver])
        assert done.returncode == 0, done.stdout + done.stderr

    return on


@pytest.fixture
def simulate(start, tmp_path):
    """Runs Python under Oclgrind, which must succeed, and returns what the simulator reported."""
    if not shutil.which("oclgrind"):
        missing("Oclgrind", "apt install oclgrind")

    def run(options, *arguments, is_optimised=False, **variables):
        log = tmp_path / "oclgrind.log"
        checks = ["--data-races", "--uniform-writes", "--check-api", "--max-errors", "20", "--log", log]
        checks += ["--num-threads", "1"]  # the rows run side by side
        if not is_optimised:  # it cannot follow uninitialised values through optimised code
            checks += ["--build-options", "-cl-opt-disable"]
        done = start("oclgrind", *checks, *options.split(), sys.executable, *arguments, **variables)
        complaints = re.sub(r"\d+ warnings? generated\.\n", "", done.stderr.replace(NVIDIA_QUESTION, ""))  # despite -w
        assert done.returncode == 0, done.stdout + complaints + log.read_text()
        return complaints + log.read_text()

    return run


# Compilers


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        pytest.param(CPU, [], id="cpu"),
        pytest.param(GPU, [], id="gpu", marks=EXHAUSTIVE),
        pytest.param(CPU, [*FAMILIES, "--any-shape", "--most-cached=0"], id="cpu-any-shape", marks=EXHAUSTIVE),
        pytest.param(GPU | {"POCL_MAX_WORK_GROUP_SIZE": "1"}, FAMILIES, id="groups-of-1", marks=EXHAUSTIVE),
        pytest.param(GPU | {"POCL_MAX_WORK_GROUP_SIZE": "64"}, [*FAMILIES, "--any-shape"], id="groups-of-64"),
    ],
)
def test_pocl(work_out, variables, options):
    work_out("portable", *options, **variables)


@pytest.mark.parametrize("target", EMULATED)
def test_emulated_units_on_pocl(work_out, target):
    work_out("portable", *ON_A_MATRIX_UNIT, f"--emulate={target}", **GPU)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these instruction sets are x86-64's")
@pytest.mark.parametrize(
    ("instructions", "processor", "vector_bytes"),
    [pytest.param("sse2", "athlon64", 16, marks=EXHAUSTIVE), ("avx2", "haswell", 32)],
)
def test_pocl_on_older_processors(start, work_out, instructions, processor, vector_bytes):
    """Each has a library and instructions of its own, whose faults a newer processor hides."""
    if instructions not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this processor has no {instructions}")
    work_out("portable", f"--vector-bytes={vector_bytes}", **CPU, POCL_KERNELLIB_NAME=instructions)
    assert processor in start(sys.executable, "-m", "portanet", "devices", POCL_KERNELLIB_NAME=instructions).stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel's runtime is for x86-64")
@pytest.mark.parametrize(
    ("variables", "options"),
    [
        pytest.param(CPU, [], id="cpu"),
        pytest.param(CPU, ["--any-shape", "--vector-bytes=32", "--most-cached=0"], id="cpu-any-shape"),
        pytest.param(GPU, ["--max-group-size=128"], id="gpu", marks=EXHAUSTIVE),
    ],
)
def test_intel(work_out, variables, options):
    aside = Path(sys.prefix, "cpu-driver").glob("**/intel_opencl_rt-*.dist-info")  # where tools/prepare.py puts it
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), *(str(each.parent) for each in aside)]
    work_out("intel(r) opencl", *options, **variables, PYTHONPATH=os.pathsep.join(paths))


@pytest.mark.parametrize(
    "options", [[], pytest.param([*FAMILIES, "--any-shape"], marks=EXHAUSTIVE)], ids=["gpu", "gpu-any-shape"]
)
def test_rusticl(work_out, options):
    work_out("rusticl", *options, **GPU, **RUSTICL)


def test_rusticl_is_waited_for_after_a_flush(start, work_out):
    script = """
import numpy as np, portanet as pn, pyopencl as cl
x = pn.asarray(np.ones((512, 512), np.float32), device="opencl:rusticl")
x @ x
queue = x.device.engine.queue
last = cl.enqueue_marker(queue)
queue.flush()
x.device.synchronize()
assert last.command_execution_status == cl.command_execution_status.COMPLETE
"""
    work_out("rusticl", "indexing", **RUSTICL)  # which says if the driver is missing
    done = start(sys.executable, "-c", script, **RUSTICL)
    assert done.returncode == 0, done.stderr


# The simulator. Its check of uninitialised values crashes on the CPU schedule's vectors, so there memory is poisoned.


@pytest.mark.parametrize(
    ("device", "variables", "options"),
    [
        pytest.param("--uninitialized --max-wgsize 256", GPU, ALL_BUT_ATTENTION, id="gpu"),
        pytest.param("--uninitialized --max-wgsize 256", GPU, ATTENTION, id="gpu-attention", marks=EXHAUSTIVE),
        pytest.param(SMALL_GPU, GPU, [*ALL_BUT_ATTENTION, "--any-shape"], id="small-gpu"),
        pytest.param(SMALL_GPU, GPU, [*ATTENTION, "--any-shape"], id="small-gpu-attention", marks=EXHAUSTIVE),
        pytest.param("--uninitialized --max-wgsize 1", GPU, FAMILIES, id="groups-of-1", marks=EXHAUSTIVE),
        pytest.param("", CPU, ["--vector-bytes=16", "--compute-units=8"], id="neon"),
        pytest.param("", CPU, ["--vector-bytes=32", "--any-shape"], id="avx2"),
        pytest.param(
            "--local-mem-size 262144", CPU, ["--vector-bytes=64", "--compute-units=2"], id="avx512", marks=EXHAUSTIVE
        ),
    ],
)
def test_oclgrind(simulate, device, variables, options):
    assert simulate(device, "-m", "portanet.workout", "opencl:oclgrind", *options, **variables) == ""


@pytest.mark.parametrize(
    "options",
    [["attention"], *([*ON_A_MATRIX_UNIT, f"--emulate={target}"] for target in EMULATED)],
    ids=["attention", *EMULATED],
)
def test_optimised_kernels_under_oclgrind(simulate, options):
    """Without the optimiser they take ten times as long, so here too memory is poisoned."""
    workout = "-m", "portanet.workout", "opencl:oclgrind", *options
    assert simulate("--max-wgsize 256 --local-mem-size 65536", *workout, is_optimised=True, **GPU) == ""


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("barrier(CLK_LOCAL_MEM_FENCE);", "", "data race"),
        ("barrier(CLK_LOCAL_MEM_FENCE);", "if (local_id) barrier(CLK_LOCAL_MEM_FENCE);", "divergence"),
        ("row < rows &&", "row <= rows &&", "Invalid write"),
        ("sums[i][j][r][c] = 0;", ";", "uninitialized value"),
    ],
    ids=["race", "barrier", "overrun", "uninitialised"],
)
def test_oclgrind_would_notice(simulate, right, wrong, report):
    script = f"""
import numpy as np, portanet as pn
from portanet.engines.opencl.common import source
from portanet.engines.opencl.gpu import products
from portanet.workout.devices import use
products.template = lambda name: source.template(name).replace({right!r}, {wrong!r})
with use(pn.asarray(0, device="opencl:oclgrind").device.engine):
    x = pn.asarray(np.ones((9, 9), np.float32))
    (x @ x).numpy()
"""
    options = "--uninitialized" if "uninitialized" in report else ""  # its reports would crowd out the others
    assert report in simulate(f"{options} --max-wgsize 16", "-c", script, **GPU)


def test_little_memory(simulate):
    script = """
import numpy as np, portanet as pn
pn.set_engine("opencl:oclgrind")
for size in range(2000, 6000, 500):  # 1.3 times the device's memory, if none were given back
    assert (pn.asarray(np.ones(size, np.float32)) * 2).tolist() == [2] * size
    assert pn.memory_stats().in_use + pn.memory_stats().cached <= 180_000
with np.testing.assert_raises_regex(MemoryError, "180,000"):
    held = [pn.asarray(np.ones(10_000, np.float32)) for _ in range(5)]
assert (pn.asarray([1.0]) * 2).item() == 2
"""
    assert simulate("--global-mem-size 180000", "-c", script) == ""
