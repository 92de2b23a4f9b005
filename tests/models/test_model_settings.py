"""What a model's files say is followed, as transformers and timm follow it, or is refused by name."""

import dataclasses
import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest

import portanet as pn
from portanet.errors import ArgumentError, FileFormatError
from portanet.models import filling as loader
from portanet.models import from_pretrained, text_file
from portanet.models.configs import read_config
from portanet.models.text import load_text_model
from tests.helpers.memory import resting_memory
from tests.helpers.tiny_models import LLAMA_CONFIG, add_tokenizer, publish, published_weights, tiny

TOKENS = [[3, 7, 2, 9, 5, 2, 11, 4]]


def logits(model):
    with pn.no_grad():
        return model(pn.asarray(TOKENS)).numpy()


def assert_same_logits(transformers, torch, folder):
    ours, theirs = from_pretrained(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    np.testing.assert_allclose(logits(ours), theirs(torch.asarray(TOKENS)).logits.detach().numpy(), atol=1e-4)
    return ours, theirs


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"num_attention_heads": 4}),
        ("gpt2", {"n_embd": 8, "hidden_size": 32, "n_layer": 3, "num_hidden_layers": 2}),
        ("gpt2", {"n_positions": 9, "max_position_embeddings": 50, "reorder_and_upcast_attn": True}),
        ("llama", {"rope_parameters": {"rope_theta": 7.0}, "layer_types": ["full_attention"] * 2, "is_causal": True}),
        ("llama", {"rope_parameters": {"rope_theta": 7.0}, "rope_scaling": {"rope_type": "default"}}),
    ],
)
def test_other_spellings_match_transformers(cpu, transformers, torch, tmp_path, family, settings):
    assert_same_logits(transformers, torch, publish(tiny(family), tmp_path, **settings))


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "setting",
    [
        {"is_causal": False},
        {"is_encoder_decoder": True},
        {"sliding_window": 4},
        {"attention_chunk_size": 4},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"per_layer_config": {"0": {"intermediate_size": 8}}},
        {"transformers_weights": "other.safetensors"},
        {"configuration_files": ["config.4.0.0.json"]},
        {"vocab_size": True},
        {"initializer_range": float("nan")},
        {"vocab_size": "x" * 1000},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_is_refused_by_name(model_type, setting):
    with pytest.raises(ArgumentError, match=next(iter(setting))) as raised:
        read_config({"model_type": model_type} | setting)
    assert len(str(raised.value)) < 150


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_every_field_of_transformers_config_is_read_or_known_to_change_nothing(transformers, family):
    unread = {"transformers_version", "dtype", "return_dict", "output_hidden_states", "use_cache", "pretraining_tp"}
    unread |= {"chunk_size_feed_forward", "reorder_and_upcast_attn", "id2label", "label2id", "problem_type"}
    unread |= {"bos_token_id", "eos_token_id", "pad_token_id"} - ({"pad_token_id"} if family == "llama" else set())
    kind = type(transformers.AutoConfig.for_model(family))
    names = {field.name for field in dataclasses.fields(kind)} | kind.attribute_map.keys()
    for name in (name for name in names - unread if not name.startswith("summary_")):  # those are for other heads
        with pytest.raises(pn.PortanetError, match="odd"):
            read_config({"model_type": family, name: "odd"})


@pytest.mark.parametrize(("padding", "is_tied"), [(2, False), (-258, False), (2, True)])
def test_the_padding_tokens_gradient_matches_transformers(cpu, transformers, torch, tmp_path, padding, is_tied):
    model = tiny("llama", num_hidden_layers=1, tie_word_embeddings=is_tied)
    ours, theirs = assert_same_logits(transformers, torch, publish(model, tmp_path, pad_token_id=padding))
    (ours(pn.asarray(TOKENS)) ** 2).mean().backward()
    (theirs(torch.asarray(TOKENS)).logits ** 2).mean().backward()
    found = ours.embed_tokens.weight.grad.numpy()
    np.testing.assert_allclose(found, theirs.model.embed_tokens.weight.grad.numpy(), atol=1e-5)
    assert found[2].any() == is_tied


def test_the_padding_tokens_row_starts_at_zero_and_need_not_exist(cpu):
    assert tiny("llama", pad_token_id=1).embed_tokens.weight.numpy().any(axis=1)[:3].tolist() == [True, False, True]
    assert read_config({"model_type": "llama", "pad_token_id": 32000})[1].pad_token_id is None


def test_a_padding_token_costs_no_copy_of_the_table(cpu):
    config = dataclasses.replace(LLAMA_CONFIG, vocab_size=50_000, tie_word_embeddings=True, pad_token_id=2)
    held = resting_memory()
    model = pn.nn.utils.skip_init(pn.models.Llama, config)
    assert pn.memory_stats().peak - held < 1.5 * 4 * model.embed_tokens.weight.size


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_head_of_its_own_is_kept_though_the_config_says_tied(cpu, tmp_path, family):
    model = tiny(family, tie_word_embeddings=False)
    loaded = from_pretrained(publish(model, tmp_path, tie_word_embeddings=True))
    np.testing.assert_array_equal(logits(loaded), logits(model))
    assert loaded.config == model.config


