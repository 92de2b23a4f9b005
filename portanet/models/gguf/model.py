"""A GGUF file's settings and tensors, as a `LlamaConfig` and the weights of a `Llama`. llama.cpp is the judge."""

import dataclasses
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

import portanet as pn
from portanet import nn
from portanet.engines.block_formats import BLOCK_FORMATS, GGUF_TYPES
from portanet.errors import FileFormatError
from portanet.models.filling import StoredWeight
from portanet.models.generation import sampling_arguments
from portanet.models.gguf.file import GgufFile, GgufTensor
from portanet.models.llama import FULL, SLIDING, LlamaConfig
from portanet.models.llama_configs import FAMILIES, every_nth_is_full
from portanet.models.settings import FLAG, NUMBER, POSITIVE, SIZE, TEXT, WHOLE, Kind, Settings, list_of

ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
"""Each with its `model_type`. Mistral's files say llama."""

NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
}
SANDWICH_NAMES = NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
DIVISORS = "rope_freqs.weight"

_TENSOR_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<part>\w+)\.(?P<kind>weight|bias)")
_LAYERS_OF_GEMMA3_27B = 62  # which alone divides its scores by another number than its depth, and no file says so
_PATTERN = Kind("a period or a list of flags", lambda value: SIZE.fits(value) or list_of(FLAG).fits(value))


