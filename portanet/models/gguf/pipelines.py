"""The steps of a tokenizer.json that split and merge a text as llama.cpp's two main tokenizers do.

A GGUF file only names its pre-tokenizer. What each name means is in llama.cpp's src/llama-vocab.cpp.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from portanet.models.tokenizer_files import SPACE, Json, sentencepiece_decoder

_ENDINGS = r"'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows the case of ASCII letters only, and counts any other as both.
_UPPER, _LOWER = r"(?:(?![a-z])[\p{L}\p{M}])", r"(?:(?![A-Z])[\p{L}\p{M}])"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"

# GPT-2's character for each byte: its own if that is visible, and otherwise the next free one from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
ALPHABET = [chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256)]


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before it left."""
    ignore_merges: bool = False
    """Whether a word that is a token is taken whole, even if no merges lead to it."""
    adds_bos: bool = False
    """Unless the file says."""


PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": PreTokenizer((_GPT2,)),
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer((_LLAMA3,), True, True),
        "smaug-bpe dbrx": PreTokenizer((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan": PreTokenizer((_QWEN2,)),
        "tekken pixtral": PreTokenizer((_TEKKEN,), True, True),
    }.items()
    for name in names.split()
}


def byte_level_steps(
    vocabulary: Mapping[str, int], merges: Sequence[str], pre_tokenizer: PreTokenizer, literal: Iterable[str]
) -> Json:
    """GPT-2's BPE. The `literal` tokens are written as their text, and the others in its alphabet of bytes."""
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splitters = [_split(pattern, "Isolated") for pattern in pre_tokenizer.patterns]
    # The neighbours of a byte with no token must not merge. Only ASCII can be cut out, since tokenizers 1.0 splits
    # nothing once it is bytes.
    if lacking := "".join(f"\\x{byte:02x}" for byte in range(0x80) if ALPHABET[byte] not in vocabulary):
        splitters.append(_split(f"[{lacking}]", "Removed"))
    splitters.append(bytewise)
    alphabet = set(ALPHABET)
    respellers = [  # the decoder would take the é of such a token for one byte
        {"type": "Replace", "pattern": {"Regex": rf"\A{re.escape(token)}\z"}, "content": _in_alphabet(token)}
        for token in literal
        if not token.isascii() and alphabet.issuperset(token)
    ]
    merges = list(dict.fromkeys(merges))  # of a repeated one, the first rank counts
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": pre_tokenizer.ignore_merges},
        "decoder": {"type": "Sequence", "decoders": [*respellers, bytewise]} if respellers else bytewise,
    }


def sentencepiece_steps(
    vocabulary: Mapping[str, int], scores: Sequence[float], unknown: str | None, prefix_space: bool
) -> Json:
    """SentencePiece's BPE. With `prefix_space`, a space goes before the text and after each special token in it."""
    normalizers: list[Json] = [{"type": "Prepend", "prepend": SPACE}] if prefix_space else []
    normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})
    merges = _merges_by_score(vocabulary, scores)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True, "unk_token": unknown},
        "decoder": sentencepiece_decoder(prefix_space),
    }


def _merges_by_score(vocabulary: Mapping[str, int], scores: Sequence[float]) -> list[str]:
    """SentencePiece joins the two neighbours that make the best token, so each cut of a token in two is a merge.

    Of equal scores it takes the leftmost pair, which ranks cannot say. Putting longer tokens and longer left halves
    first comes to the same for a run of one character, such as Llama 2's spaces, since that grows from its left.
    """
    tokens = sorted((token for token in vocabulary if " " not in token), key=len, reverse=True)  # spaces are marked
    tokens.sort(key=lambda token: -scores[vocabulary[token]])
    known = set(tokens)  # in which a miss is quicker than in a dict
    return [
        f"{token[:cut]} {token[cut:]}"
        for token in tokens
        for cut in range(len(token) - 1, 0, -1)
        if token[cut:] in known and token[:cut] in known
    ]


def _split(pattern: str, behavior: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _in_alphabet(text: str) -> str:
    return "".join(ALPHABET[byte] for byte in text.encode())
