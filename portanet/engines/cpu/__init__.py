"""The `cpu` engine: NumPy and BLAS, with no driver and no compiler."""

from portanet.engines.cpu.engine import CpuEngine
from portanet.engines.hooks import EngineFactory, hookimpl

__all__ = ["CpuEngine"]


@hookimpl
def portanet_engines() -> dict[str, EngineFactory]:
    return {"cpu": CpuEngine}
