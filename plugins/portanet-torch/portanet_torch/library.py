"""Registers Python functions as PyTorch's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

# What one of these registered goes when it does.
OURS = torch.library.Library("portanet", "DEF")
_ATEN, _ANYTHING = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def implement(op: Any, kernel: Callable[..., Any], key: str = "PrivateUse1") -> None:
    (_ATEN if op.namespace == "aten" else OURS).impl(op, _hidden_from_dynamo(kernel), key)


def implement_the_rest(kernel: Callable[..., Any], key: str = "PrivateUse1") -> None:
    _ANYTHING.fallback(_hidden_from_dynamo(kernel), key)


def _hidden_from_dynamo(kernel: Any) -> Any:
    """At a graph break it would go on to trace the kernel and all that it calls. Unlike a wrapper, this is free."""
    set_code_exec_strategy(getattr(kernel, "func", kernel).__code__, _FrameExecStrategy(*[_FrameAction.SKIP] * 2))
    return kernel
