"""Symbolic graphs: build an expression of variables, differentiate it, and feed it. `pn.jit` is built here too."""

from portanet.graph.symbolic import Executor, gradient, var

__all__ = ["Executor", "gradient", "var"]
