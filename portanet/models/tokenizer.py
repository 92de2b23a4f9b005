"""Between text and a language model's tokens."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from portanet.errors import ArgumentError, FileFormatError
from portanet.models.repository import Repository, hub_package

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MOST_TOKENS = 1 << 32  # a model may have more tokens than its tokenizer, and those spare ones have no text


class Tokenizer(ABC):
    """A subclass has `encode` and `decode`."""

    has_chat_template = False

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The tokens that ask for the next reply. A message is a dict such as `{"role": "user", "content": "Hi"}`."""
        raise ArgumentError("encode_chat: this model has no chat template; use encode, for a text to continue")

    def decode_stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `tokens` in pieces, as they come. A character that takes several tokens waits for the last.

        `after` is the prompt, since whether a token starts with a space can depend on those before it.
        """
        settled = list(after[-8:])
        waiting: list[int] = []

        def fresh() -> str:
            return self.decode(settled + waiting)[len(self.decode(settled)) :]

        for token in tokens:
            waiting.append(token)
            if (piece := fresh()) and not piece.endswith(_UNFINISHED):
                yield piece
                settled, waiting = waiting, []
        if piece := fresh():
            yield piece


class PublishedTokenizer(Tokenizer):
    """A tokenizer.json, which the `tokenizers` package runs, and the chat template that comes with it."""

    def __init__(self, repository: Repository) -> None:
        text, package = repository.text("tokenizer.json"), hub_package("tokenizers")
        try:
            self._tokenizer = _ready(package.Tokenizer.from_str(text))
        except Exception as error:  # it raises no narrower type
            raise FileFormatError(
                f"the tokenizer.json of {repository} is damaged ({error}); use another copy"
            ) from None
        settings = repository.settings("tokenizer_config.json", required=False)
        self._template = _chat_template(repository, settings)
        self._special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.has_chat_template = self._template is not None

    def encode(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=True)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens_below(_MOST_TOKENS, tokens), skip_special_tokens=True))

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if self._template is None:
            return super().encode_chat(messages)
        # A template comes from whoever published the model, so it runs in Jinja's sandbox.
        jinja = hub_package("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        jinja.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        try:
            template = jinja.from_string(self._template)
            text = template.render(messages=messages, add_generation_prompt=True, **self._special)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ArgumentError(f"the model's chat template failed ({error}); pass the prompt as raw text") from None
        return self._encode(text, add_special_tokens=False)  # the template has written them

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except TypeError:
            raise ArgumentError(f"encode: {text!r:.60} is not Unicode text; pass a valid string") from None


def load_tokenizer(name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """The tokenizer of a model that `from_pretrained` loads. It needs the `hub` extra, even for a folder."""
    return PublishedTokenizer(Repository(name_or_folder, revision))


def tokens_below(limit: int, tokens: Sequence[int]) -> list[int]:
    numbers = [int(token) for token in tokens]
    for number in numbers:
        if not 0 <= number < limit:
            raise ArgumentError(f"decode: {number} is not one of the model's tokens; leave out padding and labels")
    return numbers


def _ready(tokenizer: Any) -> Any:
    """Without the truncation and padding that a file may ask for, which would change a prompt unseen."""
    if hasattr(tokenizer, "compile"):  # since tokenizers 1.0
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _chat_template(repository: Repository, settings: Mapping[str, Any]) -> str | None:
    if repository.find("chat_template.jinja"):
        return repository.text("chat_template.jinja")
    template = settings.get("chat_template")
    if isinstance(template, list):  # several, each with a name
        named = (each for each in template if isinstance(each, dict))
        template = next((each.get("template") for each in named if each.get("name") == "default"), None)
    return template if isinstance(template, str) else None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
