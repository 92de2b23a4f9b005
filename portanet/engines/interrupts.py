"""Keeps Ctrl-C from being lost.

Python ignores an exception that is raised in a `__del__`, and tensors are dropped so often that about one interrupt in
twenty-five lands in one.
"""

import _thread
import sys
import threading
from functools import cache

_SECONDS_TO_LEAVE_THE_HOOK = 0.05  # where the interrupt would be ignored again


@cache
def repeat_lost_interrupts() -> None:
    earlier = sys.unraisablehook

    def hook(lost: "sys.UnraisableHookArgs") -> None:
        if lost.exc_type is KeyboardInterrupt and _is_ours(lost):
            threading.Timer(_SECONDS_TO_LEAVE_THE_HOOK, _thread.interrupt_main).start()
        else:
            earlier(lost)

    sys.unraisablehook = hook


def _is_ours(lost: "sys.UnraisableHookArgs") -> bool:
    module = lost.exc_traceback.tb_frame.f_globals.get("__name__", "") if lost.exc_traceback else ""
    return bool(module.startswith("portanet."))
