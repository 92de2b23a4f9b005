"""Llama's descendants, each against transformers on a tiny random model."""

import dataclasses
import json

import numpy as np
import pytest

import portanet as pn
from portanet.errors import FileFormatError
from portanet.models import from_pretrained
from portanet.models.configs import read_config
from portanet.models.llama_configs import as_published

pytestmark = pytest.mark.usefixtures("cpu")

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA3 = {"sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 9, "final_logit_softcapping": 4.0}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 500.0, "rope_local_base_freq": 20.0}
# As published files have them, which is mostly how transformers 4 wrote them.
CASES = {
    "llama3.1": ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "llama3.2": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 90.0}, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "mistral-0.3": ("mistral", {"sliding_window": None, "attention_bias": True}),
    "qwen2": ("qwen2", {"sliding_window": 3, "max_window_layers": 0}),
    "qwen2-sliding": ("qwen2", {"sliding_window": 3, "max_window_layers": 1, "use_sliding_window": True}),
    "qwen3": ("qwen3", {"attention_bias": True}),
    "gemma3": ("gemma3_text", GEMMA3),
}
TOKENS = np.random.default_rng(0).integers(1, 50, (2, 21))


def randomized(torch, model):
    """Norms and biases too, which start as ones or zeros and would hide a mistake."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model.eval()


def assert_same(torch, ours, theirs):
    with torch.no_grad(), pn.no_grad():
        expected = theirs(torch.asarray(TOKENS)).logits.numpy()
        np.testing.assert_allclose(ours(pn.asarray(TOKENS)).numpy(), expected, atol=1e-4)
        cache = ours.new_cache(2, 32)
        ours(pn.asarray(TOKENS[:, :20]), cache)
        np.testing.assert_allclose(ours(pn.asarray(TOKENS[:, 20:]), cache, 20).numpy(), expected[:, 20:], atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(transformers, torch, tmp_path, case):
    model_type, settings = CASES[case]
    stated = json.dumps({"model_type": model_type, **SIZES, **settings})
    (tmp_path / "config.json").write_text(stated)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = randomized(torch, transformers.AutoModelForCausalLM.from_config(config))
    theirs.save_pretrained(tmp_path)
    as_saved = from_pretrained(tmp_path)
    assert_same(torch, as_saved, theirs)
    (tmp_path / "config.json").write_text(stated)
    assert from_pretrained(tmp_path).config == as_saved.config


def test_gemma3_with_a_vision_tower_gives_its_text_model(transformers, torch, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=SIZES | GEMMA3, vision_config=vision | {"image_size": 4, "patch_size": 2}, mm_tokens_per_image=1
    )
    config.text_config.final_logit_softcapping = None  # which that class of transformers' does not apply
    theirs = randomized(torch, transformers.Gemma3ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path)
    assert_same(torch, from_pretrained(tmp_path), theirs)


@pytest.mark.parametrize("case", ["mistral", "qwen2", "qwen3", "gemma3"])
def test_a_config_is_written_as_it_is_read(case):
    model_type, settings = CASES[case]
    _, config = read_config({"model_type": model_type, **SIZES, **settings})
    assert as_published(config)["model_type"] == model_type
    assert read_config(as_published(config))[1] == config


def test_llama3s_scaling_is_recovered_from_the_divisors_that_a_gguf_file_has():
    scaling = LLAMA3 | {"factor": 32.0, "original_max_position_embeddings": 8192}
    _, config = read_config({"model_type": "llama", "head_dim": 64, "rope_theta": 5e5, "rope_scaling": scaling})
    stored = dataclasses.replace(config, rope_divisors=tuple(np.float32(config.rope_divisors).tolist()))
    assert as_published(stored)["rope_scaling"] == scaling
    with pytest.raises(FileFormatError, match="transformers has no model with these settings"):
        as_published(dataclasses.replace(config, rope_divisors=config.rope_divisors[::-1]))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model_type": "mixtral"}, "mixtral is not supported.*PyTorch device"),
        ({"model_type": "qwen3", "rope_scaling": {"rope_type": "yarn"}}, 'rope_type="yarn"'),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "with a sliding_window"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "num_hidden_layers": 10**12}, "too many"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, settings, said):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | settings))
    with pytest.raises(FileFormatError, match=said):
        from_pretrained(tmp_path)
