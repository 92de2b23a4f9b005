"""Small random models, in folders laid out as the Hugging Face hub's are."""

import dataclasses
import json

import numpy as np
import safetensors.numpy

import portanet as pn
from portanet.bench.groups.inference import random_weights
from portanet.models import GPT2, GPT2Config, Llama, LlamaConfig, ResNet, ResNetConfig

GPT2_CONFIG = GPT2Config(vocab_size=260, n_positions=50, n_embd=32, n_layer=2, n_head=2, initializer_range=0.3)
LLAMA_CONFIG = LlamaConfig(
    vocab_size=260,
    max_position_embeddings=200,
    hidden_size=24,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    rope_theta=50.0,
    initializer_range=0.3,
)
CHAT_TEMPLATE = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{{ eos_token }}{% endfor %}"
CHAT_TEMPLATE += "{% if add_generation_prompt %}[assistant]{% endif %}"


def tiny(family, **changes):
    pn.manual_seed(0)
    build, config = {"gpt2": (GPT2, GPT2_CONFIG), "llama": (Llama, LLAMA_CONFIG)}[family]
    return build(dataclasses.replace(config, **changes)).eval()


def published_weights(model):
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    return {name: array.T if ".c_" in name else array for name, array in weights.items()}


def write(folder, settings, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    return folder


def publish(model, folder, weights=None, **settings):
    config = {"model_type": type(model).__name__.lower(), **dataclasses.asdict(model.config)}
    return write(folder, config | settings, published_weights(model) if weights is None else weights)


def add_tokenizer(folder, **settings):
    """One token for each byte, and then <end>, which is 256. It is written out, as tokenizers' builders change."""
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])  # GPT-2's stand-ins for the bytes
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": {letter: number for number, letter in enumerate(alphabet)}, "merges": []},
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
        "added_tokens": [{"id": 256, "content": "<end>", "special": True, **flags}],
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", **settings}))
    return folder


def publish_resnet(folder, **settings):
    """A whole ResNet-18, the smallest that has a name, for small pictures."""
    config = ResNetConfig(num_classes=settings.get("num_classes", 1000))
    photos = {"input_size": [3, 32, 32], "crop_pct": 0.8, "interpolation": "bicubic", "mean": [0.5, 0.4, 0.3]}
    weights = random_weights(ResNet, config)
    return write(folder, {"architecture": "resnet18", "pretrained_cfg": photos} | settings, weights), weights
