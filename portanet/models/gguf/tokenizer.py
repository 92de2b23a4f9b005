"""Reads the tokenizer in a GGUF file's metadata, to give the tokens that llama.cpp gives."""

from collections.abc import Mapping
from typing import Any

from portanet.errors import ArgumentError, FileFormatError
from portanet.models.gguf.file import GgufFile
from portanet.models.gguf.pipelines import PRE_TOKENIZERS, PreTokenizer, byte_level_steps, sentencepiece_steps
from portanet.models.settings import FLAG, INTEGER, TEXT, Kind, Settings
from portanet.models.tokenizer_files import Json, TokenizerFiles

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_REMEDY = "load the tokenizer from the model's original repository"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # a token's types

# GGUF's name for each role, as it spells it, and transformers'.
_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "unknown": "unk", "seperator": "sep", "padding": "pad"}
_USUAL_NUMBERS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
_OLD_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Files often leave out a role or mistake a type, so llama.cpp knows these control tokens by their texts.
_USUAL_TEXTS = {
    "eot": "<|eot_id|> <|im_end|> <|end|> <end_of_turn> <|endoftext|> <|end_of_text|> <EOT> _<EOT> [EOT] "
    f"<{_BAR}end▁of▁sentence{_BAR}> <end_of_utterance>",
    "eom": "<|eom_id|>",
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <PRE> ▁<PRE> <|code_prefix|> <|prefix|> "
    f"<{_BAR}fim▁begin{_BAR}>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <SUF> ▁<SUF> <|code_suffix|> <|suffix|> "
    f"<{_BAR}fim▁hole{_BAR}>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <MID> ▁<MID> <|code_middle|> <|middle|> "
    f"<{_BAR}fim▁end{_BAR}>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ENDING_TEXTS = (
    f"{_USUAL_TEXTS['eot']} <|eom_id|> <|eot|> </s> <eos> [EOS] <turn|> <|tool_response> <|return|> <|call|> <|calls|> "
    "<|flush|> [e~[ <|ifm|im_end|>"
)
_SHOWN_TEXTS = "<|channel|> <|message|> <|start|> <|constrain|>"  # which mark the parts of a reply
_KEEP_SPACES_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")


def _array_of(description: str, *types: type) -> Kind:
    """The items of a GGUF array have one type, so the first speaks for a vocabulary's worth."""
    return Kind(description, lambda value: isinstance(value, list) and all(type(x) in types for x in value[:1]))


_TEXTS = _array_of("a list of strings", str)
_INTEGERS = _array_of("a list of integers", int)
_NUMBERS = _array_of("a list of numbers", int, float)


def read_gguf_tokenizer(file: GgufFile) -> TokenizerFiles:
    try:
        return _read(file.metadata)
    except (ArgumentError, FileFormatError) as error:
        raise FileFormatError(f"cannot load the tokenizer of {file}: {error}") from None


def _read(metadata: Mapping[str, Any]) -> TokenizerFiles:
    settings = Settings(_under(_PREFIX, metadata), _PREFIX)
    model = _model(settings)
    pre_tokenizer = _pre_tokenizer(settings) if model == "gpt2" else None
    tokens = _Vocabulary(settings, _USUAL_NUMBERS[model])
    added = tokens.added(is_phi3=any(x in str(metadata.get("general.name")).lower() for x in ("phi-3", "phi3")))
    if pre_tokenizer:
        literal = [token["content"] for token in added if not token["special"]]
        steps = byte_level_steps(tokens.numbers, _required(settings, "merges", _TEXTS), pre_tokenizer, literal)
    else:
        scores = _for_each_token(settings, "scores", _NUMBERS, len(tokens.texts), 0)
        prefix_space = settings.get("add_space_prefix", FLAG, True)
        steps = sentencepiece_steps(tokens.numbers, scores, tokens.text_of("unknown"), prefix_space)
    before = _if_added(settings, tokens, "bos", pre_tokenizer is None or pre_tokenizer.adds_bos)
    after = _if_added(settings, tokens, "eos", False)
    return TokenizerFiles(
        pipeline={"version": "1.0", "added_tokens": added, "post_processor": _framing(before, after), **steps},
        added_tokens=[],
        special_tokens={f"{name}_token": text for role, name in _ROLES.items() if (text := tokens.text_of(role))},
        templates=_templates(metadata),
        settings={},
        end_tokens=tuple(tokens.ends),
        unused_tokens=frozenset(number for number, kind in enumerate(tokens.types) if kind == _UNUSED),
    )


