"""A model's chat template, which turns messages into a prompt. It is given what transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, NoReturn

from portanet.errors import ArgumentError, FileFormatError
from portanet.models.repository import Repository, hub_package

_NAMES_FOR_REASONING = ("reasoning_content", "thinking", "reasoning")


def read_templates(repository: Repository, settings: Mapping[str, Any]) -> dict[str, str]:
    """The templates by name, where a lone one is "default". `settings` are those of tokenizer_config.json."""
    if repository.find("chat_template.jinja"):
        stated: Any = repository.text("chat_template.jinja")
    else:
        stated = settings.get("chat_template")
        stated = stated or repository.settings("chat_template.json", required=False).get("chat_template")
    match stated:
        case None | "":
            return {}
        case str():
            return {"default": stated}
        case list() if all(isinstance(each, dict) for each in stated):
            stated = {str(each.get("name")): each.get("template") for each in stated}
    if isinstance(stated, dict) and all(isinstance(template, str) for template in stated.values()):
        return stated
    raise FileFormatError(f"the chat_template of {repository} is neither text nor a list of named texts; correct it")


def render(
    templates: Mapping[str, str],
    messages: Sequence[Any],
    special_tokens: Mapping[str, str],
    add_generation_prompt: bool = True,
) -> str:
    """The text of the messages, which with `add_generation_prompt` goes on to ask for the next reply."""
    if "default" not in templates:
        raise ArgumentError(
            f"the model's chat templates are {', '.join(templates)}, and none is the default; save one as "
            "chat_template.jinja, or pass the prompt as raw text"
        )
    chat = [_tidied(message) for message in messages]
    if not chat or any(isinstance(message, str | list | tuple) for message in chat):
        raise ArgumentError(
            f"encode_chat: got {messages!r:.60}; pass a list of messages such as [{{'role': 'user', 'content': 'Hi'}}]"
        )
    _environment()  # here, so that a missing package is not blamed on the template
    try:
        # Templates ask whether `tools is not none`, which an undefined name would be.
        given = {"messages": chat, "tools": None, "documents": None, "add_generation_prompt": add_generation_prompt}
        return str(_compiled(templates["default"]).render(**special_tokens, **given))
    except Exception as error:  # a template is a program, and can fail in any way
        line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
        raise ArgumentError(f"the model's chat template failed{line} ({error}); pass the prompt as raw text") from None


def _tidied(message: Any) -> Any:
    """Without the fields that are None, which would print, and with its reasoning under the names that are read."""
    if not isinstance(message, Mapping):
        return message
    fields = {name: value for name, value in message.items() if value is not None}
    for name in _NAMES_FOR_REASONING:
        if name in fields:
            return {"thinking": fields[name]} | fields | {"reasoning_content": fields[name]}
    return fields


@lru_cache(maxsize=16)
def _compiled(template: str) -> Any:
    return _environment().from_string(template)


@cache
def _environment() -> Any:
    """A template comes from whoever published the model, so it runs in Jinja's sandbox."""
    sandbox = hub_package("jinja2.sandbox")
    from jinja2 import ext, nodes, parser

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words for a trainer. In a prompt they are like any others."""

        tags = {"generation"}  # noqa: RUF012  (Jinja declares it)

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    jinja = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return jinja


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
