"""Between text and a language model's tokens."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

from portanet.errors import ArgumentError, FileFormatError
from portanet.models import chat, peft
from portanet.models.gguf.file import is_gguf, open_gguf
from portanet.models.gguf.tokenizer import read_gguf_tokenizer
from portanet.models.repository import Repository, hub_package
from portanet.models.tokenizer_files import TokenizerFiles, read_tokenizer_files, write_tokenizer_files

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MOST_BYTES = 4  # of a character, in UTF-8
_MOST_TOKENS = 1 << 32  # a model may have more tokens than its tokenizer, and those spare ones have no text
_LOOSELY_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_NO_TEMPLATE = "encode_chat: this model has no chat template; use encode, for a text to continue"


class Tokenizer(ABC):
    """A subclass has `encode` and `decode`."""

    has_chat_template = False
    end_tokens: tuple[int, ...] = ()
    """The tokens that end a text or a turn. A tuned model's own `end_tokens` may still be only those of its base."""
    _open_endings: tuple[str, ...] = (_UNFINISHED,)  # of a text that the next token may yet change

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    def encode_chat(self, messages: Sequence[Mapping[str, str]], *, add_generation_prompt: bool = True) -> list[int]:
        """The tokens that ask for the next reply. A message is a dict such as `{"role": "user", "content": "Hi"}`.

        Without `add_generation_prompt` they stop after the last message, as a chat to train on does.
        """
        raise ArgumentError(_NO_TEMPLATE)

    def decode_stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `tokens` in pieces, as they come. A character that takes several tokens waits for the last.

        `after` is the prompt, since whether a token starts with a space can depend on those before it.
        """
        settled = list(after)
        waiting: list[int] = []
        for token in tokens:
            waiting.append(token)
            if (piece := self._text_after(settled, waiting)) and not piece.endswith(self._open_endings):
                yield piece
                # The last piece is context enough for the next, unless it starts inside a character.
                settled = settled + waiting if self.decode(waiting).startswith(_UNFINISHED) else waiting
                waiting = []
        if piece := self._text_after(settled, waiting):
            yield piece

    def _text_after(self, settled: list[int], waiting: list[int]) -> str:
        known, text = self.decode(settled), self.decode(settled + waiting)
        if text.startswith(known):
            return text[len(known) :]
        if known.endswith(_UNFINISHED):  # the prompt stopped inside a character, so go back to where that starts
            shorter = (self.decode(settled[: len(settled) - cut]) for cut in range(_MOST_BYTES))
            return text[max(len(commonprefix([text, each])) for each in shorter) :]  # noqa: RUF071  (not of paths)
        return self.decode(waiting)  # a stray byte, with which some decoders spoil the whole characters before it


class PublishedTokenizer(Tokenizer):
    """A tokenizer.json, which the `tokenizers` package runs, and the files that come with it."""

    def __init__(self, files: TokenizerFiles, name: str) -> None:
        """`name` is for messages, such as "the tokenizer of model.gguf"."""
        package = hub_package("tokenizers")
        try:
            self._source = _built(package, files)
            self._tokenizer, self._run = _runnable(self._source, files)
        except Exception as error:  # it raises no narrower type
            reason = re.sub(r" at line \d+ column \d+", "", str(error))  # of the amended copy, which nobody sees
            raise FileFormatError(f"{name} is damaged ({reason}); use another copy") from None
        self._files = replace(files, pipeline={}, added_tokens=[])  # the package has its own copy of those
        self.has_chat_template = bool(files.templates)
        ends = dict.fromkeys(filter(None, map(files.special_tokens.get, ("eos_token", "eot_token"))))
        self.end_tokens = tuple(
            map(self._tokenizer.token_to_id, ends) if files.end_tokens is None else files.end_tokens
        )
        added = [token["content"] for token in files.pipeline.get("added_tokens", []) + files.added_tokens]
        self._to_sanitize = list(filter(str.strip, added)) if files.settings.get("sanitize_control_tokens") else []
        # As in transformers, which leaves BPE alone since it keeps a text's own spaces.
        self._cleans_up = files.settings.get("clean_up_tokenization_spaces") and "merges" not in files.pipeline["model"]
        if self._cleans_up:
            self._open_endings += tuple(each[:end] for each in _LOOSELY_SPACED for end in range(1, len(each)))

    def encode(self, text: str) -> list[int]:
        return list(self._encoding(text, add_special_tokens=True).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        used = [token for token in tokens_below(_MOST_TOKENS, tokens) if token not in self._files.unused_tokens]
        text = str(self._tokenizer.decode(used, skip_special_tokens=True))
        if self._cleans_up:
            for loose in _LOOSELY_SPACED:
                text = text.replace(loose, loose.strip())
        return text

    def encode_chat(self, messages: Sequence[Mapping[str, str]], *, add_generation_prompt: bool = True) -> list[int]:
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt)
        return list(self._encoding(text, add_special_tokens=False).ids)  # the template has written them

    def render_chat(self, messages: Sequence[Mapping[str, str]], *, add_generation_prompt: bool = True) -> str:
        """The text that `encode_chat` encodes."""
        if not self.has_chat_template:
            raise ArgumentError(_NO_TEMPLATE)
        text = chat.render(self._files.templates, messages, self._files.special_tokens, add_generation_prompt)
        _refuse_tokens(self._to_sanitize, str(messages), "sanitize_control_tokens")
        return text

    def encode_with_spans(self, text: str, spans: Iterable[range]) -> tuple[list[int], list[range]]:
        """The tokens, with none put around them, and for each span of `text`, those that hold any of its characters."""
        tokens = list(self._encoding(text, add_special_tokens=False).ids)
        cuts = [(self._cut(tokens, text[: each.start]), self._cut(tokens, text[: each.stop])) for each in spans]
        return tokens, [range(first, last + is_cut) for (first, _), (last, is_cut) in cuts]

    def save(self, folder: Path) -> None:
        """Write the files from which `load_tokenizer` and transformers' `AutoTokenizer` give the same tokens."""
        write_tokenizer_files(folder, replace(self._files, pipeline=json.loads(self._source.to_str())))

    def _cut(self, tokens: list[int], head: str) -> tuple[int, bool]:
        """How many of a text's tokens lie wholly in its `head`, and whether the next lies partly there.

        The package gives no offsets since its version 1.0, so the head is encoded by itself.
        """
        own = list(self._encoding(head, add_special_tokens=False).ids)
        count = shared = len(commonprefix([own, tokens]))  # noqa: RUF071  (not of paths)
        left, covered = len(self.decode(own[shared:])), 0  # what follows may have changed how the head's end is split
        while covered < left and count < len(tokens):
            covered = len(self.decode(tokens[shared : count + 1]))
            count += covered <= left
        return count, covered > left and len(self.decode(tokens[shared:count])) < left

    def _encoding(self, text: str, *, add_special_tokens: bool) -> Any:
        try:
            encoding = self._run(text, add_special_tokens=add_special_tokens)
        except TypeError:
            raise ArgumentError(f"encode: {text!r:.60} is not Unicode text; pass a valid string") from None
        if fill := self._files.special_tokens.get("fill_token"):
            _refuse_tokens([fill], text, "fill_token")
        return encoding


