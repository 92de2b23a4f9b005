"""Turns scalar programs into C-like source. An engine supplies a `Dialect`, and the loops around the statements."""

from portanet.engines.codegen.dialect import Dialect
from portanet.engines.codegen.loops import unravel, walk
from portanet.engines.codegen.text import block, fill
from portanet.engines.codegen.writer import KernelWriter, Point

__all__ = ["Dialect", "KernelWriter", "Point", "block", "fill", "unravel", "walk"]
