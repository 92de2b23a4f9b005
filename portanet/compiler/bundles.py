"""Horizontal fusion: neighbouring launches become one, on a device where a small kernel costs less than its launch.

Independent kernels run side by side. Tiny ones that depend on each other form a chain, and run in turn.
"""

from collections import defaultdict
from dataclasses import replace
from math import prod
from typing import TypeAlias

from portanet.compiler.memory import Plan, Step
from portanet.engines.interface import DeviceInfo
from portanet.engines.optional_specs import BundleSpec, Member, QuantizedMatmulSpec, RowSpec
from portanet.engines.specs import GatherSpec, KernelSpec, MapSpec, MatmulSpec, ReduceSpec, ScatterSpec

Chains: TypeAlias = list[list[Step]]

_LOOK_BACK = 4  # launches. A result that is made early holds memory for longer.
_MOST_MEMBERS = 8  # each distinct bundle is a compilation, and large ones rarely repeat
_MOST_POINTS = 1 << 24  # a larger kernel takes far longer than its launch
_MOST_ALLOCATED = 1 << 16  # bytes, since a bundle holds all its members' buffers at once
_MOST_SCATTERED = 16  # along a scatter's axis, since in a bundle those updates are made one after another


def bundled(plan: Plan, fault_word: int, device: DeviceInfo) -> Plan:
    """Each step joins the earliest of the last few launches that it can, or else begins one."""
    launches: list[Chains] = []
    for step in plan.steps:
        earliest = len(launches)
        while earliest > max(len(launches) - _LOOK_BACK, 0):
            earliest -= 1
            if any(_conflict(step, each, fault_word) for chain in launches[earliest] for each in chain):
                break
        for at in range(earliest, len(launches)):
            if longer := _extended(launches[at], step, fault_word, device):
                launches[at] = longer
                break
        else:
            launches.append([[step]])
    steps = list(map(_as_one, launches))
    # Bundling can reorder a buffer's readers, so free it after its new last use.
    last_use = {buffer: at for at, step in enumerate(steps) for buffer, _ in step.regions}
    finished: defaultdict[int, list[int]] = defaultdict(list)
    for buffer in (each for step in plan.steps for each in step.free):
        finished[last_use[buffer]].append(buffer)
    return replace(plan, steps=tuple(replace(step, free=tuple(finished[at])) for at, step in enumerate(steps)))


def _extended(chains: Chains, step: Step, fault_word: int, device: DeviceInfo) -> Chains | None:
    """The chains with one more step, which goes after all those that it depends on. None if it cannot join them."""
    steps = [step, *(each for chain in chains for each in chain)]
    if len(steps) > _MOST_MEMBERS or sum(len(each.regions) + len(each.scalars) for each in steps) > device.max_operands:
        return None
    if device.max_bindings and len({buffer for each in steps for buffer, _ in each.regions}) > device.max_bindings:
        return None
    if not all(
        0 < _points(each) <= _MOST_POINTS and sum(n for _, n in each.allocate) <= _MOST_ALLOCATED for each in steps
    ):
        return None
    needed = [any(_conflict(step, each, fault_word) for each in chain) for chain in chains]
    joined = [each for chain, is_needed in zip(chains, needed, strict=True) if is_needed for each in chain] + [step]
    is_too_large = any(_points(each) > BundleSpec.MOST_CHAINED_POINTS for each in joined)
    if any(needed) and (is_too_large or not device.in_place):
        return None
    return [chain for chain, is_needed in zip(chains, needed, strict=True) if not is_needed] + [joined]


def _conflict(first: Step, second: Step, fault_word: int) -> bool:
    if not (isinstance(first.action, KernelSpec) and isinstance(second.action, KernelSpec)):
        return True
    shared = {buffer for buffer, _ in first.regions} & {buffer for buffer, _ in second.regions}
    return not shared.isdisjoint([*first.writes, *second.writes, fault_word])


def _points(step: Step) -> int:
    """Zero if it cannot be a member."""
    match step.action:
        case MapSpec(program) | RowSpec(program) | ReduceSpec(terms=program):
            return prod(program.shape)
        case MatmulSpec(depth=depth, epilogue=epilogue) if 1 in epilogue.shape[-2:]:
            return prod(epilogue.shape) * depth
        case QuantizedMatmulSpec(depth=depth, epilogue=epilogue, has_few_rows=True):
            return prod(epilogue.shape) * depth
        case GatherSpec(shape):
            return prod(shape)
        case ScatterSpec(shape, axis) if shape[axis] <= _MOST_SCATTERED:
            return prod(shape)
    return 0


def _as_one(chains: Chains) -> Step:
    steps = [step for chain in chains for step in chain]
    if len(steps) == 1:
        return steps[0]
    regions: list[tuple[int, int]] = []
    scalars: list[int] = []

    def member(step: Step) -> Member:
        assert isinstance(step.action, KernelSpec)
        placed = Member(step.action, len(regions), len(scalars))
        regions.extend(step.regions)
        scalars.extend(step.scalars)
        return placed

    spec = BundleSpec(tuple(tuple(map(member, chain)) for chain in chains), specialize=True)
    return Step(
        allocate=tuple(each for step in steps for each in step.allocate),
        action=spec,
        regions=tuple(regions),
        scalars=tuple(scalars),
        free=(),
        layer=max(steps, key=_points).layer,
        writes=tuple(each for step in steps for each in step.writes),
    )
