"""The sweep calls every op that PyTorch has too, and gives both libraries the same problem."""

from types import SimpleNamespace

import numpy as np
import pytest

import portanet as pn
from portanet.bench.rows import ResultCheck
from portanet.bench.sweep import TOLERANCE, measure
from portanet.bench.sweep.operands import LAYOUTS
from portanet.bench.sweep.ops import OPS, RANDOM, WITHOUT_GRADIENT

VIEWS = """broadcast_arrays broadcast_to conj diagonal expand_dims matrix_transpose meshgrid moveaxis permute_dims
    positive real split squeeze unstack"""
NOT_IN_PYTORCH = """bit_linear cbrt clz logical_right_shift popc resize rotary sinusoidal_positions stable swiglu
    unique_all"""
NO_KERNEL = "asarray bitcast_convert empty empty_like from_dlpack"  # transfers, and what PyTorch does no work for
OTHER_NAMES = "full negate ones zeros"  # the kernels of full_like and negative


def test_no_op_is_left_out():
    modules = pn, pn.linalg, pn.nn.functional
    public = {name for each in modules for name in each.__all__ if getattr(getattr(each, name), "is_op", False)}
    assert public - OPS.keys() == set(f"{VIEWS} {NOT_IN_PYTORCH} {NO_KERNEL} {OTHER_NAMES}".split())


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:torch.searchsorted")
def test_both_libraries_compute_the_same(cpu, torch):
    ours = SimpleNamespace(module=pn, put=pn.asarray, get=np.array)
    theirs = SimpleNamespace(module=torch, put=torch.asarray, get=lambda tensor: tensor.detach().numpy())
    for number, name in enumerate(OPS):
        for layout, is_backward in (LAYOUTS[number % 4], False), (LAYOUTS[number % 3], name not in WITHOUT_GRADIENT):
            found, expected = (measure(name, layout, 256, is_backward, each, calls=0).result for each in (ours, theirs))
            assert found.shape == expected.shape
            assert name in RANDOM or ResultCheck.error(found, expected) <= TOLERANCE, (name, layout, is_backward)
