"""Everything that an engine is written against. docs/engine-interface.md explains it."""

from importlib import import_module
from typing import TYPE_CHECKING

from portanet.engines.axis_specs import (
    AveragePoolGradientSpec,
    AveragePoolSpec,
    MaxPoolGradientSpec,
    MaxPoolSpec,
    ScanSpec,
    Sliding,
    SortSpec,
)
from portanet.engines.block_formats import BitField, BlockFormat
from portanet.engines.device import Device
from portanet.engines.disk_cache import DiskCache
from portanet.engines.epilogue import with_epilogue
from portanet.engines.evaluate import Evaluator, host_view
from portanet.engines.hooks import EngineFactory, hookimpl
from portanet.engines.interface import (
    INTERFACE_VERSION,
    Buffer,
    Call,
    ComputeEngine,
    DeviceInfo,
    Download,
    Kernel,
    Region,
    Replay,
)
from portanet.engines.interrupts import uninterrupted
from portanet.engines.optional_specs import (
    Attention,
    AttentionDropoutSpec,
    AttentionGradientSpec,
    AttentionSpec,
    Bound,
    BundleSpec,
    CholeskySpec,
    ContractionSpec,
    DepthwiseSpec,
    GatherMapSpec,
    Lookup,
    LuSpec,
    Member,
    PaddedContractionSpec,
    QuantizedMatmulSpec,
    RowSpec,
    TriangularSolveSpec,
    WinogradSpec,
)
from portanet.engines.registry import DeviceReport, available, register, survey
from portanet.engines.scalar import (
    PRIMITIVES,
    Accumulator,
    Apply,
    Check,
    Combine,
    Constant,
    Index,
    Instruction,
    Load,
    Operand,
    Scalar,
    ScalarProgram,
    Store,
)
from portanet.engines.specs import GatherSpec, KernelSpec, MapSpec, MatmulSpec, ReduceSpec, ScatterSpec

__all__ = [
    "INTERFACE_VERSION",
    "PRIMITIVES",
    "Accumulator",
    "Apply",
    "Attention",
    "AttentionDropoutSpec",
    "AttentionGradientSpec",
    "AttentionSpec",
    "AveragePoolGradientSpec",
    "AveragePoolSpec",
    "BitField",
    "BlockFormat",
    "Bound",
    "Buffer",
    "BundleSpec",
    "Call",
    "Check",
    "CholeskySpec",
    "Combine",
    "ComputeEngine",
    "Constant",
    "ContractionSpec",
    "DepthwiseSpec",
    "Device",
    "DeviceInfo",
    "DeviceReport",
    "DiskCache",
    "Download",
    "EngineFactory",
    "Evaluator",
    "GatherMapSpec",
    "GatherSpec",
    "Index",
    "Instruction",
    "Kernel",
    "KernelSpec",
    "Load",
    "Lookup",
    "LuSpec",
    "MapSpec",
    "MatmulSpec",
    "MaxPoolGradientSpec",
    "MaxPoolSpec",
    "Member",
    "Operand",
    "PaddedContractionSpec",
    "QuantizedMatmulSpec",
    "ReduceSpec",
    "Region",
    "Replay",
    "RowSpec",
    "Scalar",
    "ScalarProgram",
    "ScanSpec",
    "ScatterSpec",
    "Sliding",
    "SortSpec",
    "Store",
    "TriangularSolveSpec",
    "WinogradSpec",
    "available",
    "hookimpl",
    "host_view",
    "register",
    "survey",
    "uninterrupted",
    "with_epilogue",
]  # fmt: skip


if not TYPE_CHECKING:  # which would then take any misspelt name

    def __getattr__(name: str) -> object:
        """These need no import of their own, yet `import portanet` does not load them."""
        if name not in ("codegen", "cpu", "opencl"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
