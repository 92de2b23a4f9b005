"""The `webgpu` engine: portanet's fused kernels as WGSL, on Vulkan, Metal or DirectX 12."""

import portanet as pn
from portanet.engines import ComputeEngine, EngineFactory

__all__: list[str] = []


@pn.hookimpl
def portanet_engines() -> dict[str, EngineFactory]:
    return {"webgpu": _engines}


def _engines() -> list[ComputeEngine]:
    # Every run loads this package, and most never use the engine.
    from portanet_webgpu.adapters import find_adapters
    from portanet_webgpu.engine import WebGpuEngine

    return [WebGpuEngine(each) for each in find_adapters()]