def test_one_number_makes_a_head_its_own(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_ELEMENTS_AT_A_TIME", 3000)
    model = tiny("gpt2", n_layer=1)
    weights = {name: each.astype(ml_dtypes.bfloat16) for name, each in published_weights(model).items()}
    weights["lm_head.weight"] = weights["wte.weight"].astype(np.float32)
    assert from_pretrained(publish(model, tmp_path, weights)).lm_head is None
    weights["lm_head.weight"][-1, -1] += 1e-3
    assert from_pretrained(publish(model, tmp_path, weights)).lm_head is not None


def test_a_model_that_was_fine_tuned_without_its_bases_head_still_opens(cpu, tmp_path):
    base = add_tokenizer(publish(tiny("gpt2", tie_word_embeddings=False), tmp_path / "base", tie_word_embeddings=True))
    tuned = tiny("gpt2")
    pn.save(text_file.to_dict(tuned, text_file.based_on(str(base))), tmp_path / "tuned")
    np.testing.assert_array_equal(logits(load_text_model(str(tmp_path / "tuned"))[0]), logits(tuned))


def test_a_weight_that_would_go_unused_is_refused(cpu, tmp_path):
    model = tiny("gpt2", n_layer=1)
    weights = published_weights(model)
    from_pretrained(publish(model, tmp_path, weights | {"transformer.ln_f.bias": weights["ln_f.bias"]}))
    with pytest.raises(FileFormatError, match=r"transformer\.ln_f\.bias .* two values"):
        from_pretrained(publish(model, tmp_path, weights | {"transformer.ln_f.bias": weights["ln_f.bias"] + 1}))


@pytest.mark.parametrize("name", ["wte.weight", "lm_head.weight"])
def test_float8_is_named(cpu, tmp_path, name):
    model = tiny("gpt2", n_layer=1)
    weights = published_weights(model)
    with pytest.raises(FileFormatError, match=f"{name} is quantized, to F8_E4M3"):
        from_pretrained(publish(model, tmp_path, weights | {name: np.ones((260, 32), ml_dtypes.float8_e4m3fn)}))


def write_an_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))


@pytest.mark.parametrize(
    ("name", "write", "kind"),
    [
        ("pytorch_model.bin", write_an_archive, r"(\w+ )?pickle"),
        ("old.pth", lambda path: path.write_bytes(pickle.dumps({"weight": [1.0]}, 2)), r"(\w+ )?pickle"),
        ("model.onnx", lambda path: path.write_bytes(b"\x08\x08\x12\x07pytorch\x1a\x052.1.0"), "ONNX"),
    ],
)
def test_weights_of_another_kind_are_named(cpu, tmp_path, name, write, kind):
    def assert_named(source):
        with pytest.raises(pn.PortanetError, match=f" is an? {kind}"):
            from_pretrained(source)

    write(path := tmp_path / name)
    assert_named(path)
    assert_named(tmp_path)
    from_pretrained(publish(tiny("gpt2", n_layer=1), tmp_path))
    path.replace(tmp_path / "model.safetensors")
    assert_named(tmp_path)


def test_a_git_lfs_pointer_is_named(cpu, tmp_path):
    (publish(tiny("gpt2"), tmp_path) / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(FileFormatError, match="git lfs pull"):
        from_pretrained(tmp_path)


def resnet(**settings):
    return read_config({"architecture": "resnet18", "num_classes": 3} | settings)[1]


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"labels": ["a", "b", "c"]}, "abc"),
        ({"label_names": ["a", "b", "c"], "pretrained_cfg": {"label_names": ["x", "y", "z"]}}, "abc"),
        ({"pretrained_cfg": {"label_names": ["x", "y", "z"], "num_classes": 1000}}, "xyz"),
        ({"label_names": {"2": "c", "0": "a"}}, "a1c"),
        ({"label_names": None, "model_args": {"in_chans": 3, "num_classes": 3, "global_pool": "avg"}}, "012"),
    ],
)
def test_timms_names_for_the_classes(settings, names):
    assert resnet(**settings).class_names == tuple(names)


def test_timms_photos_are_described_at_the_top_only_in_older_files():
    assert (resnet(crop_pct=0.5).crop_pct, resnet(crop_pct=0.5, pretrained_cfg={}).crop_pct) == (0.5, 0.875)
    assert resnet().interpolation == "bicubic"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"crop_mode": "squash"}, "crop_mode"),
        ({"pretrained_cfg": {"label_offset": 1}}, "pretrained_cfg.label_offset=1"),
        ({"pretrained_cfg": {"std": [1, 0, 1]}}, "pretrained_cfg.std cannot be"),
        ({"model_args": {"act_layer": "gelu"}}, "model_args.act_layer"),
        ({"model_args": {"num_classes": 4}}, "model_args.num_classes=4"),
        ({"labels": ["a"]}, "1 labels do not fit num_classes"),
        ({"label_names": {"cat": 0}}, "1 label_names do not fit num_classes"),
    ],
)
def test_timms_other_settings_are_refused_by_name(settings, message):
    with pytest.raises(pn.PortanetError, match=message):
        resnet(**settings)


def test_a_config_written_again_by_hand_reads_the_same(cpu, tmp_path):
    model = tiny("llama", num_hidden_layers=1)
    path = publish(model, tmp_path) / "config.json"
    settings = json.loads(path.read_text()) | {"rope_theta": 50, "rope_scaling": None, "comment": "é"}
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False), encoding="utf-8-sig", newline="\r\n")
    assert from_pretrained(tmp_path).config == model.config
