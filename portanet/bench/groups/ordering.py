"""Sorts, scans and the ops that are made of them, in the shapes that suit a device least."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import portanet as pn
from portanet.bench.frameworks import Framework
from portanet.bench.kernels import Problem, normal
from portanet.bench.rows import Array, Row, Shapes, Target
from portanet.layout import Shape

_ELEMENTS, _TOP = 4_000_000, 30


def rows(shapes: Shapes) -> Iterator[Row]:
    def scaled(length: int) -> int:
        return max(length * (shapes.elements or _ELEMENTS) // _ELEMENTS, _TOP)

    wide, tall, long, flat = (24, scaled(31_000)), (scaled(1_500_000), 2), (3, scaled(400_000)), (scaled(_ELEMENTS),)
    yield _row("topk", f"the top {_TOP} in each row of", wide, normal, _top)
    yield _row("cumsum", "a cumulative sum down", tall, normal, _running_sums, tolerance=1e-4)
    yield _row("sort", "a sort of each row of", long, normal, _sorted, bound=1)
    yield _row("unique", "the distinct values among", flat, _repeating, _distinct)
    yield _row("nonzero", "the positions of the half that are not zero among", flat, _half_zeros, _positions)


def _row(
    name: str,
    title: str,
    shape: Shape,
    operands: Callable[[Shape], list[Array]],
    op: Callable[[Any, Any], Any],
    tolerance: float = 0,
    bound: float = 0.7,
) -> Row:
    problem = Problem(partial(operands, shape), partial(_by_numpy, op), tolerance)
    cases = [problem.case(framework, partial(_kernel, op)) for framework in ("portanet", "torch")]
    title += " " + "×".join(f"{length:,}" for length in shape)
    return Row(name, title, cases, [Target("portanet", "speed", bound, ["torch"])])


def _kernel(op: Callable[[Any, Any], Any], framework: Framework, x: Any) -> Callable[[], Any]:
    return partial(op, framework.module, x)


def _by_numpy(op: Callable[[Any, Any], Any], x: Array) -> Any:
    return op(np, x)


def _repeating(shape: Shape) -> list[Array]:
    """Each value about forty times."""
    return [np.random.default_rng(0).integers(0, shape[0] // 40 + 1, shape)]


def _half_zeros(shape: Shape) -> list[Array]:
    return [np.maximum(each, 0) for each in normal(shape)]


def _top(library: Any, x: Any) -> Any:
    return -np.sort(-x)[:, :_TOP] if library is np else library.topk(x, _TOP).values


def _running_sums(library: Any, x: Any) -> Any:
    return pn.cumulative_sum(x, axis=0) if library is pn else library.cumsum(x, 0)


def _sorted(library: Any, x: Any) -> Any:
    return library.sort(x) if library in (pn, np) else library.sort(x).values


def _distinct(library: Any, x: Any) -> Any:
    return pn.unique_values(x) if library is pn else library.unique(x)


def _positions(library: Any, x: Any) -> Any:
    return library.nonzero(x)[0] if library in (pn, np) else library.nonzero(x)[:, 0]
