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
    own = {"model_type": type(model).__name__.lower(), **dataclasses.asdict(model.config)}
    return write(folder, own | settings, published_weights(model) if weights is None else weights)


def add_tokenizer(folder, **settings):
    """One token for each byte, and then <end>, which is 256."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", **settings}))
    return folder


def publish_resnet(folder, **settings):
    """A whole ResNet-18, the smallest that has a name, for small pictures."""
    config = ResNetConfig(num_classes=settings.get("num_classes", 1000))
    photos = {"input_size": [3, 32, 32], "crop_pct": 0.8, "interpolation": "bicubic", "mean": [0.5, 0.4, 0.3]}
    weights = random_weights(ResNet, config)
    return write(folder, {"architecture": "resnet18", "pretrained_cfg": photos} | settings, weights), weights
