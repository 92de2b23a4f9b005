"""`from_pretrained`, on small random models and with no network. real_models.py has the published ones."""

import json
import sys
import tracemalloc
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import portanet as pn
from portanet.bench import torch_models
from portanet.bench.groups.inference import random_weights
from portanet.errors import DownloadError, FileFormatError, MissingFileError
from portanet.models import ResNet, ResNetConfig, from_pretrained
from portanet.models import filling as loader
from tests.helpers.tiny_models import publish, publish_resnet, published_weights, tiny, write

TOKENS = np.random.default_rng(0).integers(0, 90, (2, 21))
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 40}
LLAMA = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2, "head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 30.0}}


def logits(model):
    with pn.no_grad():
        return pn.jit(model)(pn.asarray(TOKENS)).numpy()


def agrees_with_transformers(transformers, torch, folder, family, settings, dtype="float32", prompt_length=21):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=90, bos_token_id=None, eos_token_id=None, **settings)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in theirs.parameters():  # so that no bias is zero and no norm is plain
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="10KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours, tokens = from_pretrained(folder), torch.asarray(TOKENS)
    assert not ours.training
    assert sum(each.size for each in ours.parameters() if each.requires_grad) == theirs.num_parameters()
    np.testing.assert_allclose(logits(ours), theirs(tokens).logits.detach().numpy(), atol=1e-4)
    tokens = tokens[:, :prompt_length]
    expected = theirs.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=12, do_sample=False)
    assert ours.generate(tokens.numpy(), 12).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("family", "settings", "dtype"),
    [("gpt2", GPT2, "float32"), ("llama", LLAMA | {"tie_word_embeddings": True}, "bfloat16")],
    ids=["gpt2", "llama"],
)
def test_language_models_match_transformers(each_engine, transformers, torch, tmp_path, family, settings, dtype):
    agrees_with_transformers(
        transformers, torch, tmp_path, family, settings, dtype, prompt_length=1
    )  # one program less


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", GPT2 | {"tie_word_embeddings": False, "n_inner": 20, "activation_function": "gelu"}),
        ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1, "num_key_value_heads": 4}),
    ],
    ids=["gpt2", "llama"],
)
def test_their_options_match_too(cpu, transformers, torch, tmp_path, family, settings):
    agrees_with_transformers(transformers, torch, tmp_path, family, settings)


def matches_pytorch(torch, model, weights):
    images = np.random.default_rng(0).standard_normal((2, 3, 45, 37), np.float32)
    expected = torch_models.resnet(
        torch, {name: torch.asarray(each) for name, each in weights.items()}, torch.asarray(images)
    )
    with pn.no_grad():
        np.testing.assert_allclose(pn.jit(model)(pn.asarray(images)).numpy(), expected.numpy(), atol=1e-4)


def test_a_resnet_matches_pytorch(cpu, torch, tmp_path):
    folder, weights = publish_resnet(tmp_path)
    model = from_pretrained(folder)
    matches_pytorch(torch, model, weights)
    assert model.conv1.weight._value.layout == pn.nn.Conv2d(3, 64, 7).weight._value.layout


def test_bottlenecks_match_pytorch(each_engine, torch):
    config = ResNetConfig(blocks=(2, 1, 1, 1), bottleneck=True, width=2, num_classes=5)
    model, weights = pn.nn.utils.skip_init(ResNet, config).eval(), random_weights(ResNet, config)
    model.load_state_dict(weights)
    matches_pytorch(torch, model, weights)


