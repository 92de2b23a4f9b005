"""Turns kernel specs into C-like source. An engine supplies a `Dialect` of words and a `Schedule` of loops."""

from portanet.engines.codegen.dialect import Dialect, ScalarDialect
from portanet.engines.codegen.loops import unravel, walk
from portanet.engines.codegen.schedule import Body, Schedule, can_vectorize, run_reduce_epilogue, terms_adjoin
from portanet.engines.codegen.text import block, fill, show_source
from portanet.engines.codegen.writer import WORKSPACE, KernelWriter, Point

__all__ = [
    "WORKSPACE", "Body", "Dialect", "KernelWriter", "Point", "ScalarDialect", "Schedule", "block", "can_vectorize",
    "fill", "run_reduce_epilogue", "show_source", "terms_adjoin", "unravel", "walk",
]  # fmt: skip
