"""A bundle as one kernel. Each chain has its own range of work-groups."""

from dataclasses import replace

from portanet.engines import codegen
from portanet.engines.codegen import WORKSPACE, Body, Draft, KernelWriter, Pass, Rows, block
from portanet.engines.codegen.gpu import maps
from portanet.engines.codegen.gpu.rows import RowPass
from portanet.engines.codegen.writer import Pointer
from portanet.engines.opencl.common.dialect import storage_type
from portanet.engines.opencl.common.source import KernelSource
from portanet.engines.opencl.gpu import matvec
from portanet.engines.opencl.gpu.target import LOCAL_ID, GpuTarget
from portanet.engines.optional_specs import BundleSpec, Member, QuantizedMatmulSpec
from portanet.engines.specs import KernelSpec, MatmulSpec
from portanet.errors import EngineError
from portanet.layout import Shape

# A member that uses barriers must end with one, and be in a loop even if that turns once. Otherwise PoCL runs the
# stores after its last barrier on idle work-items too.
_BARRIER = "barrier(CLK_GLOBAL_MEM_FENCE);"


class _Drafter(codegen.Schedule[Draft]):
    def __init__(self, gpu: GpuTarget) -> None:
        self._gpu = gpu

    def kernels(self, spec: KernelSpec) -> tuple[list[Draft], int]:
        if isinstance(spec, QuantizedMatmulSpec):  # with none, the bundle is not one kernel
            return [matvec.draft(self._gpu, spec)] if matvec.suits(self._gpu, spec) else [], 0
        return super().kernels(spec)

    def writer(self, spec: KernelSpec) -> KernelWriter:
        return self._gpu.writer(spec)

    def for_each(self, spec: KernelSpec, shape: Shape, body: Body, *, vectorize: bool, cost: int = 1) -> Draft:
        return maps.draft(self._gpu, spec, shape, body, vectorize=vectorize)

    def part_length(self, rows: Rows) -> int:
        return self._gpu.part_length(rows)

    def row_pass(self, rows: Rows, work: Pass, span: int) -> Draft:
        return RowPass(self._gpu, rows, work, span).draft()

    def product(self, spec: MatmulSpec) -> tuple[list[Draft], int]:
        raise EngineError("a bundle may hold a product only if one of its sides is a vector")


def kernels(gpu: GpuTarget, spec: BundleSpec) -> tuple[list[KernelSource], int]:
    """One kernel, unless a member takes several passes. Then each is launched as it would be alone."""
    drafts = {member: _Drafter(gpu).kernels(replace(member.spec, specialize=True))[0] for member in spec.members}
    if any(len(passes) != 1 or passes[0].groups[1] > 1 for passes in drafts.values()):
        written = {member: gpu.kernels(member.spec) for member in spec.members}
        sources = [_moved(source, member) for member, (passes, _) in written.items() for source in passes]
        return sources, max(workspace for _, workspace in written.values())

    writer, groups = gpu.writer(spec), 0
    lines = [f"__local long room[{gpu.group_size}];"] if any(each.shared for (each,) in drafts.values()) else []
    lines.append(LOCAL_ID)
    for chain in spec.chains:
        work: list[str] = []
        for member in chain:
            (draft,) = drafts[member]
            statements = [f"// {member.spec.name}", *_operands(writer, draft, member), *draft.lines]
            statements += [_BARRIER] if draft.shared else []
            # Only within a work-group can one member wait for another. So one group runs all of a longer chain.
            width = draft.groups[0] if len(chain) == 1 else 1
            step = "get_num_groups(0)" if len(chain) == 1 else "1"
            loop = f"for (index_t group = get_group_id(0) - {groups}; group < {draft.groups[0]}; group += {step})"
            work += block(loop, statements) + [_BARRIER] * (len(chain) > 1)
        lines += block(f"{'else ' if groups else ''}if (get_group_id(0) < {groups + width})", work)
        groups += width
    return [gpu.finish(spec, writer, lines, (groups, 1), gpu.group_size)], 0


def _operands(writer: KernelWriter, draft: Draft, member: Member) -> list[str]:
    """Makes a member's operands parameters of the bundle, and gives the lines that call them by its own names."""
    number = draft.shared and writer.dialect().type(draft.shared)
    lines = [f"__local {number} *partials = (__local {number} *)room;"] if number else []
    for slot, (name, dtype, is_written) in draft.writer.pointers.items():
        at = member.first_region + slot
        writer.pointers[at] = Pointer(f"region{at}", dtype, is_written)
        lines.append(f"__global {'' if is_written else 'const '}{storage_type(dtype)} *{name} = region{at};")
    for slot, (name, dtype) in draft.writer.scalars.items():
        at = member.first_scalar + slot
        writer.scalars[at] = f"number{at}", dtype
        lines.append(f"const {storage_type(dtype)} {name} = number{at};")
    return lines


def _moved(source: KernelSource, member: Member) -> KernelSource:
    return replace(
        source,
        regions=tuple(slot if slot == WORKSPACE else member.first_region + slot for slot in source.regions),
        scalars=tuple(member.first_scalar + slot for slot in source.scalars),
    )