def test_the_quirks_of_older_files(cpu, tmp_path):
    model = tiny("gpt2", n_layer=1)
    weights = published_weights(model)
    masks = {"h.0.attn.bias": np.tri(50, dtype=bool)[None, None], "h.0.attn.masked_bias": np.float32(-1e4)}
    head = {"lm_head.weight": weights["wte.weight"]}
    only_head = {name: each for name, each in weights.items() if name != "wte.weight"} | head
    for stored in (weights | masks, {f"transformer.{name}": each for name, each in weights.items()} | head, only_head):
        loaded = from_pretrained(publish(model, tmp_path, stored, tie_word_embeddings=None, eos_token_id=7))
        np.testing.assert_array_equal(logits(loaded), logits(model))
        assert (loaded.lm_head, loaded.end_tokens) == (None, (7,))
    model = tiny("llama", num_hidden_layers=1)  # its rope_theta stands at the top
    stored = published_weights(model) | {"layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    np.testing.assert_array_equal(logits(from_pretrained(publish(model, tmp_path, stored))), logits(model))


@pytest.mark.parametrize(("precision", "dtype"), [("f32", pn.float32), ("f16", pn.float16)])
def test_loading_holds_one_copy_and_draws_no_random_number(cpu, tmp_path, monkeypatch, precision, dtype):
    monkeypatch.setattr(loader, "_ELEMENTS_AT_A_TIME", 60_000)  # which cuts up the table, and a transposed weight
    model = tiny("gpt2", vocab_size=8000, n_embd=128, n_layer=1)
    weights = {name: each.astype(ml_dtypes.bfloat16) for name, each in published_weights(model).items()}
    publish(model, tmp_path, weights)
    state = pn.get_rng_state()
    pn.empty_cache()
    tracemalloc.start()  # on the cpu engine, this sees the device's memory and the host's
    try:
        loaded = from_pretrained(tmp_path, precision)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1 < peak / sum(each.size * dtype.itemsize for each in loaded.parameters()) < 1.6
    assert pn.get_rng_state() == state
    assert {each.dtype for each in loaded.parameters()} == {dtype}
    for name, found in published_weights(loaded).items():
        np.testing.assert_array_equal(found, weights[name].astype(dtype.numpy))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "bert"}, "architecture bert is not supported"),
        ({"model_type": "resnet"}, "architecture resnet is not supported"),
        ({"architecture": "resnet50d"}, "architecture resnet50d is not supported"),
        ({}, "not named in config.json"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForTokenClassification"]}, "GPT2ForTokenClassification"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=true"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights=false"),
        ({"model_type": "gpt2", "activation_function": "mish"}, "activation_function='mish'"),
        ({"model_type": "gpt2", "n_embd": "wide"}, 'n_embd cannot be "wide"'),
        ({"model_type": "gpt2", "n_layer": 0}, "n_layer cannot be 0"),
        ({"model_type": "gpt2", "n_head": 7}, "n_head is 7"),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic"}}, 'rope_scaling.type="dynamic"'),
        ({"model_type": "llama", "rope_parameters": {"rope_type": "yarn"}}, 'rope_parameters.rope_type="yarn"'),
        ({"model_type": "llama", "rope_parameters": {"rope_type": "llama3"}}, "rope_parameters.factor is missing"),
        ({"model_type": "llama", "rope_interleaved": True}, "rope_interleaved=true"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architecture": "resnet18", "model_args": {"output_stride": 8}}, "output_stride"),
        ({"architecture": "resnet18", "pretrained_cfg": {"crop_mode": "squash"}}, 'crop_mode="squash"'),
        ({"architecture": "resnet18", "pretrained_cfg": {"input_size": [1, 8, 8]}}, "input_size"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(cpu, tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(FileFormatError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ln_f.bias": None}, "ln_f.bias is missing"),
        ({"extra": np.ones(1)}, "extra is not in the model"),
        ({"ln_f.bias": np.ones(1)}, r"ln_f.bias has shape \(1,\), not \(32,\)"),
        ({"ln_f.bias": np.ones(32, np.int8)}, "ln_f.bias is quantized"),
    ],
)
def test_weights_that_do_not_fit_are_named(cpu, tmp_path, change, message):
    model = tiny("gpt2", n_layer=1)
    weights = {name: each for name, each in (published_weights(model) | change).items() if each is not None}
    with pytest.raises(FileFormatError, match=message):
        from_pretrained(publish(model, tmp_path, weights))


def test_a_config_that_claims_more_layers_than_its_weights_hold_is_refused_unbuilt(cpu, tmp_path):
    write(tmp_path, {"model_type": "gpt2", "n_layer": 10**9}, {"wte.weight": np.ones(9)})
    with pytest.raises(FileFormatError, match="n_layer is 1000000000, for 1 tensors"):
        from_pretrained(tmp_path)


def test_missing_and_damaged_files(cpu, tmp_path):
    def refused(source, message, error=FileFormatError):
        with pytest.raises(error, match=message):
            from_pretrained(source)

    refused(tmp_path / "absent", "there is no folder", MissingFileError)
    refused(tmp_path, "has no config.json", MissingFileError)
    weights = write(tmp_path, {"model_type": "gpt2"}, {"wte.weight": np.ones(9)}) / "model.safetensors"
    refused(weights, "is a file")
    weights.write_bytes(weights.read_bytes()[:-1])
    refused(tmp_path, "damaged")
    weights.rename(tmp_path / "pytorch_model.bin")
    refused(tmp_path, "save them as safetensors", MissingFileError)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"wte.weight": "second.safetensors"}}')
    refused(tmp_path, "has no second.safetensors", MissingFileError)
    index.write_text('{"weight_map": {"wte.weight": "../other.safetensors"}}')
    refused(tmp_path, "outside its folder")
    for content in ["{", "[" * 100_000, "9" * 5000]:
        (tmp_path / "config.json").write_text(content)
        refused(tmp_path, "does not hold a JSON object")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "architectures": 5}', encoding="utf-8-sig")
    refused(tmp_path, "the architecture 5 is not supported")


def test_a_name_is_fetched_through_the_hub_client(cpu, tmp_path, monkeypatch):
    import huggingface_hub
    from huggingface_hub import errors

    def download(name, file, revision):
        if name == "mirrored/model" and not (tmp_path / file).exists():
            bare = OSError()
            bare.response = SimpleNamespace(status_code=404)
            raise errors.LocalEntryNotFoundError("not there") from bare
        if name == "someone/other":
            raise errors.LocalEntryNotFoundError("no connection\nand more")
        if revision != "v1" or not (tmp_path / file).exists():
            raise errors.EntryNotFoundError(file)
        return tmp_path / file

    model = tiny("gpt2", n_layer=1)
    publish(model, tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for name in ("someone/model", "mirrored/model"):  # neither has a generation_config.json
        assert from_pretrained(name, revision="v1").config == model.config
    with pytest.raises(DownloadError, match=r"someone/other is not a folder.*\(no connection\)"):
        from_pretrained("someone/other")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="hub extra"):
        from_pretrained("someone/model")
    assert from_pretrained(tmp_path).config == model.config


def test_a_language_model_that_lacks_a_part_cannot_be_built():
    class Headless(pn.models.LanguageModel):
        def embed(self, tokens, positions):
            return tokens

    with pytest.raises(TypeError, match=r"abstract.*blocks.*head"):
        Headless()
