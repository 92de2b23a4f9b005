"""How work is spread over a device. This is what the CPU and the GPU schedule share."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from portanet.dtypes import DType
from portanet.engines import codegen
from portanet.engines.codegen import KernelWriter
from portanet.engines.opencl import attention
from portanet.engines.opencl.source import KernelSource
from portanet.engines.opencl.triangular import cholesky, substitute
from portanet.engines.optional_specs import (
    AttentionGradientSpec,
    AttentionSpec,
    CholeskySpec,
    ContractionSpec,
    TriangularSolveSpec,
)
from portanet.engines.specs import KernelSpec, MatmulSpec


@dataclass(frozen=True)
class Schedule(codegen.Schedule[KernelSource]):
    """Writes the kernels for a spec, within a device's limits."""

    compute_units: int
    vector_bytes: int
    local_memory: int
    max_group_size: int

    def kernels(self, spec: KernelSpec) -> tuple[list[KernelSource], int]:
        match spec:
            case ContractionSpec():
                return self.product(spec)
            case AttentionSpec(attention=given):
                return [self._attention(spec, attention.forward, given.queries)], 0
            case AttentionGradientSpec(attention=given):
                sides = (attention.query_gradient, given.queries), (attention.key_gradients, given.keys)
                return [self._attention(spec, *side) for side in sides], 0
            case CholeskySpec():
                return [
                    self.for_each(spec, spec.shape[:1], cholesky(spec), vectorize=False, cost=prod(spec.shape[1:]) * 4)
                ], 0
            case TriangularSolveSpec(shape=(batch, size, columns)):
                return [
                    self.for_each(spec, (batch, columns), substitute(spec), vectorize=True, cost=size * size // 8 + 1)
                ], 0
        return super().kernels(spec)

    def product(self, spec: MatmulSpec | ContractionSpec) -> tuple[list[KernelSource], int]:
        return [self.matmul(spec, self.writer(spec))], 0

    @abstractmethod
    def matmul(self, spec: MatmulSpec | ContractionSpec, writer: KernelWriter) -> KernelSource: ...

    @abstractmethod
    def attention_crew(self, dtype: DType, rows: int) -> attention.Crew:
        """Who works on a head's `rows` queries, or keys, in the arithmetic of `dtype`."""

    @abstractmethod
    def finish(
        self, spec: KernelSpec, writer: KernelWriter, body: list[str], groups: tuple[int, int], size: int = 1
    ) -> KernelSource:
        """`body` as a kernel that runs in `groups` of `size` work-items."""

    def _attention(
        self, spec: AttentionSpec | AttentionGradientSpec, write: Callable[..., list[str]], rows: int
    ) -> KernelSource:
        writer, crew = self.writer(spec), self.attention_crew(spec.attention.query.dtype.arithmetic, rows)
        groups = prod(spec.attention.batch) * -(-rows // (crew.members * crew.lanes))
        return self.finish(spec, writer, write(spec, writer, crew), (groups, 1), crew.members)
