"""Decides when to build *spares*: the kernels that a program whose sizes vary would need at other sizes."""

from collections.abc import Sequence

from portanet.engines.opencl.common.schedule import OpenCLSchedule
from portanet.engines.opencl.common.source import KernelSource
from portanet.engines.specs import KernelSpec
from portanet.lru import LruCache


class Spares:
    """They wait until a program comes back with yet another size. Often it never does: an epoch has one last batch."""

    def __init__(self) -> None:
        self._has_spares: LruCache[tuple[str, ...], bool] = LruCache(4096)  # by the names of a spec's own kernels

    def due(
        self, specs: Sequence[KernelSpec], sources: Sequence[Sequence[KernelSource]], schedule: OpenCLSchedule
    ) -> list[KernelSource]:
        """The spares to build together with a program's `specs`, whose own kernels are `sources`."""
        pairs = zip(specs, sources, strict=True)
        varying = {tuple([each.name for each in own]): spec for spec, own in pairs if spec.sizes_vary}
        known = {names: self._has_spares.get(names) for names in varying}
        has_come_back = 2 * sum(each is not None for each in known.values()) > len(known)
        spares = []
        for names, spec in varying.items():
            if not known[names]:
                spares += schedule.spares(spec) if has_come_back else []
                self._has_spares.put(names, has_come_back)
        return spares
