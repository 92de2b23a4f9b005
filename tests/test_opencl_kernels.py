"""The kernels of devices other than this one: other vector widths, the GPU schedule, and a simulator's checks."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import kernel_workout
import pytest

import portanet as pn
from portanet.engines import Device
from portanet.engines.opencl.cpu_schedule import CpuSchedule
from portanet.engines.opencl.engine import OpenCLEngine
from portanet.engines.opencl.gpu_schedule import GpuSchedule
from portanet.engines.opencl.runtime import Runtime

# Before each build, pyopencl asks any device for its NVIDIA compute capability.
NVIDIA_QUESTION = (
    "\nOclgrind - OpenCL runtime error detected\n\tFunction: clGetDeviceInfo\n"
    "\tError:    CL_INVALID_VALUE\n\tFor argument 'param_name'\n\n"
)


def posing_as(schedule):
    """This machine's OpenCL device, with another's schedule."""
    engine = OpenCLEngine(pn.ones(1).device.engine.device)
    engine._schedule = replace(schedule, max_group_size=min(schedule.max_group_size, engine.device.max_work_group_size))
    return pn.use_engine(Device("posing:0", engine, resolve=None))


def gpu(compute_units, max_group_size=256):
    return GpuSchedule(compute_units, vector_bytes=16, local_memory=32 << 10, max_group_size=max_group_size)


@pytest.mark.parametrize(
    "schedule",
    [
        CpuSchedule(compute_units=8, vector_bytes=16, local_memory=32 << 10, max_group_size=1),
        CpuSchedule(compute_units=3, vector_bytes=32, local_memory=32 << 10, max_group_size=1),
        CpuSchedule(compute_units=64, vector_bytes=64, local_memory=32 << 10, max_group_size=1),
        gpu(compute_units=1),
        gpu(compute_units=64, max_group_size=128),
        gpu(compute_units=4, max_group_size=1),
    ],
    ids=["neon", "avx2", "avx512", "small-gpu", "large-gpu", "groups-of-one"],
)
def test_each_schedule(opencl, schedule):
    with posing_as(schedule):
        kernel_workout.products(141, 270, 133)
        kernel_workout.reductions()


def test_a_kernel_that_cannot_fill_a_group_is_written_again(opencl, monkeypatch):
    sizes, launcher = [], Runtime.launcher
    monkeypatch.setattr(Runtime, "max_group_size", lambda self, kernel: 48)
    monkeypatch.setattr(Runtime, "launcher", lambda *args: sizes.append(args[2].group_size) or launcher(*args))
    with posing_as(gpu(compute_units=4)):
        a = kernel_workout.whole_numbers(20, 50)
        assert (pn.asarray(a) @ pn.asarray(a).T).sum().item() == (a @ a.T).sum()
    assert set(sizes) == {16, 32}


def under_oclgrind(tmp_path, arguments, *options):
    """What the script printed, and what the simulator reported."""
    if not shutil.which("oclgrind"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Oclgrind is not installed: apt install oclgrind")
    log = tmp_path / "oclgrind.log"
    checks = ["--data-races", "--uniform-writes", "--uninitialized", "--check-api", "--log", log, *options]
    checks += ["--build-options", "-cl-opt-disable"]  # it cannot follow uninitialised values through optimised code
    environment = os.environ | {"PORTANET_OPENCL_SCHEDULE": "gpu", "PORTANET_CACHE_DIR": str(tmp_path)}
    command = ["oclgrind", *checks, sys.executable, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr.replace(NVIDIA_QUESTION, ""), log.read_text()


@pytest.mark.parametrize("group_size", ["256", "64"])
def test_gpu_kernels_are_clean_under_oclgrind(tmp_path, group_size):
    arguments = [kernel_workout.__file__, "opencl:oclgrind"]
    assert under_oclgrind(tmp_path, arguments, "--max-wgsize", group_size) == ("passed\n", "")


def test_oclgrind_would_notice_a_missing_barrier(tmp_path):
    script = """
import portanet as pn
from portanet.engines.opencl import gpu_schedule, source
gpu_schedule.template = lambda name: "".join(source.template(name).rsplit("barrier(CLK_LOCAL_MEM_FENCE);", 1))
x = pn.ones((20, 20), device="opencl:oclgrind")
(x @ x).numpy()
"""
    assert "data race" in under_oclgrind(tmp_path, ["-c", script])[1]
