"""Between a `LlamaConfig` and the `config.json` of each family that it covers, as transformers reads that."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from portanet.errors import ArgumentError, FileFormatError
from portanet.models.llama import FULL, SLIDING, LlamaConfig
from portanet.models.settings import FLAG, INTEGER, POSITIVE, SIZE, TEXT, WHOLE, Settings, filled, list_of


class Family(NamedTuple):
    """`traits` are what its code does whatever the file says, and `defaults` are for what the file leaves out."""

    name: str
    traits: Mapping[str, Any]
    defaults: Mapping[str, Any]


_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_GEMMA3 = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "rope_theta": 1e6,
    "sliding_window": 4096,
}
_GEMMA3_TRAITS = dict.fromkeys(["qk_norm", "sandwich_norms", "zero_centered_norms", "scale_embeddings"], True)

FAMILIES = {
    "llama": Family("Llama", {}, {}),
    "mistral": Family("Mistral", _NO_BIASES, _MISTRAL | {"sliding_window": 4096}),
    "qwen2": Family("Qwen2", _NO_BIASES | {"qkv_bias": True}, _QWEN),
    "qwen3": Family("Qwen3", {"mlp_bias": False, "qk_norm": True}, _QWEN | {"head_dim": 128}),
    "gemma3_text": Family("Gemma3", {"mlp_bias": False, **_GEMMA3_TRAITS}, _GEMMA3),
}
"""By `model_type`."""

_NAMES = [field.name for field in dataclasses.fields(LlamaConfig)]
_STATED_PLAINLY = _NAMES[: _NAMES.index("pad_token_id")]
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def read_llama_config(model_type: str, given: Settings) -> LlamaConfig:
    family = FAMILIES[model_type]
    settings = Settings({**family.defaults, **given.values}, given.path)
    settings.refuse_other_than({"rope_interleaved": False, "partial_rotary_factor": 1})
    # Older files have rope_theta at the top, and the rest under rope_scaling.
    rope = settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")
    config = filled(LlamaConfig, settings, _STATED_PLAINLY, family.traits)
    if model_type == "gemma3_text":
        config, rope = _with_gemma3_settings(config, settings)
    else:
        config = dataclasses.replace(config, **_windows(model_type, settings, config.num_hidden_layers))
    theta = rope.get("rope_theta", POSITIVE, config.rope_theta)
    # Some files say -1, which counts from the end. Others give a token that the table has no row for.
    padding = settings.get("pad_token_id", INTEGER)
    has_a_row = padding is not None and -config.vocab_size <= padding < config.vocab_size
    longest = settings.get("original_max_position_embeddings", SIZE)
    divisors = _rope_divisors(rope, theta, config, longest)
    return dataclasses.replace(
        config, rope_theta=theta, rope_divisors=divisors, pad_token_id=padding if has_a_row else None
    )


def every_nth_is_full(period: int, layers: int) -> tuple[str, ...]:
    return tuple(SLIDING if (layer + 1) % period else FULL for layer in range(layers))


def _windows(model_type: str, settings: Settings, layers: int) -> dict[str, Any]:
    stated, window = tuple(settings.get("layer_types", list_of(TEXT), ())), settings.get("sliding_window", SIZE)
    if model_type == "llama":
        settings.refuse_other_than({"sliding_window": None, "layer_types": [FULL] * len(stated)})
        return {}
    if model_type == "mistral":
        return {"sliding_window": window, "layer_types": stated or None}
    if not (window and settings.get("use_sliding_window", FLAG)):
        return {"layer_types": stated if SLIDING in stated else None}
    first = settings.get("max_window_layers", WHOLE, 28)
    usual = tuple(SLIDING if layer >= first else FULL for layer in range(_at_most_thousands(layers)))
    return {"sliding_window": window, "layer_types": stated or usual}


def _with_gemma3_settings(config: LlamaConfig, settings: Settings) -> tuple[LlamaConfig, Settings]:
    """The config, and the rotary settings of the layers that do not slide."""
    settings.refuse_other_than({"use_bidirectional_attention": False, "attn_logit_softcapping": None})
    by_type = settings.section("rope_parameters")
    local, full = by_type.section(SLIDING), by_type.section(FULL)
    local.refuse_other_than({"rope_type": "default", "type": "default", "partial_rotary_factor": 1})
    if scaling := settings.section("rope_scaling").values:
        full = Settings({**full.values, **scaling}, f"{settings.path}rope_scaling.")
    usual = every_nth_is_full(
        settings.get("sliding_window_pattern", SIZE, 6), _at_most_thousands(config.num_hidden_layers)
    )
    changes = {
        "hidden_act": settings.get("hidden_activation", TEXT, "gelu_pytorch_tanh"),
        "sliding_window": settings.get("sliding_window", SIZE),
        "layer_types": tuple(settings.get("layer_types", list_of(TEXT), usual)),
        "rope_local_base_freq": local.get("rope_theta", POSITIVE, settings.get("rope_local_base_freq", POSITIVE, 1e4)),
        "query_pre_attn_scalar": settings.get("query_pre_attn_scalar", POSITIVE, 256),
        "final_logit_softcapping": settings.get("final_logit_softcapping", POSITIVE),
    }
    return dataclasses.replace(config, **changes), full


def _at_most_thousands(count: int) -> int:
    """A damaged file must not make a list as long as it likes."""
    if count > 10_000:
        raise ArgumentError(f"{count} is too many for a number of layers or a head_dim")
    return count


def _rope_divisors(rope: Settings, theta: float, config: LlamaConfig, longest: int | None) -> tuple[float, ...]:
    key = "rope_type" if rope.values.get("rope_type") is not None else "type"
    kind = rope.get(key, TEXT, "default")
    rope.refuse_other_than({key: kind if kind in ("linear", "llama3") else "default"})
    rope.refuse_other_than({"partial_rotary_factor": 1, FULL: None})
    if kind == "default":
        return ()
    factor, pairs = rope.need("factor", POSITIVE), _at_most_thousands(config.depth) // 2
    if kind == "linear":
        return (factor,) * pairs
    low, high = rope.need("low_freq_factor", POSITIVE), rope.need("high_freq_factor", POSITIVE)
    longest = longest or rope.get("original_max_position_embeddings", SIZE, config.max_position_embeddings)

    def divisor(pair: int) -> float:
        """Llama 3.1 slows the pairs that turned under `low` times in the old context, and keeps those over `high`."""
        turns = longest * theta ** (-2 * pair / config.depth) / (2 * math.pi)
        kept = 0 if turns <= low else 1 if turns >= high else (turns - low) / (high - low)
        return float(1 / ((1 - kept) / factor + kept))

    return tuple(map(divisor, range(pairs)))


def as_published(config: LlamaConfig) -> dict[str, Any]:
    """A `config.json` that `read_llama_config` and transformers read as this config."""
    stated = {name: getattr(config, name) for name in (*_STATED_PLAINLY, "pad_token_id", "sliding_window")}
    stated |= {"num_key_value_heads": config.key_heads, "head_dim": config.depth}
    factor = max(config.rope_divisors, default=1)
    scalings = [{"rope_type": "linear", "factor": factor}, {"rope_type": "llama3", "factor": factor, **_LLAMA3_ROPE}]
    gemma3 = {
        "hidden_activation": config.hidden_act,
        "layer_types": [SLIDING if config.window(layer) else FULL for layer in range(config.num_hidden_layers)],
        **{each: getattr(config, each) for each in ("rope_local_base_freq", "query_pre_attn_scalar")},
        "final_logit_softcapping": config.final_logit_softcapping,
    }
    for model_type, family in FAMILIES.items():
        names = {"model_type": model_type, "architectures": [f"{family.name}ForCausalLM"]}
        for scaling in scalings if config.rope_divisors else [None]:
            values = names | stated | {"rope_scaling": scaling} | (gemma3 if model_type == "gemma3_text" else {})
            if _is_read_as(model_type, values, config):
                return values
    raise FileFormatError("transformers has no model with these settings, such as its rotary frequencies")


def _is_read_as(model_type: str, values: Mapping[str, Any], config: LlamaConfig) -> bool:
    def computed(each: LlamaConfig) -> object:
        """Without what can be said in more than one way."""
        plain = dict.fromkeys(["num_key_value_heads", "head_dim", "layer_types", "rope_divisors"])
        windows = list(map(each.window, range(each.num_hidden_layers)))
        return dataclasses.asdict(each) | plain, each.key_heads, each.depth, windows

    try:
        read = read_llama_config(model_type, Settings(values))
    except ArgumentError:
        return False
    divisors = zip(read.rope_divisors, config.rope_divisors, strict=True)  # a GGUF file has them as float32
    return computed(read) == computed(config) and all(math.isclose(*pair, rel_tol=1e-5) for pair in divisors)
