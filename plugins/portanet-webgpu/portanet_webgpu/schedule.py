"""The kit's GPU loops in WGSL, and the products that it leaves to an engine."""

from dataclasses import dataclass, replace

from portanet.engines import ContractionSpec, KernelSpec, PaddedContractionSpec, QuantizedMatmulSpec, RowSpec
from portanet.engines.codegen import Draft, GpuSchedule, KernelWriter, as_reduction, split_k
from portanet_webgpu.adapters import Limits
from portanet_webgpu.dialect import register_type
from portanet_webgpu.product import TiledProduct, TiledSpec
from portanet_webgpu.quantized import Blocks, as_plain
from portanet_webgpu.shader import Shader, ShaderWriter, shader

FAMILIES: frozenset[type[KernelSpec]] = frozenset(
    {RowSpec, ContractionSpec, PaddedContractionSpec, QuantizedMatmulSpec}
)


@dataclass(frozen=True)
class WgslSchedule(GpuSchedule[Shader]):
    most_unrolled = 2  # each is written out, and so lengthens a build

    limits: Limits
    concurrent_groups: int
    blocks: Blocks | None = None
    """For a quantized product, the weights."""

    @property
    def group_size(self) -> int:
        return self.limits.group_size

    @property
    def multiprocessors(self) -> int:
        return self.concurrent_groups

    @property
    def barrier(self) -> str:
        return "workgroupBarrier();"

    def kernels(self, spec: KernelSpec) -> tuple[list[Shader], int]:
        match spec:
            case ContractionSpec() | PaddedContractionSpec():
                return self.product(spec)
            case QuantizedMatmulSpec():
                plain, blocks = as_plain(spec)
                return replace(self, blocks=blocks).kernels(as_reduction(plain) if spec.has_few_rows else plain)
        return super().kernels(spec)

    def writer(self, spec: KernelSpec) -> KernelWriter:
        return ShaderWriter(spec, self.blocks)

    def source(self, draft: Draft) -> Shader:
        number = draft.shared and register_type(draft.shared)
        partials = [f"var<workgroup> partials: array<{number}, {self.group_size}>;"] if number else []
        return shader(
            draft.spec,
            draft.writer,
            draft.lines,
            groups=draft.groups,
            group_size=self.group_size,
            declarations=partials,
        )

    def product(self, spec: TiledSpec) -> tuple[list[Shader], int]:
        tiled = TiledProduct(spec, self.limits, self.multiprocessors)
        return split_k(self, spec, tiled.parts, lambda epilogue: tiled.kernel(self.writer(spec), epilogue))
