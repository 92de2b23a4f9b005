"""A framework in a process of its own, so that its threads, memory and crashes affect no other."""

import gc
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from portanet.bench.frameworks import FRAMEWORKS, Framework, Place, UnavailableError
from portanet.bench.rows import Array, Figure, TimedLoop

_LIMITS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
_CACHES = (
    "AMD_COMGR_CACHE_DIR", "CUDA_CACHE_PATH", "JAX_COMPILATION_CACHE_DIR", "MESA_SHADER_CACHE_DIR", "NEO_CACHE_DIR",
    "POCL_CACHE_DIR", "PORTANET_CACHE_DIR", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME",
)  # fmt: skip
_LONGEST_SPIN = 0.5  # seconds


class WorkerError(Exception):
    """A request failed, or its process did. The message is one line."""


class Worker:
    """The parent's handle on a worker process. With `caches`, the process keeps whatever it compiles in that folder."""

    def __init__(self, caches: Path | None, timeout: float) -> None:
        variables = {name: value for name, value in os.environ.items() if name not in _LIMITS}
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)
        if caches:
            variables |= dict.fromkeys(_CACHES, str(caches)) | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, stderr=self._log)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of `Session`'s methods in the worker process."""
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        deadline, alarm = time.monotonic() + self._timeout, threading.Timer(self._timeout, process.kill)
        alarm.start()
        try:
            pickle.dump((method, arguments), process.stdin)
            process.stdin.flush()
            problem, answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = process.wait()
            problem = f"its process ended with status {status}{self._last_log_line()}"
            if time.monotonic() >= deadline:
                problem = f"it gave no answer in {self._timeout:g} s"
        finally:
            alarm.cancel()
        if problem:
            raise WorkerError(problem)
        return answer

    def close(self) -> None:
        """Closing its input first lets it write its caches before it exits."""
        try:
            with suppress(subprocess.TimeoutExpired, OSError, ValueError):
                self._process.communicate(timeout=10)
        finally:
            self._process.kill()
            self._process.wait()
            self._log.close()

    def _last_log_line(self) -> str:
        self._log.seek(0)
        return "".join(f": {line}" for line in self._log.read().decode(errors="replace").strip().splitlines()[-1:])


class Session:
    """The requests that a worker process answers."""

    framework: Framework

    def __init__(self) -> None:
        self._loops: dict[str, TimedLoop] = {}

    def start(self, name: str, place: Place | None) -> dict[str, Any]:
        try:
            self.framework = FRAMEWORKS[name](place)
        except ModuleNotFoundError as error:
            if error.name != FRAMEWORKS[name].package:
                raise
            wanted = FRAMEWORKS[name].distribution or error.name
            raise UnavailableError(f"it is not installed (`pip install {wanted}`)") from error
        return self.framework.about()

    def compute(self, expected: Callable[[Framework], Array]) -> Array:
        return expected(self.framework)

    def prepare(
        self, label: str, task: Callable[[Framework], TimedLoop | Figure]
    ) -> tuple[Figure | None, Array | None]:
        """The task's figure, or None for a loop, and its result."""
        made = task(self.framework)
        if isinstance(made, Figure):
            return made, made.result
        self._loops[label] = made
        return None, made.result

    def time(self, label: str, seconds: float) -> float:
        """The median of as many calls as fill `seconds`."""
        call, times = self._loops[label].call, list[float]()
        end = time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def details(self, label: str) -> dict[str, Any]:
        return self._loops[label].details()

    def clear(self) -> None:
        self._loops.clear()
        gc.collect()
        self.framework.release()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    session = Session()
    reply: tuple[str | None, Any]
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, method(session, *arguments)
        except Exception as error:
            reply = _explain(error), None
        _wait_for_idle_threads()
        pickle.dump(reply, answers)
        answers.flush()


def _explain(error: Exception) -> str:
    kind = "" if isinstance(error, UnavailableError) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())[:300]


def _wait_for_idle_threads() -> None:
    """Idle threads spin for a while, on cores that the next rival needs."""
    deadline = time.perf_counter() + _LONGEST_SPIN
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return
