"""Small kernels that share a launch, and what that saves a decoded token on a GPU."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet.conformance.subject import poisoned
from portanet.engines import (
    AttentionDropoutSpec,
    BundleSpec,
    ContractionSpec,
    DepthwiseSpec,
    Kernel,
    MatmulSpec,
    PaddedContractionSpec,
    QuantizedMatmulSpec,
    RowSpec,
    ScanSpec,
    SortSpec,
)
from portanet.engines.opencl.common import pooling
from portanet.engines.opencl.engine import OpenCLEngine
from portanet.engines.opencl.runtime.queue import Runtime
from portanet.models import GPT2, GPT2Config, Llama, LlamaConfig
from portanet.nn import functional as F
from portanet.workout.emulation import EmulatingEngine
from tests.helpers.engines import RowsInNumPy


class BundlesInNumPy(RowsInNumPy):
    """Runs a bundle's chains backwards, which would show if one needed another."""

    def describe(self):
        return replace(super().describe(), optional_families=frozenset({RowSpec, BundleSpec}))

    def compile(self, specs):
        alone = super().compile
        return [self._bundle(spec) if isinstance(spec, BundleSpec) else alone([spec])[0] for spec in specs]

    def _bundle(self, spec):
        members = [member for chain in spec.chains[::-1] for member in chain]
        kernels = self.compile([member.spec for member in members])

        def launch(regions, scalars):
            for member, kernel in zip(members, kernels, strict=True):
                kernel.launch(regions[member.first_region :], scalars[member.first_scalar :])

        return Kernel(spec.name, launch)


@pytest.fixture
def bundling():
    with pn.use_engine(pn.Device("bundles:0", BundlesInNumPy(), resolve=None)):
        yield


@pytest.fixture
def emulating(opencl, monkeypatch):
    """Makes a device with the GPU schedule."""
    monkeypatch.setenv("PORTANET_OPENCL_SCHEDULE", "gpu")
    engine = pn.asarray(0).device.engine
    return lambda kind=EmulatingEngine, **limits: pn.Device("emulating:0", kind(engine, **limits), resolve=None)


def test_random_programs_give_the_same_in_bundles(bundling):
    def program(small, large, places, steps):
        values = [small, large]
        for move, first, second in steps:
            a, b = values[first % len(values)], values[second % len(values)]
            if move == 0:
                a[places] = b[:2, :1]
            moves = [
                lambda a=a: a,
                lambda a=a, b=b: a - b[0, 0],
                lambda a=a: a + a.max(0),
                lambda a=a: a[::-1].T * 2,
                lambda a=a, b=b: a + b[places, 1].sum(),
                lambda a=a, b=b: a + (a @ a[0])[:, None] % 7 + (a.T @ a[0]) % 5 + b[1, 1],
            ]
            values.append(moves[move]())
        return values[::3] + values[-1:]

    rng = np.random.default_rng(0)
    with pn.profile() as profile:
        for _ in range(40):
            arrays = rng.integers(-9, 9, (3, 3)), rng.integers(-9, 9, (40, 40)), rng.integers(-3, 3, 2)
            steps = rng.integers(0, (6, 99, 99), (10, 3)).tolist()
            ours, theirs = [pn.asarray(each) for each in arrays], [pn.asarray(each, device="cpu") for each in arrays]
            found, expected = pn.jit(partial(program, steps=steps))(*ours), program(*theirs, steps)
            for one, other in zip(found + ours, expected + theirs, strict=True):
                assert_array_equal(one.numpy(), other.numpy())
    assert sum(kernel.name.startswith("bundle") for kernel in profile.kernels) > 40


def test_the_first_bad_index_is_the_one_reported_and_nothing_is_written(bundling):
    @pn.jit
    def write(x, y, first, second):
        x[first] = 1
        y[second] = 2

    x, y = pn.asarray(np.zeros(4)), pn.asarray(np.zeros(5))
    write(x, y, pn.asarray([0, 7]), pn.asarray([1, 2, 9]))
    with pytest.raises(IndexError, match="index 7 "):
        x.numpy()
    assert (x.tolist(), y.tolist()) == ([0] * 4, [0] * 5)


def test_products_with_one_vector_share_a_kernel(bundling):
    x, gate, up = (np.random.default_rng(n).standard_normal(shape) for n, shape in enumerate([50, (40, 50), (50, 40)]))
    given = [pn.asarray(each) for each in (x, gate, up)]
    with pn.profile() as profile:
        result = pn.jit(lambda x, gate, up: pn.tanh(x @ gate.T) * (x @ up))(*given)
    assert len(profile.kernels) == 1
    assert_allclose(result.numpy(), np.tanh(gate @ x) * (x @ up))


