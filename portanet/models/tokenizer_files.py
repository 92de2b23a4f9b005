"""Reads tokenizer.json, and amends it by the files beside it as transformers' `AutoTokenizer` does.

transformers 5 builds a tokenizer of a named class afresh, and so loses any step or added token that only tokenizer.json
has. The model was trained with those, so here they are kept.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portanet.errors import FileAccessError, FileFormatError
from portanet.files.atomic import replacing
from portanet.models.chat import read_templates
from portanet.models.repository import Repository

Json = dict[str, Any]

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's mark for one
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_OF_TEXT = "<|endoftext|>"
_GPT2 = {"unk_token": _END_OF_TEXT, "bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, "add_prefix_space": False}
_LLAMA = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_INFILLING = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
_DEFAULTS_BY_CLASS: dict[str, Json] = {
    "GPT2Tokenizer": _GPT2,
    "GPTNeoXTokenizer": _GPT2 | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": _GPT2 | {"bos_token": None, "pad_token": _END_OF_TEXT},
    "LlamaTokenizer": _LLAMA,
    "CodeLlamaTokenizer": _LLAMA | _INFILLING | {"fill_token": "<FILL_ME>"},
}
_PLAIN_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend")
_USUAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# Settings that act outside tokenizer.json, and so are saved beside it.
_SAVED = (
    "split_special_tokens",
    "clean_up_tokenization_spaces",
    "sanitize_control_tokens",
    "model_max_length",
    "padding_side",
)


@dataclass(frozen=True)
class TokenizerFiles:
    pipeline: Json
    """tokenizer.json, with the steps that the settings ask for."""
    added_tokens: list[Json]
    """To be added to it in this order, each as the arguments of an `AddedToken`."""
    special_tokens: dict[str, str]
    """Those that have a name, such as "eos_token"."""
    templates: dict[str, str]
    settings: Json
    end_tokens: tuple[int, ...] | None = None
    """If they are not just those named "eos_token" and "eot_token"."""
    unused_tokens: frozenset[int] = frozenset()
    """They pad the vocabulary, and decode to nothing."""


def read_tokenizer_files(repository: Repository) -> TokenizerFiles:
    settings = repository.settings("tokenizer_config.json", required=False)
    kind = _class_name(repository, settings)
    templates = read_templates(repository, settings)
    renamed: Json = {}  # special tokens by their names
    numbered: Json = {}  # added tokens' numbers by their texts
    if "added_tokens_decoder" not in settings:  # which took the place of these two
        renamed = repository.settings("special_tokens_map.json", required=False)
        numbered = repository.settings("added_tokens.json", required=False)
    pipeline = repository.settings("tokenizer.json")  # last, so that a cache which has it has the others
    try:
        _refuse_unsupported(kind, settings)
        if kind == "LlamaTokenizer" and not _is_sentencepiece(pipeline):  # Llama 3's descendants often claim to be
            kind = ""
        settings = _DEFAULTS_BY_CLASS.get(kind, {}) | settings
        named = _named_tokens(settings, renamed)
        added = _added_tokens(pipeline, settings, renamed, numbered, list(named.values()))
        # Truncation and padding would change a prompt unseen.
        pipeline |= _amended_steps(kind, pipeline, settings) | {"truncation": None, "padding": None}
    except FileFormatError as error:
        raise FileFormatError(f"cannot load the tokenizer of {repository}: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise FileFormatError(f"the tokenizer.json of {repository} is damaged ({error!r}); use another copy") from None
    special = {name: token["content"] for name, token in named.items()}
    return TokenizerFiles(pipeline, added, special, templates, settings)


def write_tokenizer_files(folder: Path, files: TokenizerFiles) -> None:
    """`files.pipeline` has all the added tokens. The config names no model's class, so no reader amends it."""
    added = {str(token["id"]): _token("an added token", token) for token in files.pipeline["added_tokens"]}
    # To name an ordinary token would make it a special one, which changes how a text is split.
    texts = _texts(added.values())
    settings: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
    settings |= {name: text for name, text in files.special_tokens.items() if text in texts}
    settings |= {name: files.settings[name] for name in _SAVED if name in files.settings}
    lone = files.templates["default"] if list(files.templates) == ["default"] else None
    if files.templates and lone is None:
        settings["chat_template"] = [{"name": name, "template": each} for name, each in files.templates.items()]
    contents = {
        "tokenizer.json": json.dumps(files.pipeline, ensure_ascii=False),
        "tokenizer_config.json": json.dumps(settings, indent=2),
        "chat_template.jinja": lone,
        "chat_template.json": None,
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            if content is None:
                (folder / name).unlink(missing_ok=True)  # an earlier tokenizer's template would be taken for this one's
            else:
                with replacing(folder / name) as draft:
                    draft.write_bytes(content.encode())
    except OSError as error:
        raise FileAccessError(f"cannot save the tokenizer in {folder}: {error.strerror}") from None


def _class_name(repository: Repository, settings: Json) -> str:
    if not (name := settings.get("tokenizer_class")):
        model = repository.settings("config.json", required=False)
        name = model.get("tokenizer_class") or ("GPT2Tokenizer" if model.get("model_type") == "gpt2" else "")
    return str(name).removesuffix("Fast")


def _refuse_unsupported(kind: str, settings: Json) -> None:
    if settings.get("auto_map") and kind not in (*_DEFAULTS_BY_CLASS, *_PLAIN_CLASSES):
        raise FileFormatError(
            f"its auto_map asks for the model's own code, {kind}, which is never run; if tokenizer.json is enough, "
            "remove auto_map from tokenizer_config.json"
        )
    if settings.get("fast_tokenizer_files"):
        raise FileFormatError(
            "the option fast_tokenizer_files is not supported; save the newest of them as tokenizer.json, and remove "
            "the option from tokenizer_config.json"
        )
    for name in ("legacy", "add_prefix_space", "split_special_tokens", "clean_up_tokenization_spaces"):
        if settings.get(name) not in (None, True, False):
            raise FileFormatError(f"{name} cannot be {json.dumps(settings[name]):.60}; make it true or false")


def _token(where: str, stated: Any, **defaults: bool) -> Json:
    """A token is written as its text, or as an object that has the text and flags."""
    token = {"content": stated} if isinstance(stated, str) else stated
    if isinstance(token, dict) and isinstance(token.get("content"), str):
        flags = {name: token[name] for name in _FLAGS if token.get(name) is not None}
        if all(isinstance(flag, bool) for flag in flags.values()):
            return {"content": token["content"]} | defaults | flags
    raise FileFormatError(f"{where} cannot be {json.dumps(stated):.60}; give the token's text")


def _named_tokens(settings: Json, renamed: Json) -> dict[str, Json]:
    """The special tokens that have names, in the order in which those new to the vocabulary are numbered."""
    stated = {name: renamed.get(name, settings.get(name)) for name in _USUAL_TOKENS}
    for name, each in (settings | renamed).items():
        if name.endswith("_token") and name not in _USUAL_TOKENS:
            # For a non-standard name, a plain string in tokenizer_config.json outranks special_tokens_map.json.
            token = settings[name] if isinstance(settings.get(name), str) else each
            stated[name] = token if isinstance(token, str | dict) else None  # add_bos_token is no token
    for source in (settings, renamed):
        if isinstance(extra := source.get("extra_special_tokens"), dict):
            stated |= extra
    return {name: _token(name, each) for name, each in stated.items() if each is not None}


def _listed_tokens(source: Json, key: str) -> list[Json]:
    stated = source.get(key) or []
    if not isinstance(stated, list | dict):
        raise FileFormatError(f"{key} cannot be {json.dumps(stated):.60}; make it a list")
    return [_token(key, each, special=True) for each in stated] if isinstance(stated, list) else []


def _added_tokens(pipeline: Json, settings: Json, renamed: Json, numbered: Json, named: list[Json]) -> list[Json]:
    """Those that have numbers, and then the special tokens that are not among them."""
    # transformers 4 calls the nameless special tokens additional, and 5 extra.
    extra = _listed_tokens(settings, "extra_special_tokens") or _listed_tokens(settings, "additional_special_tokens")
    extra += _listed_tokens(renamed, "extra_special_tokens")
    in_pipeline = {token["id"]: _token("an added token", token) for token in pipeline.get("added_tokens", [])}
    if "added_tokens_decoder" in settings:
        stated = settings["added_tokens_decoder"] or {}
        if not isinstance(stated, dict) or not all(number.isdecimal() for number in stated):
            raise FileFormatError("added_tokens_decoder must map numbers to tokens; correct tokenizer_config.json")
        by_number = {int(number): _token(f"added token {number}", each) for number, each in stated.items()}
    else:
        if not all(isinstance(number, int) for number in numbered.values()):
            raise FileFormatError("added_tokens.json must map tokens to numbers; correct it")
        special = _texts(named + extra)
        by_number = {number: {"content": text, "special": text in special} for text, number in numbered.items()}
        by_number |= in_pipeline
    tokens = [by_number[number] for number in sorted(by_number)]
    known, have_names = _texts([*in_pipeline.values(), *tokens]), _texts(named)
    extra = extra or _listed_tokens(renamed, "additional_special_tokens")
    tokens += [token for token in named + extra if token["content"] not in known]
    return [token | {"special": True} if token["content"] in have_names else token for token in tokens]


def _texts(tokens: Iterable[Json]) -> set[str]:
    return {token["content"] for token in tokens}


def _amended_steps(kind: str, pipeline: Json, settings: Json) -> Json:
    prefix_space = settings.get("add_prefix_space")
    if kind in ("LlamaTokenizer", "CodeLlamaTokenizer") and _is_sentencepiece(pipeline):
        is_legacy = kind == "LlamaTokenizer" and bool(settings.get("legacy"))
        return _sentencepiece_steps(pipeline, prefix_space is None or bool(prefix_space), is_legacy)
    if kind in _PLAIN_CLASSES or prefix_space is None:
        return {}
    match _steps(pipeline, "pre_tokenizer"):
        case [{"type": "ByteLevel"} as step]:
            return {"pre_tokenizer": step | {"add_prefix_space": bool(prefix_space)}}
        case [*_, {"type": "ByteLevel", "add_prefix_space": False}] if prefix_space:
            raise FileFormatError(
                "add_prefix_space=true is not supported where tokenizer.json splits a text in several steps; remove "
                "it from tokenizer_config.json"
            )
    return {}


def _is_sentencepiece(pipeline: Json) -> bool:
    steps = _steps(pipeline, "pre_tokenizer") + _steps(pipeline, "decoder")
    return all(step["type"] != "ByteLevel" for step in steps)


def _sentencepiece_steps(pipeline: Json, prefix_space: bool, is_legacy: bool) -> Json:
    """A space goes before the text, and with `legacy` also after each special token in it."""
    scheme = "never" if not prefix_space else "always" if is_legacy else "first"
    marking = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    # Older files mark the spaces in the normalizer, and newer ones in the pre-tokenizer.
    normalizers = [
        step for step in _steps(pipeline, "normalizer") if SPACE not in (step.get("prepend"), step.get("content"))
    ]
    splitters = [step for step in _steps(pipeline, "pre_tokenizer") if step["type"] != "Metaspace"]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [marking, *splitters]} if splitters else marking,
        "decoder": sentencepiece_decoder(prefix_space),
    }


def sentencepiece_decoder(prefix_space: bool) -> Json:
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefix_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": decoders}


def _steps(pipeline: Json, stage: str) -> list[Json]:
    """A stage is nothing, one step or a sequence of them."""
    if (step := pipeline.get(stage)) is None:
        return []
    return list(step[stage.replace("_", "") + "s"]) if step["type"] == "Sequence" else [step]
