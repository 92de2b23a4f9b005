"""Finds OpenCL devices, including the one that the `cpu-driver` extra brings."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import pyopencl as cl

from portanet.errors import EngineError

_VENDORS = "OCL_ICD_VENDORS"


def find_devices() -> list[cl.Device]:
    """Every device of every driver. Raises, with the remedy, if there is none."""
    platforms, devices = [], []
    with _bundled_driver_listed(), suppress(cl.Error):  # the loader reports "no driver" as an error
        platforms = cl.get_platforms()
    for each in platforms:
        with suppress(cl.Error):
            devices += each.get_devices()
    if devices:
        return devices
    names = ", ".join(each.name for each in platforms)
    cause = f"the OpenCL drivers ({names}) list no device" if platforms else "no OpenCL driver could be loaded"
    for_cpu = "`apt install pocl-opencl-icd`"
    if platform.machine() == "x86_64":
        for_cpu = f"portanet's `cpu-driver` extra, or {for_cpu}"
    raise EngineError(f"{cause}; install your GPU's OpenCL driver, or for the CPU {for_cpu}; or use the engine 'cpu'")


@contextmanager
def _bundled_driver_listed() -> Iterator[None]:
    """Intel's wheel registers its library under a wrong path, and naming the library would hide all other drivers.

    So the loader, which looks only once, is shown a folder that lists both.
    """
    library = _bundled_library()
    if library is None:
        yield
        return
    before = os.environ.get(_VENDORS)
    listed = Path(before or os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if listed.is_dir() or listed.suffix == ".icd":
            for entry in listed.glob("*.icd") if listed.is_dir() else [Path("/etc/OpenCL/vendors") / listed]:
                with suppress(OSError):
                    shutil.copy(entry, folder)
        elif before:
            (folder / "chosen.icd").write_text(before)
        # The runtime would also offer a second copy of itself.
        if not any(library.name in entry.read_text(errors="replace") and _loads(entry) for entry in folder.iterdir()):
            (folder / "portanet-cpu-driver.icd").write_text(str(library))
        os.environ[_VENDORS] = name
        try:
            yield
        finally:
            if before is None:
                del os.environ[_VENDORS]
            else:
                os.environ[_VENDORS] = before


def _loads(entry: Path) -> bool:
    return Path(entry.read_text(errors="replace").strip()).exists()


def _bundled_library() -> Path | None:
    try:
        contents = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(str(file.locate())).resolve() for file in contents if file.name == "libintelocl.so"), None)
