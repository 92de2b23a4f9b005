"""The kernels of devices other than this one, and that the workout leaves no kernel out."""

import inspect
from contextlib import suppress
from dataclasses import fields, replace
from importlib.resources import files
from typing import get_args

import numpy as np
import pyopencl as cl
import pytest

import portanet as pn
from portanet import workout
from portanet.engines import Attention, Kernel, KernelSpec, optional_specs, specs
from portanet.engines.opencl.common.source import KernelSource, program_text, template
from portanet.engines.opencl.cpu.schedule import CpuSchedule
from portanet.engines.opencl.engine import OpenCLEngine
from portanet.engines.opencl.gpu.capabilities import EXAMPLES
from portanet.engines.opencl.runtime.queue import Runtime
from portanet.engines.scalar import PRIMITIVES, Apply, Instruction, ScalarProgram
from portanet.nn import functional as F
from portanet.workout.comparing import whole_numbers, with_gradients
from portanet.workout.devices import use
from tests.helpers.engines import gpu, on_schedule


@pytest.mark.long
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
    with on_schedule(schedule):
        workout.products.products(141, 270, 133)
        workout.reductions.reductions()


def test_vectors_need_no_alignment(opencl):
    workout.primitives.unaligned_vectors()


def attention_with_gradients(query, key, value):
    return with_gradients(F.scaled_dot_product_attention, query, key, value)


@pytest.mark.long
def test_attention_in_the_widest_vectors_of_float64(opencl):
    given = [each.astype(np.float64) / 4 for each in whole_numbers(*[(2, 9, 8)] * 3)]
    with pn.use_engine("cpu"):
        expected = attention_with_gradients(*map(pn.asarray, given))
    with on_schedule(CpuSchedule(compute_units=2, vector_bytes=64, local_memory=32 << 10, max_group_size=1)):
        results = attention_with_gradients(*map(pn.asarray, given))
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.numpy(), right.numpy(), rtol=0, atol=1e-13)


@pytest.mark.long
@pytest.mark.parametrize(("heads", "queries"), [(1, 1), (1, 19), (2, 19)], ids=["one-row", "two-launches", "one-pass"])
def test_attention_does_not_pad_a_tile_with_an_infinite_last_row(opencl, heads, queries):
    """Padding has zero weight, and 0 · ∞ would be NaN. The last value reaches the result, and the last cotangent dV."""
    query, key, value, grad = (
        each / 4 for each in whole_numbers(*[(heads, n, 16) for n in (queries, 19, 19, queries)])
    )
    value[:, -1, 3] = grad[:, -1, 5] = np.inf

    def result_and_value_gradient():
        given = pn.asarray(value, requires_grad=True)
        out = F.scaled_dot_product_attention(pn.asarray(query), pn.asarray(key), given)
        out.backward(pn.asarray(grad))
        return out.numpy(), given.grad.numpy()

    with pn.use_engine("cpu"):
        expected = result_and_value_gradient()
    with on_schedule(CpuSchedule(compute_units=2, vector_bytes=32, local_memory=32 << 10, max_group_size=1)):
        results = result_and_value_gradient()
    for result, right in zip(results, expected, strict=True):
        assert np.isposinf(right).any()
        np.testing.assert_allclose(result, right, rtol=0, atol=1e-5, equal_nan=False)


@pytest.mark.long
def test_the_deepest_attention_fits_the_least_local_memory(opencl, monkeypatch):
    """OpenCL 1.2 promises 32 KiB."""
    used = []

    def note(runtime, tasks, arguments):
        size = cl.kernel_work_group_info.LOCAL_MEM_SIZE
        used.extend(task.kernel.get_work_group_info(size, runtime.queue.device) for task in tasks)

    monkeypatch.setattr(Runtime, "launch", note)
    with on_schedule(CpuSchedule(compute_units=2, vector_bytes=64, local_memory=32 << 10, max_group_size=1)):
        attention_with_gradients(*[pn.ones((2, 32, Attention.DEEPEST)) for _ in range(3)])
    assert 0 < max(used) <= 32 << 10


