"""Checks derivatives against central differences of the reference, in `float64`, along random directions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np

import portanet as pn
from portanet.conformance.calls import Call, Input
from portanet.conformance.expectation import MismatchError, evaluate, expect
from portanet.conformance.layouts import Array
from portanet.conformance.modes import run
from portanet.conformance.record import Mode, Record
from portanet.conformance.records import RECORDS

_STEP = 2.0**-12  # a small part of the distance from a smooth sample to any kink
# Relative to Σ |gradient · direction|. In float64, the finite differences are less exact than the gradient.
_TOLERANCES = {"float32": 5e-5, "float64": 1e-6}


class Objective:
    """Σ weight · resultᵒʳᵈᵉʳ over an op's float results. The weights are random cotangents.

    Squaring gives even a linear op a second derivative, which tests that its VJP can itself be differentiated.
    """

    def __init__(self, record: Record, call: Call, order: int) -> None:
        self.record, self.call, self.order = record, call, order
        self._rng = np.random.default_rng(0)
        self.varied = [at for at, each in enumerate(call.inputs()) if each.operand and each.dtype.is_float]
        expected = expect(record, call)
        self._count = len(expected)
        self.weights = {
            at: Input(self._random(each.values.shape), each.dtype)
            for at, each in enumerate(expected)
            if each.dtype.is_float
        }
        self.directions = [[self._direction(call.inputs()[at]) for at in self.varied] for _ in range(order)]
        self.constants = [*self.weights.values(), *(self.directions[0] if order == 2 else [])]

    def value(self, tensors: Sequence[Any], weights: Sequence[Any]) -> Any:
        results = self.record.results(self.call, tensors, self._count)
        powers = [results[at] * results[at] if self.order == 2 else results[at] for at in self.weights]
        return _inner_product(powers, weights)

    def gradients(self, mode: Mode, tensors: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        """The gradient of the objective, or at second order that of its derivative along the first direction."""
        weights, direction = constants[: len(self.weights)], constants[len(self.weights) :]

        def value(*given: Any) -> Any:
            return self.value(given, weights)

        def along_direction(*given: Any) -> Any:
            return _inner_product(_gradients(mode, value, given, self.varied), direction)

        if mode == "eager" and self.order == 1:
            return self._by_backward(tensors, weights)
        return _gradients(mode, along_direction if self.order == 2 else value, tensors, self.varied)

    def check(self, title: str, gradients: Sequence[Array]) -> None:
        """Compare each operand's gradient with a finite difference of the reference, along its last direction."""
        for at, gradient, direction in zip(self.varied, gradients, self.directions[-1], strict=True):
            if (gradient.dtype, gradient.shape) != (direction.values.dtype, direction.shape):
                raise MismatchError(f"{title}: input {at} got a gradient of {gradient.dtype} {gradient.shape}")
            self._check_slope(f"{title}: along input {at}", direction, gradient.astype(np.float64) * direction.values)

    def tangents(self, tensors: Sequence[Any], directions: Sequence[Any]) -> list[list[Any]]:
        """For each operand in turn, the float results' derivatives along its direction, by `pn.jvp`."""

        def results(varied: int, operand: Any) -> list[Any]:
            given = [operand if at == varied else each for at, each in enumerate(tensors)]
            made = self.record.results(self.call, given, self._count)
            return [made[at] for at in self.weights]

        return [
            pn.jvp(partial(results, at), (tensors[at],), (direction,))[1]
            for at, direction in zip(self.varied, directions, strict=True)
        ]

    def check_tangents(self, title: str, tangents: Iterator[Array]) -> None:
        """Take what `tangents` gave, and compare each operand's with a finite difference of the reference."""
        for at, direction in zip(self.varied, self.directions[-1], strict=True):
            terms = []
            for weight, tangent in zip(self.weights.values(), tangents, strict=False):
                if (tangent.dtype, tangent.shape) != (weight.values.dtype, weight.shape):
                    raise MismatchError(f"{title}: a result got a tangent of {tangent.dtype} {tangent.shape}")
                terms.append((tangent.astype(np.float64) * weight.values).ravel())
            self._check_slope(f"{title}: along input {at}", direction, np.concatenate(terms))

    def _check_slope(self, title: str, direction: Input, terms: Array) -> None:
        """The `terms` must add up to the objective's derivative along `direction`."""
        alone = [each if each is direction else Input(0 * each.values) for each in self.directions[-1]]
        coarse, fine = (self._difference([*self.directions[:-1], alone], step) for step in (2 * _STEP, _STEP))
        scale = 1 + np.abs(terms[np.isfinite(terms)]).sum() + self._size() * 0.1
        if not abs(coarse - fine) <= 1e-3 * scale:
            return  # the reference has a jump or a pole here, and so no derivative
        slack = _TOLERANCES[self._narrowest()] * scale + 2 * abs(coarse - fine)
        if not abs(terms.sum() - fine) <= slack:
            raise MismatchError(f"{title} it is {terms.sum():.9g}, not {fine:.9g} ± {slack:.2g}")

    def _by_backward(self, tensors: Sequence[pn.Tensor], weights: Sequence[pn.Tensor]) -> list[pn.Tensor]:
        given = [each.detach() for each in tensors]
        for at in self.varied:
            given[at].requires_grad = True
        results = self.record.results(self.call, given, self._count)
        for at, weight in zip(self.weights, weights, strict=True):
            if results[at].requires_grad:
                results[at].backward(weight, retain_graph=True)
        found = [(given[at], given[at].grad) for at in self.varied]
        return [pn.zeros_like(leaf) if gradient is None else gradient for leaf, gradient in found]

    def _difference(self, directions: Sequence[Sequence[Input]], step: float) -> float:
        total = 0.0
        for signs in product((1, -1), repeat=len(directions)):
            shifts = [
                sum(sign * step * each.values.astype(np.float64) for sign, each in zip(signs, parts, strict=True))
                for parts in zip(*directions, strict=True)
            ]
            with np.errstate(invalid="ignore"):  # infinite results have no derivative, which check() then sees
                total += prod(signs) * sum(float(each.sum()) for each in self._terms(shifts))
        return total / (2 * step) ** len(directions)

    def _terms(self, shifts: Sequence[Any]) -> list[Array]:
        remaining = iter(shifts)
        results = evaluate(self.record, self.call, lambda operand: operand.astype(np.float64) + next(remaining))
        with np.errstate(all="ignore"):
            return [results[at] ** self.order * weight.values.astype(np.float64) for at, weight in self.weights.items()]

    def _size(self) -> float:
        """Rounding errors of the results reach a gradient even where its terms cancel."""
        return sum(float(np.abs(each).sum()) for each in self._terms([0] * len(self.varied)))

    def _narrowest(self) -> str:
        dtypes = [each.dtype for each in (*self.weights.values(), *self.directions[0])]
        return min(dtypes, key=lambda dtype: dtype.itemsize).name

    def _direction(self, like: Input) -> Input:
        return Input(self._random(like.shape), like.dtype)

    def _random(self, shape: tuple[int, ...]) -> Array:
        return np.asarray(self._rng.uniform(0.5, 1, shape) * self._rng.choice([-1, 1], shape))