def load_tokenizer(name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """The tokenizer of a model that `from_pretrained` loads. It needs the `hub` extra, even for a folder or a file."""
    adapters = None if is_gguf(name_or_folder) else Repository(name_or_folder, revision)
    if adapters and (base := peft.base_of(adapters)) and not adapters.find("tokenizer.json"):
        files, name = _tokenizer_files(*base)
        own_templates = chat.read_templates(adapters, adapters.settings("tokenizer_config.json", required=False))
        return PublishedTokenizer(replace(files, templates=own_templates or files.templates), name)
    return PublishedTokenizer(*_tokenizer_files(name_or_folder, revision))


def _tokenizer_files(source: str | os.PathLike[str], revision: str | None) -> tuple[TokenizerFiles, str]:
    """And what errors call them."""
    if is_gguf(source):
        file = open_gguf(source, revision)
        return read_gguf_tokenizer(file), f"the tokenizer of {file}"
    repository = Repository(source, revision)
    return read_tokenizer_files(repository), f"the tokenizer.json of {repository}"


def tokens_below(limit: int, tokens: Sequence[int]) -> list[int]:
    numbers = [int(token) for token in tokens]
    for number in numbers:
        if not 0 <= number < limit:
            raise ArgumentError(f"decode: {number} is not one of the model's tokens; leave out padding and labels")
    return numbers


def _built(package: Any, files: TokenizerFiles) -> Any:
    tokenizer = package.Tokenizer.from_str(json.dumps(files.pipeline))
    tokenizer.add_tokens([package.AddedToken(**token) for token in files.added_tokens])
    return tokenizer


def _runnable(tokenizer: Any, files: TokenizerFiles) -> tuple[Any, Any]:
    """The form of the package's tokenizer that decodes, and the function that encodes with it."""
    splits_special = bool(files.settings.get("split_special_tokens"))
    if hasattr(tokenizer, "compile"):  # since tokenizers 1.0
        compiled = tokenizer.compile()
        return compiled, partial(compiled.encode, encode_special_tokens=splits_special)
    tokenizer.encode_special_tokens = splits_special
    return tokenizer, tokenizer.encode


def _refuse_tokens(tokens: Iterable[str], text: str, option: str) -> None:
    for token in tokens:
        if token in text:
            raise ArgumentError(
                f"the text holds {token}, to which the tokenizer's {option} applies, and that is not supported; "
                "leave the token out"
            )
