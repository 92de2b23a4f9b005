"""Finds the system's C compiler, and builds and loads libraries with it."""

import _ctypes
import ctypes
import os
import shlex
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from portanet.engines import DiskCache
from portanet.engines.codegen import show_source
from portanet.errors import EngineError
from portanet_c.source import template

# No fast-math, and no contraction: a fused kernel must round as its separate ops do. Nothing reads errno or traps on
# floats, and saying so lets loops with a square root or a choice become vectors.
_FLAGS = [
    "-O2", "-w", "-pipe", "-fPIC", "-shared", "-fopenmp-simd", "-ffp-contract=off", "-fno-math-errno",
    "-fno-trapping-math", "-fno-strict-aliasing",
]  # fmt: skip
_FOR_THIS_PROCESSOR: Sequence[list[str]] = (["-march=native"], ["-mcpu=native"], [])
_REMEDY = "install GCC or Clang (on Debian, `apt install gcc libc6-dev`), or name one in the variable CC"


class Toolchain:
    """The compiler that `CC` names, or else `cc`."""

    def __init__(self) -> None:
        self._compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
        for target in _FOR_THIS_PROCESSOR:
            listed = self._run([*target, "-dM", "-E"], "")
            if listed.returncode == 0:
                break
        else:
            raise EngineError(f"the C compiler {self.name} does not work: {_complaint(listed)}; {_REMEDY}")
        definitions = sorted(listed.stdout.splitlines())
        self.macros = {words[1]: "".join(words[2:]) for line in definitions if (words := line.split(" ", 2))[1:]}
        self._flags = [*_FLAGS, *target]
        # The macros tell the compiler's version and the processor's instructions, so machines may share a cache.
        self._libraries = DiskCache("c", "\n".join([self.name, *self._flags, *definitions]))

    @property
    def name(self) -> str:
        return shlex.join(self._compiler)

    def library(self, text: str, *flags: str) -> ctypes.CDLL:
        """The prelude and `text`, built or found in the cache, and loaded for as long as the result lives."""
        text = f"{template('prelude.h')}\n{text}"
        show_source(text)
        key = "\n".join([*flags, text])
        with tempfile.TemporaryDirectory(prefix="portanet-c-") as folder:
            path = Path(folder) / "kernels.so"
            if binary := self._libraries.get(key):
                path.write_bytes(binary)
                try:
                    return _load(path)
                except EngineError:
                    pass  # it was built against other system libraries
            built = self._run([*self._flags, *flags, "-o", str(path)], text, "-lm")
            if built.returncode:
                raise EngineError(f"{self.name} could not build a kernel: {_complaint(built)}; {_REMEDY}")
            self._libraries.put(key, path.read_bytes())
            return _load(path)

    def _run(self, flags: Sequence[str], text: str, *libraries: str) -> subprocess.CompletedProcess[str]:
        command = [*self._compiler, *flags, "-x", "c", "-", *libraries]
        try:
            return subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise EngineError(f"the C compiler {self.name} cannot be run ({error.strerror}); {_REMEDY}") from None


def _load(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise EngineError(f"a kernel did not load: {error}; set TMPDIR to a folder that may hold programs") from None
    # ctypes never unloads, and a process may map only so many files.
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def _complaint(finished: subprocess.CompletedProcess[str]) -> str:
    lines = finished.stderr.splitlines() or [f"exit status {finished.returncode}"]
    return next((line for line in lines if "error" in line), lines[0]).strip()
