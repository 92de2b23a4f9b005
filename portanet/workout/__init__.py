"""Runs every kernel template and scalar primitive on small ragged shapes, and compares with the `cpu` engine.

A new kernel joins by an `@exercise` in one of these modules. Shapes stay small enough for a simulator.
"""

from portanet.workout import (
    attention,
    axes,
    comparing,
    dropout,
    indexing,
    primitives,
    products,
    quantized,
    reductions,
    triangles,
)

# What most programs need comes first, since `portanet check` may run out of time.
_MODULES = products, reductions, primitives, indexing, attention, quantized, axes, triangles, dropout
_ORDER = [each.__name__ for each in _MODULES]
EXERCISES = dict(sorted(comparing.EXERCISES.items(), key=lambda entry: _ORDER.index(entry[1].__module__)))

__all__ = [
    "EXERCISES",
    "attention",
    "axes",
    "dropout",
    "indexing",
    "primitives",
    "products",
    "quantized",
    "reductions",
    "triangles",
]
