"""Writes a model as a GGUF file, so that portanet and llama.cpp can be given the same bytes with no download."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from portanet.bench.rows import Array
from portanet.models import LlamaConfig
from portanet.models.gguf.model import DIVISORS, NAMES, SANDWICH_NAMES
from portanet.models.gguf.pipelines import ALPHABET
from portanet.models.repository import hub_package

_TEMPLATE = "{% for each in messages %}{{ each.content }}<|im_end|>{% endfor %}"


def write_model(
    path: Path, architecture: str, config: LlamaConfig, weights: Mapping[str, Array], type_of: Callable[[str], str]
) -> Path:
    """`weights` have the model's names. `type_of` gives a matrix's type from its name in the file."""
    gguf = hub_package("gguf")
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in _settings(config).items():
        (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(f"{architecture}.{key}", value)
    _add_tokenizer(writer, config.vocab_size)
    if len(set(config.rope_divisors)) > 1:
        writer.add_tensor(DIVISORS, np.array(config.rope_divisors, np.float32))
    parts = {ours: theirs for theirs, ours in (SANDWICH_NAMES if config.sandwich_norms else NAMES).items()}
    for name, array in weights.items():
        *path_in_model, kind = name.split(".")
        layer = f"blk.{path_in_model[1]}." if path_in_model[0] == "layers" else ""
        part = parts[".".join(path_in_model[2:] if layer else path_in_model)]
        if architecture == "llama" and part in ("attn_q", "attn_k"):
            array = array.reshape(-1, 2, config.depth // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        key = f"{layer}{part}.{kind}"
        if array.ndim == 1:
            writer.add_tensor(key, array + 1 if config.zero_centered_norms else array)
        else:
            stored = gguf.GGMLQuantizationType[type_of(key).upper()]
            writer.add_tensor(key, gguf.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _settings(config: LlamaConfig) -> dict[str, Any]:
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.key_heads,
        "attention.key_length": config.depth,
        "attention.value_length": config.depth,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base": float(config.rope_theta),
        "rope.freq_base_swa": config.rope_local_base_freq,
        "rope.scaling.factor": float(config.rope_divisors[0]) if len(set(config.rope_divisors)) == 1 else None,
        "final_logit_softcapping": config.final_logit_softcapping,
    }
    return {key: value for key, value in settings.items() if value is not None}


def _add_tokenizer(writer: Any, size: int) -> None:
    """A token for each byte, an end token, and pairs of bytes for the rest."""
    letters = sorted(ALPHABET)
    pairs = list(itertools.islice(itertools.product(letters, letters), size - len(letters) - 1))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*letters, "<|im_end|>", *map("".join, pairs)])
    writer.add_token_merges(list(map(" ".join, pairs)))
    writer.add_bos_token_id(len(letters))
    writer.add_eos_token_id(len(letters))
    writer.add_chat_template(_TEMPLATE)
