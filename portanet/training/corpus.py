"""What a language model learns from: one long text, or chats of which it learns only the assistant's part."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from os.path import commonprefix
from typing import Self

import numpy as np
from numpy.typing import NDArray

from portanet.data.records import Message, Record
from portanet.errors import ArgumentError, FileFormatError
from portanet.models.tokenizer import PublishedTokenizer, Tokenizer
from portanet.training.trainer import IGNORED, spans

_CHARACTERS_AT_ONCE = 2**20  # a tokenizer takes many times a text's own memory
_HELD_OUT = 10  # one record in so many
_BETWEEN_TEXTS = "\n\n"  # for a tokenizer with no end token
_MARK = uuid.uuid4().hex  # no chat has it, and no template escapes it

Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Corpus:
    """The tokens to train on, and those to validate on."""

    train: Tokens
    validation: Tokens

    @classmethod
    def of(cls, text: str, tokenizer: Tokenizer) -> Self:
        """The last tenth is for validating."""
        cut = len(text) * 9 // 10
        return cls(_encoded(text[:cut], tokenizer), _encoded(text[cut:], tokenizer))

    @classmethod
    def of_texts(cls, texts: Sequence[str], tokenizer: Tokenizer) -> Self:
        """They are packed one after another, each with an end token, and then cut as one text would be."""
        if not tokenizer.end_tokens:
            return cls.of(joined(texts), tokenizer)
        tokens = np.concatenate([_document(text, tokenizer) for text in texts])
        return cls(*np.split(tokens, [len(tokens) * 9 // 10]))

    def arrays(self) -> list[Tokens]:
        return [self.train, self.validation]

    def summary(self, context: int) -> str:
        return f"{len(self.train):,} tokens to train on, {len(self.validation):,} to validate on"


def joined(texts: Sequence[str]) -> str:
    return _BETWEEN_TEXTS.join(texts)


@dataclass(frozen=True, eq=False)
class Example:
    """Tokens, and for each the one that should follow it, or `IGNORED`."""

    inputs: Tokens
    targets: Tokens

    def windows(self, context: int) -> Iterator["Example"]:
        """Pieces of at most `context` tokens that hold each target once, after half a context or all there is."""
        learnt = np.flatnonzero(self.targets != IGNORED)
        while learnt.size:
            end = int(learnt[learnt < max(context, learnt[0] + -(-context // 2))][-1]) + 1
            start = max(end - context, 0)
            is_new = np.arange(start, end) >= learnt[0]
            yield Example(self.inputs[start:end], np.where(is_new, self.targets[start:end], np.int32(IGNORED)))
            learnt = learnt[learnt >= end]


@dataclass(frozen=True, eq=False)
class Chats:
    """Every tenth record is for validating, or if there are fewer, the last."""

    train: list[Example]
    validation: list[Example]

    @classmethod
    def of(cls, records: Sequence[Record], tokenizer: Tokenizer) -> Self:
        examples = [_examples_of(record, tokenizer) for record in records]
        if len(examples) < 2:
            raise FileFormatError(f"{records[0].place} is the only chat; give more, so that some can be held out")
        period = min(_HELD_OUT, len(examples))
        held_out = examples[period - 1 :: period]
        del examples[period - 1 :: period]
        return cls(list(chain.from_iterable(examples)), list(chain.from_iterable(held_out)))

    @property
    def longest(self) -> int:
        return max(len(each.inputs) for each in (*self.train, *self.validation))

    def arrays(self) -> list[Tokens]:
        sets = self.train, self.validation
        return [
            np.concatenate([array for each in examples for array in (each.inputs, each.targets)]) for examples in sets
        ]

    def summary(self, context: int) -> str:
        learnt = sum(np.count_nonzero(each.targets != IGNORED) for each in self.train)
        long = sum(len(each.inputs) > context for each in (*self.train, *self.validation))
        counts = f"{len(self.train):,} chats to train on, with {learnt:,} tokens to learn, {len(self.validation):,}"
        return f"{counts} to validate on" + (f"; {long:,} over {context:,} tokens are learnt in pieces" if long else "")


def _encoded(text: str, tokenizer: Tokenizer) -> Tokens:
    pieces = spans(max(len(text), 1), _CHARACTERS_AT_ONCE)
    return np.concatenate([np.array(tokenizer.encode(text[piece]), np.int32) for piece in pieces])


def _document(text: str, tokenizer: Tokenizer) -> Tokens:
    tokens = _encoded(text, tokenizer)
    is_ended = tokens.size and tokens[-1] in tokenizer.end_tokens
    return tokens if is_ended else np.append(tokens, np.array(tokenizer.end_tokens[:1], np.int32))


def _examples_of(record: Record, tokenizer: Tokenizer) -> list[Example]:
    try:
        if isinstance(record.content, str):
            tokens = _document(record.content, tokenizer)
            examples = [Example(tokens[:-1], tokens[1:])]
        elif isinstance(tokenizer, PublishedTokenizer) and tokenizer.has_chat_template:
            examples = [_example(*each, tokenizer) for each in _replies(record.content, tokenizer)]
        else:
            raise ArgumentError('the model has no chat template; use --from with one that has, or records of "text"')
    except ArgumentError as error:
        cause = str(error).removesuffix("; pass the prompt as raw text")
        raise FileFormatError(f"{record.place} cannot be learnt: {cause}") from None
    if not any((each.targets != IGNORED).any() for each in examples):
        raise FileFormatError(f'{record.place} has nothing to learn; give it a message whose role is "assistant"')
    return examples


def _replies(messages: list[Message], tokenizer: PublishedTokenizer) -> Iterator[tuple[str, list[range]]]:
    """The chat as text, and where the assistant's replies are in it: from each prompt's end to that of its turn.

    Some templates write a turn differently once others follow: Qwen3's drops its reasoning, and Mistral's its system
    message. Then the chat up to that reply is a text of its own, so that each reply is learnt after the very prompt
    that would ask for it.
    """
    text, replies = "", list[range]()
    for at, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight") != 0:
            if at == 0:
                raise ArgumentError("it begins with the assistant, who has nothing to answer; add a message before")
            prompt, reply = _exchange(messages[:at], message, tokenizer)
            if not (prompt + reply).startswith(text):
                yield text, replies
                replies = []
            text = prompt + reply
            replies.append(range(len(prompt), len(text)))
    if replies:
        yield text, replies


def _exchange(before: list[Message], answer: Message, tokenizer: PublishedTokenizer) -> tuple[str, str]:
    """The prompt, and what the model should write after it."""

    def answered(messages: list[Message], answer: Message) -> str:
        return tokenizer.render_chat([*messages, answer], add_generation_prompt=False).rstrip()

    prompt, whole = tokenizer.render_chat(before), answered(before, answer)
    if answer.get("tool_calls") and whole == answered(before, {"role": "assistant", "content": answer["content"]}):
        raise ArgumentError("the model's chat template leaves out tool_calls; write them in the message's content")
    if whole.startswith(prompt):
        return prompt, whole[len(prompt) :]
    # The template has rewritten something earlier, so compare only what follows the question.
    marked = [*before[:-1], {**before[-1], "content": _MARK}]
    opening, reply = (each.rpartition(_MARK)[2] for each in (tokenizer.render_chat(marked), answered(marked, answer)))
    shared = len(commonprefix([opening, reply]))  # noqa: RUF071  (not of paths)
    return prompt.removesuffix(opening[shared:]), reply[shared:]


def _example(text: str, replies: list[range], tokenizer: PublishedTokenizer) -> Example:
    tokens, spans = tokenizer.encode_with_spans(text, replies)
    is_learnt = np.zeros(len(tokens), bool)
    for span in spans:
        is_learnt[span.start : span.stop] = True
    return Example(np.array(tokens[:-1], np.int32), np.where(is_learnt, tokens, IGNORED)[1:].astype(np.int32))
