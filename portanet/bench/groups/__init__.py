"""The rows, in groups. A new group is a function from `Shapes` to rows, and a line in `GROUPS`."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from portanet.bench import sweep
from portanet.bench.groups import (
    elementwise,
    gemm,
    gpu,
    growth,
    inference,
    lengths,
    linalg,
    memory,
    ordering,
    pytorch_device,
    quantized,
    ranks,
    steps,
    transforms,
)
from portanet.bench.rows import Row, Shapes
from portanet.errors import ArgumentError

GROUPS: dict[str, Callable[[Shapes], Iterable[Row]]] = {
    "steps": steps.rows,
    "large-steps": steps.large_rows,
    "inference": inference.rows,
    "quantized": quantized.rows,
    "transforms": transforms.rows,
    "pytorch": pytorch_device.rows,
    "ranks": ranks.rows,
    "gemm": gemm.rows,
    "bandwidth": elementwise.bandwidth_rows,
    "activations": elementwise.activation_rows,
    "ordering": ordering.rows,
    "linalg": linalg.rows,
    "eager": elementwise.eager_rows,
    "startup": growth.startup_rows,
    "lengths": lengths.rows,
    "footprint": growth.footprint_rows,
    "scaling": growth.scaling_rows,
    "memory": memory.rows,
    "loader": memory.loader_rows,
    "precision": steps.precision_rows,
    "sweep": sweep.rows,
    "gpu": gpu.rows,
}


def select(patterns: Sequence[str], shapes: Shapes) -> list[tuple[str, Row]]:
    """The rows that the patterns name, by their own name or their group's, each with its group. None names all."""
    every = [(group, row) for group, rows in GROUPS.items() for row in rows(shapes)]

    def fits(pattern: str, group: str, row: Row) -> bool:
        return fnmatchcase(group, pattern) or fnmatchcase(row.name, pattern)

    for pattern in patterns:
        if not any(fits(pattern, *each) for each in every):
            raise ArgumentError(
                f"no group or row is named {pattern!r}; choose from {', '.join(GROUPS)}, "
                "or from the rows that `portanet bench --list` shows"
            )
    return [each for each in every if any(fits(pattern, *each) for pattern in patterns or ["*"])]
