"""Ends a rank that waits in vain for the others to start.

MPICH waits for ever for a rank that died before it joined, and no Python thread runs meanwhile. So this file is run as
a process of its own, and imports nothing of portanet's.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 1
_LOOKS_TO_BE_SURE = 3  # the launcher may still be starting the ranks


@contextmanager
def watched(seconds: float) -> Iterator[None]:
    """If the block outlasts `seconds`, or a rank on this machine is seen to be gone, say so and kill this process."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(os.getppid()), str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _watch(rank: int, launcher: int, seconds: float) -> None:
    problem = _await_problem(launcher, seconds)
    sys.stderr.write(f"portanet: error: distributed.init: {problem}. Killing this rank, to end the job.\n")
    sys.stderr.flush()
    os.kill(rank, getattr(signal, "SIGKILL", signal.SIGTERM))  # a handler of Python's would never run


def _await_problem(launcher: int, seconds: float) -> str:
    deadline, looks = time.monotonic() + seconds, []
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, _SECONDS_BETWEEN_LOOKS))
        looks.append(missing := _missing_ranks(launcher))
        if missing and looks[-_LOOKS_TO_BE_SURE:] == [missing] * _LOOKS_TO_BE_SURE:
            return (
                f"{missing} of this machine's ranks exited before joining the job; see the error above, or if there "
                "is none, let every rank call init"
            )
    return (
        f"not every rank joined the job within {seconds:g} s; one has failed or is stuck before it calls init, or its "
        "host cannot be reached; see its error, and call init before any slow work"
    )


def _missing_ranks(launcher: int) -> int:
    """MPI cannot tell, but Linux can count the children of MPICH's launcher. Anywhere else this is 0."""
    with suppress(OSError, KeyError, ValueError):
        process = Path(f"/proc/{launcher}/task/{launcher}")
        if (process / "comm").read_text().strip() == "hydra_pmi_proxy":
            return max(int(os.environ["MPI_LOCALNRANKS"]) - len((process / "children").read_text().split()), 0)
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the rank cannot act on a Ctrl-C yet, so it still needs watching
    threading.Thread(target=_watch, args=(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])), daemon=True).start()
    sys.stdin.read()  # which returns when the rank is gone
