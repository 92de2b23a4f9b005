"""Quantized layers."""

import copy
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet import nn
from portanet.models import from_pretrained
from portanet.nn import functional as F
from tests.helpers.memory import resting_memory
from tests.helpers.tiny_models import publish, tiny


class Tied(nn.Module):
    def __init__(self):
        self.table, self.hidden, self.head = nn.Embedding(11, 40), nn.Linear(40, 40), nn.Linear(40, 11, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(pn.tanh(self.hidden(self.table(tokens))))


def tied():
    pn.manual_seed(0)
    return Tied()


@pytest.mark.parametrize(("format", "bits", "levels"), [("q8_0", 8.5, 254), ("q4_0", 4.5, 8)])
def test_a_weight_is_within_a_level_of_what_it_was(cpu, format, bits, levels):
    pn.manual_seed(0)
    layer = nn.Linear(64, 9)
    before = layer.weight.numpy()
    assert nn.quantize(layer, format) is layer
    assert 8 * layer.weight.blocks.size == bits * before.size
    error = np.abs(layer.weight.dequantize().numpy() - before).max() / np.abs(before).max()
    assert 0 < error <= 1 / levels + 2**-11  # the scale is itself rounded to `float16`


def test_outputs_and_gradients_are_those_of_the_decoded_weights(cpu, run):
    model, tokens = nn.quantize(tied(), "q4_0"), pn.asarray([[1, 10, 3]])
    plain = nn.dequantize(copy.deepcopy(model))
    assert (model.head.weight is model.table.weight, plain.head.weight is plain.table.weight) == (True, True)
    outputs = [run(each)(tokens) for each in (model, plain)]
    assert_allclose(*[each.detach().numpy() for each in outputs], atol=1e-5)
    for each in outputs:
        (each**2).sum().backward()
    assert_allclose(model.hidden.bias.grad.numpy(), plain.hidden.bias.grad.numpy(), rtol=1e-4, atol=1e-4)
    assert [name for name, _ in model.named_parameters()] == ["hidden.bias"]


@pytest.mark.long
def test_the_kernels_follow_transforms_and_odd_layouts_and_hold_no_decoded_copy(opencl):
    pn.manual_seed(0)
    layer = nn.quantize(nn.Linear(500, 300, bias=False), "q8_0")
    weights, x = layer.weight.dequantize().numpy(), pn.randn((500, 6))
    resting = resting_memory()
    assert_allclose(layer(x.T).numpy(), x.numpy().T @ weights.T, atol=1e-5)
    assert pn.memory_stats().peak - resting < weights.nbytes / 10
    gradients = pn.vmap(pn.grad(lambda row: layer(row).sum()))(x.T)
    assert_allclose(gradients.numpy(), np.tile(weights.sum(0), (6, 1)), atol=1e-5)
    blocks = layer.weight.blocks
    shifted = pn.concat([blocks.flatten()[:1], blocks.flatten()])[1:].reshape(blocks.shape)
    assert_array_equal(F.linear(x.T, nn.QuantizedWeight(shifted, "q8_0", 500)).numpy(), layer(x.T).numpy())


def test_it_saves_and_loads_only_as_its_own_format(cpu, tmp_path):
    model, tokens = nn.quantize(tied(), "q4_0"), pn.asarray([4, 5])
    pn.save(model.state_dict(), tmp_path / "model.safetensors")
    fresh = nn.quantize(Tied(), "q4_0")
    fresh.load_state_dict(pn.load(tmp_path / "model.safetensors"))
    assert_array_equal(fresh(tokens).numpy(), model(tokens).numpy())
    with pytest.raises(ValueError, match=r"weight\.q8_0 is missing"):
        nn.quantize(Tied(), "q8_0").load_state_dict(model.state_dict())


def test_a_weight_that_another_layer_needs_stays_in_floats(cpu):
    model = nn.quantize(tied(), "q8_0", targets=["hidden", "head"])
    assert [isinstance(each.weight, nn.QuantizedWeight) for each in model.children()] == [False, True, False]


def test_the_activations_keep_the_layers_precision(cpu):
    with pn.use_precision("bf16"):
        model = nn.quantize(Tied(), "q8_0")
    assert (model.table(pn.asarray([1])).dtype, model(pn.asarray([1])).dtype) == (pn.bfloat16, pn.bfloat16)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_loading_never_holds_the_floats(cpu, tmp_path, monkeypatch, family):
    monkeypatch.setattr("portanet.models.filling._ELEMENTS_AT_A_TIME", 6000)
    sizes = {"n_embd": 64} if family == "gpt2" else {"hidden_size": 64, "pad_token_id": 0, "tie_word_embeddings": True}
    model = tiny(family, vocab_size=8000, **sizes)
    from_pretrained(publish(model, tmp_path), quantize="q4_0")  # which compiles
    pn.empty_cache()
    tracemalloc.start()
    try:
        loaded = from_pretrained(tmp_path, quantize="q4_0")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * sum(4 * each.size for each in model.parameters())
    for name, expected in nn.quantize(model, "q4_0").state_dict().items():
        assert_array_equal(loaded.state_dict()[name].numpy(), expected.numpy())


def with_a_nan():
    model = tied()
    with pn.no_grad():
        model.hidden.weight[3, 3] = np.nan
    try:
        nn.quantize(model, "q4_0")
    finally:
        assert isinstance(model.table.weight, nn.Parameter)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: nn.quantize(tied(), "q4_k"), ValueError, "'q4_k' is not a format to quantize to; use q8_0 or q4_0"),
        (lambda: nn.quantize(nn.ReLU(), "q4_0"), ValueError, "ReLU has no nn.Linear"),
        (lambda: nn.quantize(tied(), "q4_0", targets=["haed"]), ValueError, "ends in 'haed'"),
        (with_a_nan, ValueError, "hidden.weight holds nan"),
        (lambda: nn.quantize(tied(), "q4_0")(pn.asarray([11])).numpy(), IndexError, "11 is not one of the 11 rows"),
        (lambda: nn.quantize(tied(), "q4_0").hidden(pn.ones(3)), ValueError, r"does not fit a weight of shape \(40, "),
        (lambda: nn.merge_lora(nn.add_lora(nn.quantize(tied(), "q4_0"), 2)), ValueError, "nn.dequantize first"),
        (lambda: nn.quantize(tied(), "q4_0").head.weight.T, AttributeError, "call dequantize"),
        (lambda: nn.QuantizedWeight(pn.zeros((2, 19), dtype=pn.uint8), "q4_0"), ValueError, "18 elements for each 32"),
        (lambda: nn.QuantizedWeight(pn.zeros((2, 18)), "q4_0"), TypeError, "uint8, not float32"),
    ],
)
def test_mistakes_name_the_cause(cpu, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
