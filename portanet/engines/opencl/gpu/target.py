"""What every GPU kernel is written against: the device's limits, capabilities and tiles."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from portanet.dtypes import DType, bfloat16, float16
from portanet.engines import codegen
from portanet.engines.codegen import Draft, KernelWriter, Point, Team, fill, fits_32_bits
from portanet.engines.opencl.common.dialect import OpenCLDialect
from portanet.engines.opencl.common.schedule import OpenCLSchedule
from portanet.engines.opencl.common.source import KernelSource, constants, finish_kernel, template
from portanet.engines.opencl.gpu.capabilities import Capabilities
from portanet.engines.opencl.gpu.tuned import default_tiles
from portanet.engines.opencl.gpu.units import PLAIN, SINGLE_LANE, Binding
from portanet.engines.scalar import Operand, Reduction
from portanet.engines.specs import KernelSpec
from portanet.engines.tuning import Case, Tiles

LOCAL_ID = "const int local_id = get_local_id(0);"

_GROUP_SIZE = 256
_NARROW, _LANES_IN_A_CORE = 32, 128

TilesT = TypeVar("TilesT", bound=Tiles)


@dataclass(frozen=True)
class GpuTarget(OpenCLSchedule, codegen.GpuSchedule[KernelSource]):
    vector_lanes = 4  # with one element a work-item, too few bytes are in flight to keep memory busy

    capabilities: Capabilities = field(default_factory=Capabilities)

    @property
    def group_size(self) -> int:
        return 1 << (min(_GROUP_SIZE, self.max_group_size).bit_length() - 1)

    @property
    def multiprocessors(self) -> int:
        """The work-groups that fill the device: one a compute unit, or one for 128 lanes of Intel's narrow ones."""
        lanes = self.capabilities.lanes
        return self.compute_units if lanes >= _NARROW else max(self.compute_units * lanes // _LANES_IN_A_CORE, 1)

    @property
    def barrier(self) -> str:
        return "barrier(CLK_LOCAL_MEM_FENCE);"

    def writer(self, spec: KernelSpec) -> KernelWriter:
        dialect = OpenCLDialect(tests_alignment=True, orders_longs_unsigned=self.capabilities.is_mesa)
        return KernelWriter(dialect, specialize=spec.specialize, hoist=False)

    def source(self, draft: Draft) -> KernelSource:
        lines = (
            [f"__local {draft.writer.dialect().type(draft.shared)} partials[{self.group_size}];"]
            if draft.shared
            else []
        )
        lines += ["const index_t group = get_group_id(0), group_y = get_group_id(1);", LOCAL_ID, *draft.lines]
        return self.finish(draft.spec, draft.writer, lines, draft.groups, self.group_size)

    def team_reduction(
        self, writer: KernelWriter, team: Team, reduction: Reduction, dtype: DType, total: str
    ) -> list[str]:
        subgroups, number = self.capabilities.subgroups, writer.dialect().type(dtype)
        if subgroups is None or subgroups.size > self.group_size:
            return super().team_reduction(writer, team, reduction, dtype, total)
        return fill(
            template("gpu/reduce_subgroup"),
            constants=constants(TEAM=team.size, MEMBER_STRIDE=team.stride, SUBGROUP=subgroups.size),
            number=number,
            total=total,
            shuffled=_shuffled(total, number, dtype),
            combine=writer.apply(reduction, dtype, "left", "right"),
        ).splitlines()

    def aligned_loads(
        self, writer: KernelWriter, operands: Collection[Operand], point: Point
    ) -> tuple[str, Mapping[Operand, str]]:
        origin, wide = (
            Point(["0"] * len(point.coordinates)),
            OpenCLDialect(point.lanes, tests_alignment=True, is_aligned=True),
        )
        tests = [
            f"(size_t)({writer.address(each, origin)}) % {point.lanes * each.dtype.itemsize} == 0" for each in operands
        ]
        loads = {each: wide.load(f"({writer.address(each, point)})", "0", "1", each.dtype) for each in operands}
        return " && ".join(tests), loads

    def binding(self, dtype: DType, number: DType) -> Binding:
        """What multiplies operands of `dtype` into sums of `number`."""
        unit = self.capabilities.matrix_unit if dtype in (float16, bfloat16) else None
        unit = next(each for each in (unit, PLAIN, SINGLE_LANE) if each and each.warp <= self.group_size)
        return Binding(unit, dtype, number, self.capabilities.fast_fma)

    def tuned(self, kind: Callable[..., TilesT], case: Case) -> TilesT:
        return kind(*self.tiles[case]) if case in self.tiles else kind(**default_tiles(self.capabilities, case))

    def finish(
        self,
        spec: KernelSpec,
        writer: KernelWriter,
        body: list[str],
        groups: tuple[int, int],
        size: int = 1,
        binding: Binding | None = None,
    ) -> KernelSource:
        """`body` as a kernel that runs in `groups` of `size` work-items."""
        preludes, attributes = (binding.preludes(), binding.unit.attributes) if binding else ([], ())
        if (subgroups := self.capabilities.subgroups) and any("shuffle_xor(" in line for line in body):
            preludes, attributes = [template(subgroups.template)], subgroups.attributes
        return finish_kernel(
            spec.name,
            writer,
            body,
            groups=groups,
            group_size=size,
            index_type="int" if fits_32_bits(spec) else "long",
            preludes=preludes,
            attributes=attributes,
        )


def _shuffled(value: str, number: str, dtype: DType) -> str:
    """`shuffle_xor` moves 32 bits."""
    if dtype.itemsize == 8:
        halves = ", ".join(f"shuffle_xor(as_uint2({value}).{half}, mask)" for half in "xy")
        return f"as_{number}((uint2)({halves}))"
    if dtype.itemsize == 4:
        return f"as_{number}(shuffle_xor(as_uint({value}), mask))"
    return f"({number})shuffle_xor({value}, mask)"
