"""Hardware beyond OpenCL 1.2 is used only once it has proved itself on the user's device. Verdicts are kept on disk."""

import os
import platform
import threading
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import pyopencl as cl

from portanet import settings
from portanet.dtypes import bfloat16, float16
from portanet.engines.codegen.products import ProductSpec
from portanet.engines.disk_cache import DiskCache
from portanet.engines.opencl.common.attention import AnyAttentionSpec
from portanet.engines.opencl.common.source import digest_of_gpu_schedule
from portanet.engines.opencl.gpu.capabilities import Capabilities
from portanet.engines.opencl.gpu.probes import Probes
from portanet.engines.opencl.gpu.schedule import GpuSchedule
from portanet.engines.optional_specs import BundleSpec, RowSpec
from portanet.engines.specs import KernelSpec, ReduceSpec
from portanet.engines.tuning import in_brief
from portanet.errors import EngineError, OutOfMemoryError, PortanetWarning

SUBGROUPS, MATRIX_UNITS = FEATURES = "subgroups", "matrix units"

_PASSED, _REFUSED, _STARTED = "in use", "not in use", "started at "
_LONGEST_PROBE = 120  # seconds; an older probe with no verdict is taken to have crashed
_LONGEST_REASON = 300  # characters


def features_for(specs: Sequence[KernelSpec]) -> set[str]:
    """Those that these kernels could use. A probe costs a few compilations, so it waits until then."""
    specs = [*specs, *(member.spec for spec in specs if isinstance(spec, BundleSpec) for member in spec.members)]
    multiplied = {spec.a.dtype for spec in specs if isinstance(spec, ProductSpec)}
    multiplied |= {spec.attention.query.dtype for spec in specs if isinstance(spec, AnyAttentionSpec)}
    reduces = multiplied or any(isinstance(spec, ReduceSpec | RowSpec) for spec in specs)
    return {
        name for name, is_used in ((SUBGROUPS, reduces), (MATRIX_UNITS, multiplied & {float16, bfloat16})) if is_used
    }


class Prover:
    """Holds what a device claims, and what became of each claim."""

    def __init__(self, claims: Capabilities, stored: DiskCache) -> None:
        self._claims, self._stored = claims, stored
        self._verdicts: dict[str, str] = {}
        self._lock = threading.Lock()

    def verdicts(self, schedule: GpuSchedule, features: Collection[str], probes: Probes) -> dict[str, str]:
        """In words, for those of the features that the device claims."""
        subgroups, unit = self._claims.subgroups, self._claims.matrix_unit
        plain = replace(
            schedule, tiles={}, capabilities=replace(schedule.capabilities, subgroups=None, matrix_unit=None)
        )
        with self._lock:
            if subgroups and SUBGROUPS in features and SUBGROUPS not in self._verdicts:
                trial = replace(plain, capabilities=replace(plain.capabilities, subgroups=subgroups))
                self._verdicts[SUBGROUPS] = (
                    self._settle(SUBGROUPS, subgroups, lambda: probes.subgroups(trial))
                    if settings.opencl_subgroups()
                    else f"{_REFUSED}, because PORTANET_OPENCL_SUBGROUPS turns them off"
                )
            if unit and MATRIX_UNITS in features and MATRIX_UNITS not in self._verdicts:
                trial = replace(plain, capabilities=replace(plain.capabilities, matrix_unit=unit))
                self._verdicts[MATRIX_UNITS] = (
                    self._settle(MATRIX_UNITS, unit, lambda: probes.matrix_unit(trial, plain))
                    if settings.opencl_matrix_units()
                    else f"{_REFUSED}, because PORTANET_OPENCL_MATRIX_UNITS turns them off"
                )
            return {name: self._verdicts[name] for name in features if name in self._verdicts}

    def equip(self, schedule: GpuSchedule, features: Collection[str], probes: Probes) -> GpuSchedule:
        """The schedule, with those of the features that it lacks and that pass."""
        has = schedule.capabilities
        passed = {
            name for name, verdict in self.verdicts(schedule, features, probes).items() if verdict.startswith(_PASSED)
        }
        subgroups = has.subgroups or (self._claims.subgroups if SUBGROUPS in passed else None)
        unit = has.matrix_unit or (self._claims.matrix_unit if MATRIX_UNITS in passed else None)
        return replace(schedule, capabilities=replace(has, subgroups=subgroups, matrix_unit=unit))

    def _settle(self, feature: str, claim: object, probe: Callable[[], str]) -> str:
        """The stored verdict on this claim, or else that of `probe`, which says what it saw or raises."""
        key = f"{claim} {digest_of_gpu_schedule()}"
        stored = (self._stored.get(key) or b"").decode()
        if stored.startswith((_PASSED, _REFUSED)):
            return stored
        if stored and _was_abandoned(*stored.removeprefix(_STARTED).split(" ", 2)):
            verdict = f"{_REFUSED}, because the probe never finished; to try again, delete {self._stored.path(key)}"
            silence = f"set PORTANET_OPENCL_{feature.upper().replace(' ', '_')}=0 to do without them and this warning"
            warnings.warn(f"the GPU's {feature} are {verdict} (or {silence})", PortanetWarning, stacklevel=1)
            return verdict
        if not stored:
            self._stored.put(key, f"{_STARTED}{time.time()} {os.getpid()} {platform.node()}".encode())
        verdict = ""  # an interrupt or a lack of memory says nothing of the hardware
        try:
            verdict = f"{_PASSED}: {probe()}"
        except OutOfMemoryError as error:
            if getattr(error.__cause__, "code", None) != cl.status_code.OUT_OF_RESOURCES:
                raise
            verdict = f"{_REFUSED}, because a kernel crashed or found no room (OUT_OF_RESOURCES)"
        except EngineError as error:
            verdict = f"{_REFUSED}, because {in_brief(str(error), _LONGEST_REASON)}"
        finally:
            self._stored.put(key, verdict.encode())
        return verdict


def _was_abandoned(began: str, process: str = "", host: str | None = None) -> bool:
    """Whether a probe that has left no verdict never will. Several ranks may be probing at once."""
    if host == platform.node() and os.name == "posix":  # on Windows, signal 0 is Ctrl-C
        try:
            os.kill(int(process), 0)
        except ProcessLookupError:
            return True
        except PermissionError:  # it is another user's
            pass
    return time.time() - float(began) > _LONGEST_PROBE
