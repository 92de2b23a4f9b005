"""The functions that shaders share. WGSL has no imports, so each shader gets a copy of those that it calls."""

import re
from functools import cache
from importlib.resources import files

import portanet as pn
from portanet_webgpu import constants

_DECLARATION = re.compile(r"^(?:const (\w+).*;|fn (\w+).*(?:\}|\{\n(?: .*\n)*\}))$", re.MULTILINE)
_NAME = re.compile(r"\w+")


@cache
def template(name: str) -> str:
    return (files(__package__) / "shaders" / f"{name}.wgsl").read_text(encoding="utf-8")


def used_by(text: str) -> list[str]:
    """The declarations that `text` needs, directly or through one another."""
    declarations, used, waiting = _declarations(), set[str](), [text]
    while waiting:
        found = (declarations.keys() & _NAME.findall(waiting.pop())) - used
        used |= found
        waiting += [declarations[name] for name in found]
    return [declarations[name] for name in sorted(used)]


@cache
def _declarations() -> dict[str, str]:
    texts = [template("bits")]
    for dtype in pn.float32, pn.float64:
        generic = "\n".join([*map(template, ("floats", "exponential", "trigonometry")), *constants.definitions(dtype)])
        texts.append(
            re.sub(r"\bword\b", f"u{8 * dtype.itemsize}", re.sub(r"\breal", f"f{8 * dtype.itemsize}", generic))
        )
    return {found[1] or found[2]: found[0] for text in texts for found in _DECLARATION.finditer(text)}