def test_a_branch_that_holds_a_barrier_is_a_loop_that_ends_with_one(emulating, monkeypatch):
    """Or PoCL stores past the end of a buffer, which only sometimes shows."""
    texts, build = [], Runtime.build
    monkeypatch.setattr(
        Runtime, "build", lambda self, sources: texts.extend(each.text for each in sources) or build(self, sources)
    )

    def program(x, y, places):
        return pn.take(x + 1, places, axis=1), y.sum(1)

    arrays = np.eye(8, dtype=np.float32), np.ones((40, 64), np.float32), np.arange(8)[::-1]
    with pn.use_engine(emulating()):
        taken, sums = pn.jit(program)(*map(pn.asarray, arrays))
    assert (taken.tolist(), sums.tolist()) == ((arrays[0][::-1] + 1).tolist(), [64] * 40)
    branches = re.findall(r"^    (?:else )?if \(get_group_id\(0\) <.*?^    }", "".join(texts), re.M | re.S)
    waiting = [each for each in branches if "barrier(" in each]
    assert {"group += 1)" in each for each in waiting} == {True, False}  # a chain, and a lone row kernel
    assert all("for (index_t group" in each.splitlines()[1] for each in waiting)
    assert all(re.search(r"barrier\(\w+\);[\s}]*$", each) for each in waiting)


@pytest.mark.parametrize("method", ["replacement", "compile"])
def test_a_subclass_still_sees_the_specs_that_it_replaces(emulating, method):
    seen = []

    def watch(self, given):
        seen.extend(map(type, given if method == "compile" else [given]))
        return getattr(OpenCLEngine, method)(self, given)

    watching = type("Watching", (OpenCLEngine,), {method: watch})
    device = emulating(lambda engine: watching(engine.device))
    x, image = (pn.asarray(np.ones(shape, np.float32), device=device) for shape in [(2, 2), (2, 4, 3, 3)])
    pn.jit(lambda x: (x @ x[0], x.T @ x[0]))(x)
    assert seen == [MatmulSpec, MatmulSpec]
    F.conv2d(image, image, padding=1)
    assert ContractionSpec in seen
    withheld = emulating().info.optional_families - device.info.optional_families
    assert withheld == {
        BundleSpec,
        DepthwiseSpec,
        PaddedContractionSpec,
        QuantizedMatmulSpec,
        AttentionDropoutSpec,
        SortSpec,
        ScanSpec,
        *pooling.FAMILIES,
    }


def smollm(layers):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return Llama(LlamaConfig(vocab_size=64, num_hidden_layers=layers, **sizes))


def gpt2(layers):
    return GPT2(GPT2Config(vocab_size=64, n_layer=layers))


@pytest.mark.long
@pytest.mark.parametrize(
    ("build", "precision", "compute_units"), [(smollm, "f32", 132), (smollm, "f16", 30), (gpt2, "f32", 132)]
)
def test_a_decoded_token_takes_nine_launches_a_layer(emulating, monkeypatch, build, precision, compute_units):
    queued, launch = [], Runtime.launch
    monkeypatch.setattr(
        Runtime, "launch", lambda self, tasks, *rest: queued.extend(tasks) or launch(self, tasks, *rest)
    )
    with pn.use_engine("cpu"), pn.use_precision(precision):
        pn.manual_seed(0)
        model = build(layers=3).eval()
        expected = model.generate([[1]], 3).tolist()
    steps = model.to(emulating(compute_units=compute_units)).stream([[1]], 3)
    tokens = [1, *next(steps), *next(steps)]
    queued.clear()
    assert [tokens + next(steps)] == expected
    assert 3 * 5 < len(queued) <= 3 * 9 + 4  # and the embedding, the last norm, the head and the draw


@pytest.mark.long
def test_idle_work_items_of_a_bundle_store_nothing(emulating):
    """PoCL can let those of the first member, whose teams have no row, write past the result."""
    with poisoned(emulating()) as device:
        sums = pn.jit(lambda a, b: (a.sum(1), b.sum(1)))(*(pn.asarray(np.ones((3, n), np.float32)) for n in (64, 96)))
        for each in sums:
            assert np.isnan(device.read(each._value.storage).view(np.float32)[3:]).all()
