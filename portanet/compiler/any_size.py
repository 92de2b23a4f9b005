"""Lowers one of a series of plans that differ only in their sizes."""

from collections.abc import Collection, Sequence
from dataclasses import fields

from portanet.compiler.groups import Group
from portanet.compiler.lower import Task, lower
from portanet.engines.scalar import ScalarProgram
from portanet.engines.specs import KernelSpec


def lower_for_any_size(groups: Sequence[Group], built: Collection[KernelSpec]) -> list[Task]:
    """A group that the new sizes do not reach keeps its specialized kernel, one of those that are `built` already."""
    built_sizes = set(map(_sizes, built))  # lowering every group twice would be slow
    tasks = []
    for group in groups:
        lowered = lower(group, specialize=False, sizes_vary=True)
        if all(_sizes(task.action) in built_sizes for task in lowered):
            specialized = lower(group, specialize=True)
            lowered = specialized if all(task.action in built for task in specialized) else lowered
        tasks += lowered
    shared: dict[KernelSpec, KernelSpec] = {}  # hundreds of such plans may be kept, and layers repeat their specs
    for task in tasks:
        if isinstance(task.action, KernelSpec):
            task.action = shared.setdefault(task.action, task.action)
    return tasks


def _sizes(action: object) -> tuple[object, ...]:
    """Those of a spec's sizes that are quick to find."""
    parts = [getattr(action, each.name) for each in fields(action)] if isinstance(action, KernelSpec) else []
    shapes = [each.shape for each in parts if isinstance(each, ScalarProgram)]
    return type(action), *shapes, getattr(action, "depth", None)
