"""A chat with a language model."""

from collections.abc import Iterator
from typing import Any

from portanet.errors import ArgumentError
from portanet.models.decoder import Decoder
from portanet.models.language import LanguageModel
from portanet.models.tokenizer import Tokenizer


class Conversation:
    """Keeps the messages and the key-value cache from turn to turn, so that the model reads only what is new.

    `messages` may be changed between turns. Once they near the model's context length, the oldest turns are left out
    of the prompt, and the system message stays. After changing the model's weights, start a new conversation.
    """

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, system: str | None = None) -> None:
        if not tokenizer.has_chat_template:
            raise ArgumentError("this model has no chat template, so it can only continue a text; use generate")
        self.messages: list[dict[str, str]] = [] if system is None else [{"role": "system", "content": system}]
        self.forgotten = 0
        """How many of the oldest messages the model no longer sees."""
        self._oldest_seen: dict[str, str] | None = None  # itself and not its place, since `messages` may be edited
        self._model, self._tokenizer, self._decoder = model, tokenizer, Decoder(model, 1)

    def reply(self, text: str, max_new_tokens: int = 512, temperature: float = 0.0, **options: Any) -> Iterator[str]:
        """The answer to `text`, in pieces as they come. The arguments are those of `LanguageModel.generate`.

        The question and the answer join `messages` as soon as there is any of it, so one that is cut short is kept.
        """
        question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        prompt = self._prompt(question, min(max_new_tokens, self._model.context_length // 4))
        ends = options.pop("end_tokens", None)
        ends = {*self._model.end_tokens, *self._tokenizer.end_tokens} if ends is None else ends
        steps = self._model._stream(self._decoder, [prompt], max_new_tokens, temperature, end_tokens=ends, **options)

        def tokens() -> Iterator[int]:
            for written, (token,) in enumerate(steps):
                if not written:
                    self.messages += [question, answer]
                if token not in ends:
                    yield token

        def pieces() -> Iterator[str]:
            for piece in self._tokenizer.decode_stream(tokens(), after=prompt):
                answer["content"] += piece
                yield piece

        return pieces()

    def _prompt(self, question: dict[str, str], room: int) -> list[int]:
        """If it is too long, it is cut to half of the context, so that the next few turns can reuse the cache."""
        system = [each for each in self.messages[:1] if each["role"] == "system"]
        turns, longest = [*self.messages[len(system) :], question], self._model.context_length - room
        first = next((at for at, each in enumerate(turns) if each is self._oldest_seen), 0)
        while len(prompt := self._tokenizer.encode_chat(system + turns[first:])) > longest and first < len(turns) - 1:
            first = next(at for at in range(first + 1, len(turns)) if turns[at]["role"] == "user")
            longest = min(longest, self._model.context_length // 2)
        if len(prompt) <= self._model.context_length:  # otherwise it is refused, and nothing changes
            self.forgotten, self._oldest_seen = first, turns[first]
        return prompt