def check_gradient(name: str, call: Call, mode: Mode = "eager", order: int = 1) -> None:
    """The op's first or second derivative is the reference's, by `backward`, `pn.grad` or `pn.graph.gradient`."""
    _check([Objective(RECORDS[name], call, order)], mode)


def check_gradients_together(cases: Sequence[tuple[str, Call]], mode: Mode, order: int) -> None:
    """So are those of several ops in one program."""
    _check([Objective(RECORDS[name], call, order) for name, call in cases], mode)


def check_jvp(name: str, call: Call, mode: Mode = "eager") -> None:
    """The op's derivative by `pn.jvp` is the reference's."""
    check_jvps_together([(name, call)], mode)


def check_jvps_together(cases: Sequence[tuple[str, Call]], mode: Mode) -> None:
    """So are those of several ops in one program."""
    objectives = [Objective(RECORDS[name], call, order=1) for name, call in cases]

    def program(*tensors: Any) -> list[Any]:
        remaining = iter(tensors)
        return [
            each.tangents([next(remaining) for _ in each.call.inputs()], [next(remaining) for _ in each.varied])
            for each in objectives
        ]

    results = run(mode, program, [x for each in objectives for x in (*each.call.inputs(), *each.directions[0])])
    tangents = (each.values for each in results)
    for each in objectives:
        each.check_tangents(f"the {mode} jvp of {each.record.name} is wrong", tangents)


def _check(objectives: Sequence[Objective], mode: Mode) -> None:
    def program(*tensors: Any) -> list[list[Any]]:
        remaining = iter(tensors)
        return [
            each.gradients(
                mode, [next(remaining) for _ in each.call.inputs()], [next(remaining) for _ in each.constants]
            )
            for each in objectives
        ]

    results = iter(run(mode, program, [x for each in objectives for x in (*each.call.inputs(), *each.constants)]))
    for each in objectives:
        title = f"the {mode} derivative of order {each.order} of {each.record.name} is wrong"
        each.check(title, [next(results).values for _ in each.varied])


def _inner_product(left: Sequence[Any], right: Sequence[Any]) -> Any:
    first, *others = [pn.sum(a * b) for a, b in zip(left, right, strict=True)]
    return sum(others, first)


def _gradients(mode: Mode, function: Callable[..., Any], given: Sequence[Any], varied: Sequence[int]) -> list[Any]:
    if mode == "symbolic":
        return list(pn.graph.gradient(function(*given), [given[at] for at in varied]))
    return list(pn.grad(function, argnums=tuple(varied))(*given))