def test_a_kernel_that_cannot_fill_a_group_is_written_again(opencl, monkeypatch):
    sizes, launch = [], Runtime.launch
    monkeypatch.setattr(Runtime, "max_group_size", lambda self, kernel: 48)
    monkeypatch.setattr(
        Runtime, "launch", lambda *args: sizes.extend(t.local_size[0] for t in args[1]) or launch(*args)
    )
    with on_schedule(gpu(compute_units=4)):
        (a,) = whole_numbers((20, 50))
        assert (pn.asarray(a) @ pn.asarray(a).T).sum().item() == (a @ a.T).sum()
    assert set(sizes) == {32}


# What the workout covers


def left_out(exercises, monkeypatch):
    """The templates, families, instructions and primitives that the exercises do not reach. Nothing is built."""
    seen = []
    for module in {inspect.getmodule(exercise) for exercise in exercises}:
        monkeypatch.setattr(module, "compare", lambda f, *arrays, **_: pn.jit(f)(*map(pn.asarray, arrays)))

    def write_kernels(schedule):
        def note(batch):
            seen.extend(batch)
            program_text([source for spec in batch for source in schedule.kernels(spec)[0]])
            return [Kernel(spec.name, lambda regions, scalars: None) for spec in batch]

        engine = OpenCLEngine(pn.asarray(0).device.engine.device)
        engine._schedule, engine.compile = schedule, note
        with use(engine):
            for exercise in exercises:
                with suppress(AssertionError):  # no kernel ran
                    exercise()

    template.cache_clear()
    write_kernels(gpu(compute_units=4))
    for each in EXAMPLES.values():
        if each.matrix_unit:
            write_kernels(replace(gpu(4), capabilities=replace(each, matrix_unit=each.matrix_unit.emulated)))
    write_kernels(CpuSchedule(2, vector_bytes=32, local_memory=32 << 10, max_group_size=1))
    names = [f"{path.parent.parent.name}/{path.stem}" for path in files("portanet.engines.opencl").rglob("*.cl")]
    missing = {name for name in names if not was_read(name)} - {
        "common/persistent"
    }  # which takes kernels that are built

    classes = [each for module in (specs, optional_specs) for _, each in inspect.getmembers(module, inspect.isclass)]
    families = {each for each in classes if issubclass(each, KernelSpec) and not each.__subclasses__()}
    parts = [getattr(spec, member.name) for spec in seen for member in fields(spec)]
    programs = [part.instructions for part in parts if isinstance(part, ScalarProgram)]
    used = {*map(type, seen), *(type(step) for program in programs for step in program)}
    missing |= {each.__name__ for each in {*families, *gpu(4).families, *get_args(Instruction)} - used}

    applied = {
        f"{step.primitive} of {program[step.args[-1]].dtype.kind}"
        for program in programs
        for step in program
        if isinstance(step, Apply)
    }
    return missing | {f"{name} of {kind}" for name, kinds in PRIMITIVES.items() for kind in kinds} - applied


def was_read(name):
    hits = template.cache_info().hits
    template(name)
    return template.cache_info().hits > hits


def test_the_workout_covers_every_template_family_and_primitive(opencl, monkeypatch):
    assert left_out(workout.EXERCISES.values(), monkeypatch) == set(), "add an exercise to portanet/workout"


def test_a_workout_with_gaps_is_noticed(opencl, monkeypatch):
    missing = left_out([workout.products.deep_products], monkeypatch)
    assert missing >= {
        "common/cholesky",
        "common/half",
        "GatherSpec",
        "AttentionSpec",
        "Check",
        "erf of float",
        "xor of bool",
    }
    assert not missing & {"cpu/matmul", "gpu/matmul", "MatmulSpec"}


def test_a_word_in_a_comment_asks_for_no_extension():
    def program(text):
        return program_text([KernelSource("k", text, (), (), (), (), (1, 1), 1)])

    assert "cl_khr_fp64" not in program("float x;  // double buffering")
    assert "cl_khr_fp64" in program("double x;  // a sum")
