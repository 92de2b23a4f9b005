"""The GPU schedule's products, convolutions and attention, compiled for each vendor's GPU: `make test-portability`."""

import platform
import re
from dataclasses import replace
from itertools import product

import pytest
from gpu_compilers import (
    compile_for,
    groups_on_a_multiprocessor,
    has_matrix_instruction,
    loads_in_flight,
    why_not,
    wide_loads,
)
from gpu_report import DTYPES, TARGETS, WORKLOADS, kernels_of, schedule_for

from portanet.engines.opencl.common.source import program_text
from portanet.engines.opencl.gpu.products import ProductTiles
from portanet.engines.tuning import Case
from tests.helpers.availability import missing

pytestmark = pytest.mark.portability

AMD = [target for target in TARGETS if target.startswith("gfx")]
READS = r"(define ([ab])_READ\w*\(outer, k\)).*"
ONE_OF_EACH_VENDOR = ["gfx1100", "sm_80", "dg2"]


def compiled(target, source, right="", wrong=""):
    """With the text `wrong` planted in place of the pattern `right`, if there is one."""
    if target == "dg2" and platform.machine() != "x86_64":
        pytest.skip("Intel's compiler is for x86-64")
    if remedy := why_not(target):
        missing(f"Compiling for {target}", remedy)
    text = program_text([source])
    if right:
        text, count = re.subn(right, wrong, text)
        assert count, f"the kernel no longer holds {right}"
    return compile_for(target, text)


def product_for(target, dtype="f32"):
    (source,) = kernels_of("product", dtype, schedule_for(target))
    return source


def loads_of_a_slab(source):
    """A work-item's share of both operands."""
    return sum(map(int, re.findall(r"\b[ab]_LOADS = (\d+)", source.text)))


def compilation(target, workload, dtype):
    """RDNA4's kernels differ from RDNA3's by a few lines, and so do those of bfloat16 from those of float16."""
    is_variant = (target == "gfx1201" or dtype == "bf16") and workload not in ("product", "attention-128")
    is_variant |= workload == "decoding-iq4_nl" or (workload, dtype) == ("decoding-q6_k", "f16")
    return pytest.param(target, workload, dtype, marks=[pytest.mark.exhaustive] if is_variant else [])


@pytest.mark.parametrize(
    ("target", "workload", "dtype"), [compilation(*each) for each in product(TARGETS, WORKLOADS, DTYPES)]
)
def test_kernels_stay_in_registers_and_use_the_matrix_unit(target, workload, dtype):
    schedule = schedule_for(target)
    sources = kernels_of(workload, dtype, schedule)
    kernels = [compiled(target, source) for source in sources]
    assert {kernel.scratch for kernel in kernels} == {0}
    assert max(kernel.local_memory for kernel in kernels) <= schedule.local_memory
    if dtype != "f32" and schedule.capabilities.matrix_unit and not workload.startswith(("decoding", "softmax")):
        tiled = [kernel for source, kernel in zip(sources, kernels, strict=True) if "sum_fragment" in source.text]
        assert {has_matrix_instruction(kernel, dtype) for kernel in tiled} == {True}


@pytest.mark.parametrize("target", TARGETS)
def test_the_aligned_product_loads_128_bits_at_a_time(target):
    source = product_for(target)
    assert wide_loads(compiled(target, source)) >= loads_of_a_slab(source) > 0


@pytest.mark.parametrize("target", AMD)
def test_a_whole_slab_is_on_its_way_while_the_last_is_multiplied(target):
    source = product_for(target)
    assert loads_in_flight(compiled(target, source)) >= loads_of_a_slab(source) > 1


def test_two_groups_of_the_product_fit_an_nvidia_multiprocessor():
    source = product_for("sm_80")
    assert groups_on_a_multiprocessor(compiled("sm_80", source), source.group_size) >= 2


# Planted faults


@pytest.mark.parametrize("target", ONE_OF_EACH_VENDOR)
def test_sums_that_live_in_memory_would_be_noticed(target):
    """An array whose loops are not unrolled is indexed at run time."""
    assert (
        compiled(target, product_for(target), r"(define EACH\(i, count\)) \S+", r'\1 _Pragma("unroll 1")').scratch > 0
    )


def test_a_spill_would_be_noticed():
    limited = "__kernel __attribute__((amdgpu_num_vgpr(32)))"
    assert compiled("gfx1030", product_for("gfx1030"), "__kernel", limited).scratch > 0


@pytest.mark.parametrize("target", ONE_OF_EACH_VENDOR)
def test_narrow_loads_would_be_noticed(target):
    apart = r"\1 (float4)(" + ", ".join(rf"\2_start[\2_OFFSET(outer, k) + {at}]" for at in (0, 2, 4, 6)) + ")"
    assert wide_loads(compiled(target, product_for(target), READS, apart)) == 0


@pytest.mark.parametrize("target", AMD)
def test_loads_that_are_waited_for_one_by_one_would_be_noticed(target):
    waiting = r"\1 *(volatile __global const float4 *)(\2_start + \2_OFFSET(outer, k))"
    assert loads_in_flight(compiled(target, product_for(target), READS, waiting)) == 0


def test_a_product_that_crowds_a_multiprocessor_would_be_noticed():
    """Eight warps with as many sums each."""
    tiles = {Case(): ProductTiles(256, 128, 64, 64, slab=8, buffers=2)}
    (source,) = kernels_of("product", "f32", replace(schedule_for("sm_80"), tiles=tiles))
    assert groups_on_a_multiprocessor(compiled("sm_80", source), source.group_size) < 2


@pytest.mark.parametrize("target", ONE_OF_EACH_VENDOR)
def test_the_lack_of_the_matrix_instruction_would_be_noticed(target):
    schedule = schedule_for(target)
    plain = replace(schedule, capabilities=replace(schedule.capabilities, matrix_unit=None))
    assert not has_matrix_instruction(compiled(target, *kernels_of("product", "f16", plain)), "f16")
    assert not has_matrix_instruction(compiled(target, product_for(target, "bf16")), "f16")
