"""Runs a plan on a device."""

import time
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from portanet.compiler import compile_graph, nodes
from portanet.compiler.lower import HostCall
from portanet.compiler.memory import Move, Plan, Step
from portanet.core import profiler
from portanet.core.scope import scope
from portanet.core.values import Stored
from portanet.dtypes import DType
from portanet.engines.device import Device
from portanet.engines.specs import KernelSpec
from portanet.layout import Axes, Layout


class Program:
    """A plan with its kernels.

    It holds no buffer between runs, so programs share the pool and threads share programs.
    """

    def __init__(self, plan: Plan, device: Device) -> None:
        profiler.start_if_asked()
        self.plan = plan
        self.device = device
        kernels = iter(device.compile([step.action for step in plan.steps if isinstance(step.action, KernelSpec)]))
        self._steps = [(step, next(kernels) if isinstance(step.action, KernelSpec) else None) for step in plan.steps]

    def run(self, inputs: Sequence[Stored], scalars: Sequence[np.generic]) -> list[Stored]:
        """The outputs. An input that the plan overwrites must be replaced by its output; other holders keep the old."""
        plan, device = self.plan, self.device
        if plan.overwritten:
            inputs = list(inputs)
            for position in plan.overwritten:
                # The plan takes an overwritten buffer for its own, and its own start at offset zero.
                if inputs[position].storage.holders > 1 or inputs[position].layout.offset:
                    inputs[position] = dense_copy(inputs[position], inputs[position].layout.order)
        unassigned = plan.buffer_count - len(inputs)
        storages: list[Any] = [value.storage for value in inputs] + [None] * unassigned
        offsets = [value.layout.offset for value in inputs] + [0] * unassigned
        storages[len(inputs)] = device.fault_word.storage
        numbers = (*scalars, *plan.constants)
        take = device.pool.take

        for step, kernel in self._steps:
            for buffer, nbytes in step.take:
                storages[buffer] = take(nbytes)
            if kernel is None:
                self._on_host(step, storages, offsets)
            else:
                regions = [(storages[buffer].buffer, offsets[buffer] + offset) for buffer, offset in step.regions]
                if kernel.workspace:
                    workspace = take(kernel.workspace)
                    regions.append((workspace.buffer, 0))
                if profiler.running:
                    device.engine.synchronize()
                    start = time.perf_counter()
                    kernel.launch(regions, [numbers[number] for number in step.scalars])
                    device.engine.synchronize()
                    profiler.record(kernel.name, step.layer or scope.layer, start, time.perf_counter() - start)
                else:
                    kernel.launch(regions, [numbers[number] for number in step.scalars])
                if plan.may_fault:
                    device.fault_word.unread = True
            for buffer in step.give_back:
                storages[buffer] = None

        return [
            inputs[buffer] if is_update else Stored(storages[buffer], dtype, _shifted(layout, offsets[buffer]), device)
            for buffer, dtype, layout, is_update in plan.outputs
        ]

    def _on_host(self, step: Step, storages: list[Any], offsets: list[int]) -> None:
        *given, (result, _) = step.regions
        if isinstance(step.action, Move):
            storages[result] = (self.device.read if step.action.is_parking else self.device.upload)(storages[result])
            return
        assert isinstance(step.action, HostCall)
        readers = [partial(self.device._read_into, storages[buffer], offsets[buffer]) for buffer, _ in given]
        self.device.write(storages[result], step.action.function(*readers))


def dense_copy(value: Stored, order: Axes | None = None) -> Stored:
    """The same elements in a storage of their own, in row-major order unless another is given."""
    program = _copier(value.dtype, Layout(value.layout.shape, value.layout.strides), order, value.device)
    return program.run([value], [])[0]


@lru_cache(maxsize=256)
def _copier(dtype: DType, layout: Layout, order: Axes | None, device: Device) -> Program:
    source = nodes.given(dtype, layout)
    plan = compile_graph(
        [source], [], [nodes.copy(source, order=order)], [], donors={}, specialize=False, device=device.info
    )
    return Program(plan, device)


def _shifted(layout: Layout, offset: int) -> Layout:
    return Layout(layout.shape, layout.strides, layout.offset + offset) if offset else layout