def read_config(file: GgufFile) -> LlamaConfig:
    architecture = _architecture(file)
    prefix = f"{architecture}."
    settings = Settings({key.removeprefix(prefix): value for key, value in file.metadata.items()}, prefix)
    width, heads = settings.need("embedding_length", SIZE), settings.need("attention.head_count", SIZE)
    depth, layers = settings.get("attention.key_length", SIZE, width // heads), settings.need("block_count", SIZE)
    settings.refuse_other_than(
        {"expert_count": 0, "attention.causal": True, "pooling_type": 0, "rope.scaling.attn_factor": 1}
        | {"attention.value_length": depth, "rope.dimension_count": depth, "attention.scale": 0}
    )
    table, queries = (file.tensors.get(f"{name}.weight") for name in ("token_embd", "blk.0.attn_q"))
    if (
        depth % 2
        or not (table and table.shape and queries and queries.shape == (heads * depth, width))
        or layers > len(file.tensors)
    ):
        raise FileFormatError(
            f"its tensors are not those of a model of {layers} layers, width {width} and {heads} heads of {depth}"
        )
    biases: dict[str, Any] = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    biases = {name: key in file.tensors for name, key in biases.items()}
    config = LlamaConfig(
        vocab_size=table.shape[0],
        max_position_embeddings=settings.need("context_length", SIZE),
        hidden_size=width,
        intermediate_size=settings.need("feed_forward_length", SIZE),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=settings.get("attention.head_count_kv", SIZE, heads),
        head_dim=depth,
        rms_norm_eps=settings.need("attention.layer_norm_rms_epsilon", NUMBER),
        rope_theta=settings.get("rope.freq_base", POSITIVE, 10000.0),
        tie_word_embeddings="output.weight" not in file.tensors,
        rope_divisors=_rope_divisors(file, settings, depth // 2),
        **(biases | dict(FAMILIES[ARCHITECTURES[architecture]].traits)),
    )
    has_qkv_bias = "blk.0.attn_q.bias" in file.tensors and not config.attention_bias
    changes = _gemma3_settings(settings, config) if architecture == "gemma3" else {}
    return dataclasses.replace(config, qkv_bias=has_qkv_bias, **changes)


def read_weights(file: GgufFile, config: LlamaConfig) -> dict[str, StoredWeight]:
    """By the model's names. A tensor that it has no name for keeps the file's, and so is refused as the model fills."""
    names, weights = SANDWICH_NAMES if config.sandwich_norms else NAMES, {}
    is_llama = _architecture(file) == "llama"
    for key, tensor in file.tensors.items():
        _require_known_type(tensor)
        match = _TENSOR_NAME.fullmatch(key)
        if match and match["part"] in names:
            layer = f"layers.{match['layer']}." if match["layer"] else ""
            is_interleaved = is_llama and match["part"] in ("attn_q", "attn_k")
            shift = -1 if config.zero_centered_norms and match["part"].endswith("norm") else 0  # the file holds 1 + w
            weight = _stored(tensor, config.depth if is_interleaved else None, shift)
            weights[f"{layer}{names[match['part']]}.{match['kind']}"] = weight
        elif key != DIVISORS:
            weights[key] = _stored(tensor, None, 0)
    return weights


def _architecture(file: GgufFile) -> str:
    general = Settings(file.metadata)
    general.refuse_other_than({"general.type": "model"}, "give a model's own file")
    if (name := general.need("general.architecture", TEXT)) not in ARCHITECTURES:
        raise FileFormatError(
            f"the architecture {name} is not supported; GGUF files of {', '.join(ARCHITECTURES)} are. Other kinds of "
            "model run from their safetensors, with transformers on the PyTorch device (portanet-torch)"
        )
    return str(name)


def _require_known_type(tensor: GgufTensor) -> None:
    if tensor.type not in GGUF_TYPES:
        raise FileFormatError(
            f"{tensor.name} is of the type {tensor.type.upper()}, which portanet does not read; use a file of "
            f"{', '.join(GGUF_TYPES).upper()}, such as a Q4_K_M"
        )


def _gemma3_settings(settings: Settings, config: LlamaConfig) -> dict[str, Any]:
    layers, window = config.num_hidden_layers, settings.get("attention.sliding_window", WHOLE)
    pattern = settings.get("attention.sliding_window_pattern", _PATTERN, 6)
    types = every_nth_is_full(pattern, layers) if SIZE.fits(pattern) else [SLIDING if s else FULL for s in pattern]
    is_27b = layers == _LAYERS_OF_GEMMA3_27B
    return {
        "hidden_act": "gelu_pytorch_tanh",
        "sliding_window": window or None,
        "layer_types": tuple(types) if window else None,
        "rope_local_base_freq": settings.get("rope.freq_base_swa", POSITIVE, 10000.0),
        "query_pre_attn_scalar": config.hidden_size // config.num_attention_heads if is_27b else config.depth,
        "final_logit_softcapping": settings.get("final_logit_softcapping", NUMBER) or None,
    }


def _rope_divisors(file: GgufFile, settings: Settings, pairs: int) -> tuple[float, ...]:
    kind = settings.get("rope.scaling.type", TEXT, "linear")
    settings.refuse_other_than({"rope.scaling.type": kind if kind == "none" else "linear"})
    factor = settings.get("rope.scaling.factor", NUMBER, settings.get("rope.scale_linear", NUMBER))
    factor = factor if factor and kind == "linear" else 1
    if (stored := file.tensors.get(DIVISORS)) is None:
        return () if factor == 1 else (factor,) * pairs
    _require_known_type(stored)
    return tuple(factor * each for each in np.asarray(_stored(stored, None, 0).read(...)).ravel().tolist())


def _stored(tensor: GgufTensor, interleaved_depth: int | None, shift: int) -> StoredWeight:
    """llama.cpp's Llama turns neighbours in a head, and transformers' its two halves, so the file's rows interleave."""
    dtype, is_matrix = BLOCK_FORMATS[tensor.type].dtype.numpy, len(tensor.shape) == 2

    def in_order(rows: NDArray[Any]) -> NDArray[Any]:
        if interleaved_depth is None:
            return rows
        return rows.reshape(-1, interleaved_depth // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    def blocks(rows: Any = ...) -> Any:
        if rows is not ... and interleaved_depth is None:
            return tensor.read(rows).view(dtype)
        return in_order(tensor.read(slice(None)).view(dtype))[rows]

    def read(rows: Any) -> Any:
        if is_matrix:
            return nn.QuantizedWeight(pn.asarray(blocks(rows)), tensor.type).dequantize()
        stored = tensor.read(slice(None)).view(dtype)
        is_plain = not BLOCK_FORMATS[tensor.type].fields
        values = stored if is_plain else nn.QuantizedWeight(pn.asarray(stored), tensor.type).dequantize().numpy()
        return (in_order(values.astype(np.float32).ravel()) + np.float32(shift))[rows]

    return StoredWeight(tensor.name, tensor.shape, read, tensor.type, lambda: pn.asarray(blocks()))


def end_tokens(file: GgufFile) -> tuple[int, ...]:
    stated = (file.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return tuple(dict.fromkeys(token for token in stated if isinstance(token, int)))


def sampling(file: GgufFile) -> dict[str, Any]:
    """The arguments of `generate` that the publisher advises, if the file has any."""
    names = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p"}
    stated = {ours: file.metadata.get(f"general.sampling.{theirs}") for ours, theirs in names.items()}
    return sampling_arguments({"do_sample": any(each is not None for each in stated.values()), **stated})
