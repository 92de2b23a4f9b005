"""Reads the manual's pages."""

import re


def examples(page):
    """Each block of Python, compiled so that a traceback gives its line on the page.

    Those of the PyTorch device are left to that plugin's tests.
    """
    text = page.read_text(encoding="utf-8")
    return [
        compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec")
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        if "portanet_torch" not in block[1]
    ]
