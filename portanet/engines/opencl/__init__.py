"""The `opencl` engine. Importing this package loads no driver: that waits for the factory."""

from collections.abc import Sequence

from portanet.engines.hooks import EngineFactory, hookimpl
from portanet.engines.interface import ComputeEngine

__all__: list[str] = []


@hookimpl
def portanet_engines() -> dict[str, EngineFactory]:
    return {"opencl": _one_engine_a_device}


def _one_engine_a_device() -> Sequence[ComputeEngine]:
    from portanet.engines.opencl.drivers import find_devices
    from portanet.engines.opencl.engine import OpenCLEngine

    return [OpenCLEngine(device) for device in find_devices()]
