"""Stand-ins for engines and devices that this machine may not have."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_array_equal

import portanet as pn
from portanet.engines import Combine, Evaluator, Kernel, RowSpec
from portanet.engines.cpu.engine import CpuEngine
from portanet.engines.evaluate import UFUNCS
from portanet.engines.opencl.engine import OpenCLEngine
from portanet.engines.opencl.gpu.schedule import GpuSchedule
from portanet.workout.devices import use


def gpu(compute_units, max_group_size=256):
    return GpuSchedule(compute_units, vector_bytes=16, local_memory=32 << 10, max_group_size=max_group_size)


class RowsInNumPy(CpuEngine):
    """Takes row kernels without compiling them, so that the compiler can be tried on many programs."""

    def describe(self):
        return replace(super().describe(), optional_families=frozenset({RowSpec}))

    def compile(self, specs):
        return [self._rows(spec) if isinstance(spec, RowSpec) else CpuEngine.compile(self, [spec])[0] for spec in specs]

    def _rows(self, spec):
        shape, program = spec.program.shape, Evaluator(spec.program)
        execute, axes = program._execute, tuple(range(spec.row_axes, len(shape)))

        def with_combine(step, registers, *others):
            if not isinstance(step, Combine):
                return execute(step, registers, *others)
            terms = np.broadcast_to(registers[step.source], shape)
            return UFUNCS[step.reduction].reduce(terms, axes, step.dtype.numpy, keepdims=True)

        program._execute = with_combine
        return Kernel(spec.name, program)


def on_schedule(schedule):
    """This machine's OpenCL device, with another's schedule."""
    engine = OpenCLEngine(pn.asarray(0).device.engine.device)
    engine._schedule = replace(schedule, max_group_size=min(schedule.max_group_size, engine.device.max_work_group_size))
    return use(engine)


def kernels_checked_on_the_host(function, *arrays, run=lambda function: function):
    """Asserts that the results equal the `cpu` engine's, and gives the family of each kernel that made them."""
    with pn.use_engine("cpu"):
        expected = function(*map(pn.asarray, arrays))
    with pn.profile() as profile:
        results = run(function)(*map(pn.asarray, arrays))
    for result, right in zip(results, expected, strict=True):
        assert_array_equal(result.numpy(), right.numpy())
    return [each.name.partition("_")[0] for each in profile.kernels]
