"""Runs a compiled plan on a device: takes buffers from the pool, and launches the kernels stage by stage."""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portanet.compiler import compile_graph, nodes
from portanet.compiler.memory import Plan, Step, Transfer
from portanet.compiler.node_ops import HostCallOp, LoopOp
from portanet.core import profiler
from portanet.core.scope import scope
from portanet.core.stages import Stage, cut_into_stages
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
        stages, numbers = cut_into_stages(
            plan, [next(kernels) if isinstance(step.action, KernelSpec) else None for step in plan.steps]
        )
        self._stages = [(stage, device.engine.sequence(stage.calls) if stage.calls else None) for stage in stages]
        self._bodies = {step.action: Program(step.body, device) for step in plan.steps if step.body is not None}
        self._outputs = [(numbers[output[0]], *output[1:]) for output in plan.outputs]
        self._last_taken = [0] * len(numbers)  # ids of the last run's buffers: reusing them saves rebinding

    def run(
        self,
        inputs: Sequence[Stored],
        scalars: Sequence[np.generic],
        before_overwriting: Callable[[], None] | None = None,
        *,
        shifts: Sequence[tuple[int, int]] = (),
        count: int | None = None,
    ) -> list[Stored]:
        """The outputs. The caller must replace each overwritten input by its output. Other holders see no change.

        For a loop, each of `shifts` moves the input at a position along its storage, and only `count` outputs are made.
        """
        plan, device = self.plan, self.device
        if plan.overwritten:
            inputs = list(inputs)
            for position in plan.overwritten:
                # Copy-on-write. The plan also assumes that a buffer which it writes starts at offset zero.
                if inputs[position].storage.holders > 1 or inputs[position].layout.offset:
                    inputs[position] = dense_copy(inputs[position], inputs[position].layout.order)
        storages: list[Any] = [value.storage for value in inputs]
        storages.append(device.fault_word.storage)
        buffers = [storage.buffer for storage in storages]
        unassigned = [None] * (len(self._last_taken) - len(storages))
        storages += unassigned
        buffers += unassigned
        offsets = [value.layout.offset for value in inputs] + [0] * (len(unassigned) + 1)
        for position, shift in shifts:
            offsets[position] += shift
        numbers = (*scalars, *plan.constants)
        take, last_taken = device.pool.take, self._last_taken

        for stage, replay in self._stages:
            for buffer, nbytes in stage.allocate:
                storages[buffer] = take(nbytes, last_taken[buffer])
                buffers[buffer] = storages[buffer].buffer
                last_taken[buffer] = id(buffers[buffer])
            if stage.begins_overwriting and before_overwriting:
                before_overwriting()
            if replay is None:
                assert stage.on_host is not None
                self._on_host(stage.on_host, storages, buffers, offsets)
            else:
                try:
                    if profiler.running:
                        self._time_each(stage, buffers, offsets, numbers)
                    else:
                        replay(buffers, offsets, numbers)
                finally:
                    if plan.may_fault:
                        device.fault_word.unread = True
            for buffer in stage.free:
                storages[buffer] = buffers[buffer] = None
        device.engine.start_launches()

        return [
            inputs[buffer] if is_update else Stored(storages[buffer], dtype, _shifted(layout, offsets[buffer]), device)
            for buffer, dtype, layout, is_update in self._outputs[:count]
        ]

    def _time_each(self, stage: Stage, buffers: list[Any], offsets: list[int], scalars: Sequence[np.generic]) -> None:
        engine = self.device.engine
        for call, layer in zip(stage.calls, stage.layers, strict=True):
            launch = engine.sequence([call])
            engine.synchronize()
            start = time.perf_counter()
            launch(buffers, offsets, scalars)
            engine.synchronize()
            profiler.record(call.kernel.name, layer or scope.layer, start, time.perf_counter() - start)

    def _on_host(self, step: Step, storages: list[Any], buffers: list[Any], offsets: list[int]) -> None:
        if isinstance(step.action, LoopOp):
            self._loop(step.action, step.regions, storages, buffers, offsets)
            return
        *given, (result, _) = step.regions
        if isinstance(step.action, Transfer):
            storages[result] = (self.device.read if step.action.to_host else self.device.upload)(storages[result])
            buffers[result] = None if step.action.to_host else storages[result].buffer
            return
        assert isinstance(step.action, HostCallOp)

        def read(arrays: Sequence[NDArray[Any]]) -> None:
            places = zip(given, arrays, strict=True)
            self.device._read_into([(storages[buffer], offsets[buffer], array) for (buffer, _), array in places])

        self.device.write(storages[result], step.action.function(read))

    def _loop(
        self,
        loop: LoopOp,
        regions: Sequence[tuple[int, int]],
        storages: list[Any],
        buffers: list[Any],
        offsets: list[int],
    ) -> None:
        """Each step runs the body's program on other slices. Nothing waits for the device."""
        device, run = self.device, self._bodies[loop].run
        given, results = regions[: len(loop.inputs)], regions[len(loop.inputs) :]
        stacked = loop.outputs[loop.carries :]
        # These stay alive as holders, so the first step overwrites none of them.
        first = [
            Stored(storages[buffer], node.dtype, _shifted(node.layout, offsets[buffer] + offset), device)
            for node, (buffer, offset) in zip((*loop.inputs, *stacked), (*given, *results[loop.carries :]), strict=True)
        ]
        moving = [
            *enumerate(loop.strides, loop.carries),
            *enumerate([node.layout.size for node in stacked], len(loop.inputs)),
        ]
        inputs = [value.view(value.layout) for value in first]
        for step in loop.steps:
            shifts = [(at, step * stride) for at, stride in moving]
            inputs[: loop.carries] = run(inputs, (), shifts=shifts, count=loop.carries)
        for last, (buffer, _) in zip(inputs, results[: loop.carries], strict=False):
            if last.layout.size:
                own = dense_copy(last, last.layout.order) if last.storage.holders > 1 or last.layout.offset else last
                storages[buffer], buffers[buffer] = own.storage, own.storage.buffer


def dense_copy(value: Stored, order: Axes | None = None) -> Stored:
    """The same elements in a storage of their own, in row-major order unless another is given."""
    program = _copier(value.dtype, Layout(value.layout.shape, value.layout.strides), order, value.device)
    return program.run([value], [])[0]


@lru_cache(maxsize=256)
def _copier(dtype: DType, layout: Layout, order: Axes | None, device: Device) -> Program:
    source = nodes.given(dtype, layout)
    copied = nodes.copy(source, order=order)
    return Program(compile_graph("copy", [source], [], [copied], [], {}, specialize=False, device=device.info), device)


def _shifted(layout: Layout, offset: int) -> Layout:
    return Layout(layout.shape, layout.strides, layout.offset + offset) if offset else layout
