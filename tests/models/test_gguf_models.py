"""Models in GGUF files. `python -m tests.models.test_gguf_models` has llama.cpp work out the expected logits."""

import dataclasses
import json
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest

import portanet as pn
from portanet import nn
from portanet.bench.gguf_files import write_model
from portanet.bench.groups.inference import random_weights
from portanet.cli import main
from portanet.errors import FileFormatError, MissingFileError
from portanet.models import Llama, LlamaConfig, from_pretrained
from portanet.models.llama_configs import FAMILIES
from tests.helpers.gguf_writing import write_gguf
from tests.helpers.paths import FIXTURES

pytestmark = pytest.mark.usefixtures("cpu")

EXPECTED = FIXTURES / "llama-cpp-logits.json"
TOKENS = np.random.default_rng(0).integers(0, 256, 23).tolist()
SHOWN = 12  # logits of the last token
BASE = LlamaConfig(
    vocab_size=260,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    rope_theta=80.0,
)
GEMMA3 = {"hidden_act": "gelu_pytorch_tanh", "sliding_window": 5, "rope_local_base_freq": 20.0, "num_hidden_layers": 6}
CASES = {
    "llama3": ("llama", {"rope_divisors": (1, 1, 1.5, 3, 6, 8, 8, 8), "tie_word_embeddings": True}),
    "mistral": ("llama", {"sliding_window": 5}),  # which llama.cpp does not follow
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"qkv_bias": True, "head_dim": 8}),
    "qwen3": ("qwen3", {"qk_norm": True}),
    "gemma3": ("gemma3", {**FAMILIES["gemma3_text"].traits, **GEMMA3, "rope_divisors": (8,) * 8}),
}


def written(folder, case="llama3", kind="f32"):
    architecture, changes = CASES[case]
    config = dataclasses.replace(BASE, **changes)
    return write_model(folder / f"{case}.gguf", architecture, config, random_weights(Llama, config), lambda _: kind)


def logits(model):
    with pn.no_grad():
        return model(pn.asarray([TOKENS])).numpy()[0, -1]


def logits_of_llama_cpp(path):
    import llama_cpp

    model = llama_cpp.Llama(str(path), type_k=llama_cpp.GGML_TYPE_F32, type_v=llama_cpp.GGML_TYPE_F32, verbose=False)
    model.eval(TOKENS)
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (SHOWN,)).astype(float).round(5)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_llama_cpp(tmp_path, case):
    model = from_pretrained(written(tmp_path, case))
    for gelu in [each for each in model.modules() if isinstance(each, nn.GELU)]:  # llama.cpp's is a table of float16
        gelu.register_forward_pre_hook(lambda layer, given: given[0].astype(pn.float16).astype(pn.float32))
        gelu.register_forward_hook(lambda layer, given, out: out.astype(pn.float16).astype(pn.float32))
    np.testing.assert_allclose(logits(model)[:SHOWN], json.loads(EXPECTED.read_text())[case], atol=1e-3)


@pytest.mark.parametrize("kind", ["f16", "bf16", "q5_1"])
def test_matrices_stay_in_their_blocks(tmp_path, kind):
    model = from_pretrained(path := written(tmp_path, kind=kind))
    stored = sum(each.n_bytes for each in gguf.GGUFReader(path).tensors if each.name != "rope_freqs.weight")
    assert sum(each.size * each.dtype.itemsize for each in model.state_dict().values()) == stored
    assert {each.format for each in model.modules() if isinstance(each, nn.QuantizedWeight)} == {kind}
    assert model.end_tokens == (256,)


def test_a_file_is_quantized_again_if_that_is_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("portanet.models.filling._ELEMENTS_AT_A_TIME", 1500)
    expected = nn.quantize(nn.dequantize(from_pretrained(path := written(tmp_path, kind="f16"))), "q4_0")
    np.testing.assert_array_equal(logits(from_pretrained(path, quantize="q4_0")), logits(expected))


def test_the_commands_take_a_file(tmp_path, capsys):
    path = written(tmp_path, kind="q8_0")
    assert main(["generate", str(path), "Hi", "-n", "5", "--temperature", "0"]) == 0
    tokenizer = pn.models.load_tokenizer(path)
    prompt = tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    reply = from_pretrained(path).generate([prompt], 5)[0, len(prompt) :].tolist()
    assert capsys.readouterr().out == tokenizer.decode(reply) + "\n"
    with pytest.raises(MissingFileError, match=r"name it, as in .*llama3\.gguf"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("metadata", "tensors", "said"),
    [
        ({"general.type": "adapter"}, {}, 'general.type="adapter"'),
        ({"llama.expert_count": 8}, {}, "llama.expert_count=8"),
        ({"llama.rope.scaling.type": "yarn"}, {}, 'llama.rope.scaling.type="yarn"'),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count=8"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.block_count": 2**31}, {}, "not those of a model of 2147483648 layers"),
        ({"llama.feed_forward_length": 2**31}, {}, r"has shape \(64, 32\), not"),
        ({}, {"blk.0.ffn_up.weight": (np.zeros((64, 84), np.uint8), gguf.GGMLQuantizationType.Q2_K)}, "type Q2_K"),
        ({}, {"blk.0.attn_sinks.weight": np.zeros(4, np.float32)}, "attn_sinks.weight is not in the model"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, metadata, tensors, said):
    reader = gguf.GGUFReader(written(tmp_path))
    settings = {name: each.contents() for name, each in reader.fields.items() if name.startswith("llama.")}
    path = write_gguf(tmp_path / "odd.gguf", settings | metadata, {x.name: x.data for x in reader.tensors} | tensors)
    with pytest.raises(FileFormatError, match=said):
        from_pretrained(path)


def test_another_architecture_is_refused_by_name(tmp_path):
    path = write_model(tmp_path / "phi.gguf", "phi3", BASE, {}, str)
    with pytest.raises(FileFormatError, match=r"architecture phi3 is not supported.*PyTorch device"):
        from_pretrained(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [f'"{each}": {logits_of_llama_cpp(written(Path(scratch), each)).tolist()}' for each in CASES]
    EXPECTED.write_text("{\n" + ",\n".join(rows) + "\n}\n")
