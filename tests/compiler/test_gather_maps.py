"""Gathers fused with their readers, on an engine that is written with the public kit."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import portanet as pn
from portanet.engines import GatherMapSpec, Kernel, Operand
from portanet.engines.codegen import fits_32_bits
from portanet.engines.evaluate import Evaluator, host_view
from tests.helpers.engines import RowsInNumPy


class GatherMapsInNumPy(RowsInNumPy):
    def __init__(self, max_operands):
        self.max_operands, self.launches = max_operands, []

    def describe(self):
        return replace(super().describe(), optional_families=frozenset({GatherMapSpec}), max_operands=self.max_operands)

    def compile(self, specs):
        compile_others = super().compile
        return [self.kernel(each) if isinstance(each, GatherMapSpec) else compile_others([each])[0] for each in specs]

    def kernel(self, spec):
        shape = spec.program.shape

        def look_up(regions, source, indices, step, extent):
            choices = host_view(Operand(source.slot, source.dtype, (step, *source.strides)), (extent, *shape), regions)
            return np.take_along_axis(choices, host_view(indices, shape, regions)[None], 0)[0]

        def launch(regions, scalars):
            self.launches.append((spec, len(regions) + len(scalars)))
            Evaluator(spec.program)(regions, scalars, [look_up(regions, *each) for each in spec.lookups])

        return Kernel(spec.name, launch)


@pytest.mark.parametrize(("max_operands", "fused_together"), [(12, 4), (48, 8)])
def test_many_gathers_of_one_table_stay_within_the_limits(max_operands, fused_together):
    rng, engine = np.random.default_rng(0), GatherMapsInNumPy(max_operands)
    table, rows = rng.integers(-9, 9, (9, 5)), rng.integers(0, 9, (11, 7))
    with pn.use_engine(pn.Device("gathering:0", engine, resolve=None)):
        weighted = pn.jit(lambda table, rows: sum(weight * table[each] for weight, each in enumerate(rows, 1)))
        found = weighted(pn.asarray(table), list(map(pn.asarray, rows)))
    assert_array_equal(found, np.tensordot(np.arange(1, 12), table[rows], 1))
    specs, operands = zip(*engine.launches, strict=True)
    assert max(operands) <= max_operands
    assert max(len(spec.lookups) for spec in specs) == fused_together
    assert fits_32_bits(specs[0])
    assert not fits_32_bits(replace(specs[0], lookups=(specs[0].lookups[0]._replace(extent=1 << 30),)))
