"""JSON Lines of chats or of texts, as fine-tuning services and the hub's data sets have them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from portanet.data.text import read_text
from portanet.errors import FileFormatError

Message = dict[str, Any]

_SUFFIXES = {".jsonl", ".ndjson"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}'


class Record(NamedTuple):
    """A chat's messages, or a text."""

    content: list[Message] | str
    place: str
    """The file and the line, to begin an error with."""


def holds_records(path: Path) -> bool:
    """By its name, which may also end in .gz."""
    return not _SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes[-2:])


def read_records(path: Path) -> list[Record]:
    """Blank lines are passed over, and so are keys that only describe a record, such as an id."""
    records = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line := line.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}").strip():  # as in files that were joined
            place = f"{path}, line {number},"
            try:
                records.append(Record(_content(line), place))
            except FileFormatError as error:
                raise FileFormatError(f"{place} {error}") from None
    return records


def _content(line: str) -> list[Message] | str:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise FileFormatError("has an escape for half of a character (a lone surrogate); correct it") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')}, at column {error.colno}"
        raise FileFormatError(f"is not JSON ({problem}); write each record as one object on one line") from None
    except (RecursionError, ValueError):
        raise FileFormatError("is nested too deeply, or has a number that is too long; correct it") from None
    match record:
        case {"messages": list(messages)} if messages:
            if unused := [name for name in ("tools", "functions", "documents", "system") if record.get(name)]:
                raise FileFormatError(f"has {unused[0]!r}, which is not supported; put that in a system message")
            return [_message(each, number) for number, each in enumerate(messages, 1)]
        case {"text": str(text)} if text and not record.get("messages"):
            return text
        case dict():
            keys = ", ".join(map(repr, list(record)[:5])) or "none"
            raise FileFormatError(
                f'has no list of "messages" and no "text" (its keys are {keys}); write it as {_EXAMPLE}'
            )
    raise FileFormatError(f"is not a JSON object; write each record on a line of its own, as {_EXAMPLE}")


def _message(message: Any, number: int) -> Message:
    match message:
        case {"weight": weight} if weight not in (0, 1, None):
            problem = f"a weight of {weight!r:.20}; use 0 to leave it unlearnt, or 1"
        case {"role": str(role)} if role not in _ROLES:  # a template would write it out, and nothing would learn it
            problem = f"the role {role!r:.20}; use one of {', '.join(_ROLES)}"
        case {"role": str(), "content": str()} | {"role": "assistant", "tool_calls": [_, *_]}:
            return {**message, "content": message.get("content") or ""}
        case {"role": str()}:
            problem = 'no string for its "content"; give its text as one'
        case _:
            problem = f'no "role"; write it as in {_EXAMPLE}'
    raise FileFormatError(f"has in message {number} {problem}")