class _Vocabulary:
    """The tokens, with their types and roles as llama.cpp corrects them."""

    def __init__(self, settings: Settings, usual_numbers: Mapping[str, int]) -> None:
        self.texts = [text or f"[EMPTY_{at}]" for at, text in enumerate(_required(settings, "tokens", _TEXTS))]
        self.numbers = dict(zip(self.texts, range(len(self.texts)), strict=True))
        if len(self.numbers) < len(self.texts):
            twice = next(text for at, text in enumerate(self.texts) if self.numbers[text] != at)
            raise FileFormatError(f"it has the token {twice!r:.60} twice; convert the model again, or {_REMEDY}")
        self.types = _for_each_token(settings, "token_type", _INTEGERS, len(self.texts), _NORMAL)
        self.roles: dict[str, int] = {}
        for role in _ROLES | _USUAL_TEXTS:
            stated = [settings.get(f"{name}_token_id", INTEGER) for name in (_OLD_NAMES.get(role, role), role)]
            if valid := [x for x in (*stated, usual_numbers.get(role)) if x is not None and 0 <= x < len(self.texts)]:
                self.roles[role] = valid[0]
            elif found := self._among(_USUAL_TEXTS.get(role, "")):
                self.roles[role], self.types[found[0]] = found[0], _CONTROL
        self.ends = self._find_ends()

    def text_of(self, role: str) -> str | None:
        return self.texts[self.roles[role]] if role in self.roles else None

    def added(self, is_phi3: bool) -> list[Json]:
        """Those that are found in a text before it is split. Phi-3's swallow the spaces after them."""
        flags = {"single_word": False, "lstrip": False, "normalized": False}
        return [
            {"id": number, "content": self.texts[number], "special": kind != _USER_DEFINED, **flags}
            | {"rstrip": is_phi3 and self.texts[number] not in _KEEP_SPACES_IN_PHI3}
            for number, kind in enumerate(self.types)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]

    def _among(self, texts: str) -> list[int]:
        return [self.numbers[text] for text in texts.split() if text in self.numbers]

    def _find_ends(self) -> list[int]:
        """The tokens that end generation, which become control tokens if their texts tell."""
        types = dict.fromkeys(self._among(_ENDING_TEXTS), _CONTROL)
        ends = dict.fromkeys([*(self.roles[role] for role in _ENDING_ROLES if role in self.roles), *types])
        # Where other tokens end a call and a turn, <|end|> only ends a part of one.
        if self._among("<|call|> <|calls|>") and self._among("<|return|> <|flush|>"):
            types |= dict.fromkeys(self._among("<|end|>"), _USER_DEFINED)
        if self._among("<|tool_response>"):  # Gemma's, whose </s> is HTML
            types |= dict.fromkeys(self._among("</s>"), _NORMAL)
        for number, kind in (types | dict.fromkeys(self._among(_SHOWN_TEXTS), _USER_DEFINED)).items():
            self.types[number] = kind
        return [number for number in ends if types.get(number, _CONTROL) == _CONTROL]


def _under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _required(settings: Settings, name: str, kind: Kind) -> Any:
    if (value := settings.get(name, kind)) is None:
        raise FileFormatError(f"it has no {_PREFIX}{name}; convert the model again, or {_REMEDY}")
    return value


def _for_each_token(settings: Settings, name: str, kind: Kind, count: int, default: int) -> list[Any]:
    values: list[Any] = settings.get(name, kind, [default] * count)
    if len(values) < count:
        raise FileFormatError(f"{_PREFIX}{name} has {len(values)} items for {count} tokens; use another copy")
    return values[:count]


def _model(settings: Settings) -> str:
    model: str = _required(settings, "model", TEXT)
    if model not in _USUAL_NUMBERS:
        raise FileFormatError(f"the tokenizer model {model!r:.60} is not supported, only llama and gpt2; {_REMEDY}")
    return model


def _pre_tokenizer(settings: Settings) -> PreTokenizer:
    if (name := _required(settings, "pre", TEXT)) not in PRE_TOKENIZERS:
        raise FileFormatError(f"the pre-tokenizer {name!r:.60} is not supported; {_REMEDY}")
    settings.refuse_other_than({"metaspace.prepend_scheme": "never"}, _REMEDY)
    return PRE_TOKENIZERS[name]


def _if_added(settings: Settings, tokens: _Vocabulary, role: str, default: bool) -> dict[str, int]:
    if not settings.get(f"add_{role}_token", FLAG, default):
        return {}
    if (text := tokens.text_of(role)) is None:
        raise FileFormatError(f"it adds a {role} token, but {_PREFIX}{role}_token_id names none; use another copy")
    return {text: tokens.roles[role]}


def _framing(before: dict[str, int], after: dict[str, int]) -> Json:
    """The step that puts these tokens around a text."""

    def framed(sequence: str) -> list[Json]:
        first, last = ([{"SpecialToken": {"id": text, "type_id": 0}} for text in side] for side in (before, after))
        return [*first, {"Sequence": {"id": sequence, "type_id": 0}}, *last]

    known = {text: {"id": text, "ids": [number], "tokens": [text]} for text, number in (before | after).items()}
    pair = framed("A") + framed("B")
    return {"type": "TemplateProcessing", "single": framed("A"), "pair": pair, "special_tokens": known}


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    keys = {"default": _TEMPLATE} | {name: f"{_TEMPLATE}.{name}" for name in _under(f"{_TEMPLATE}.", metadata)}
    return {name: template for name, key in keys.items() if (template := Settings(metadata).get(key, TEXT))}
