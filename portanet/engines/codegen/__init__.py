"""Turns kernel specs into source text. An engine supplies a `Dialect` (syntax) and a `Schedule` (loops)."""

from portanet.engines.codegen.dialect import Dialect, ScalarDialect
from portanet.engines.codegen.gpu.schedule import GpuSchedule
from portanet.engines.codegen.gpu.target import Draft, Team
from portanet.engines.codegen.index_width import fits_32_bits
from portanet.engines.codegen.loops import unravel, walk
from portanet.engines.codegen.products import nests_of, split_k
from portanet.engines.codegen.rows import Pass, Rows, Sweep, Total, can_vectorize
from portanet.engines.codegen.schedule import Body, Schedule, as_reduction
from portanet.engines.codegen.text import block, fill, show_source
from portanet.engines.codegen.writer import WORKSPACE, KernelWriter, Point
from portanet.layout import round_up

__all__ = [
    "WORKSPACE", "Body", "Dialect", "Draft", "GpuSchedule", "KernelWriter", "Pass", "Point", "Rows", "ScalarDialect",
    "Schedule", "Sweep", "Team", "Total", "as_reduction", "block", "can_vectorize", "fill", "fits_32_bits", "nests_of",
    "round_up", "show_source", "split_k", "unravel", "walk",
]  # fmt: skip
