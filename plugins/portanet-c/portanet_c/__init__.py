"""The `c` engine: portanet's fused kernels as C, built by the system's compiler."""

import portanet as pn
from portanet.engines import ComputeEngine, EngineFactory

__all__: list[str] = []


@pn.hookimpl
def portanet_engines() -> dict[str, EngineFactory]:
    return {"c": _engine}


def _engine() -> ComputeEngine:
    from portanet_c.engine import CEngine  # every run loads this package, and most never use the engine

    return CEngine()
