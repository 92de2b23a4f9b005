"""Ops that do little arithmetic: on large tensors, where memory is the limit, and on small ones, where Python is."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

import portanet as pn
from portanet.bench.frameworks import Driver, Framework, Torch, opencl_device
from portanet.bench.kernels import Kernel, Problem, normal
from portanet.bench.rows import Array, BenchCase, ResultCheck, Row, Shapes, Target, TimedLoop
from portanet.bench.training import REFERENCES
from portanet.nn import functional as F
from portanet.reference import networks, norms

_QUEUED, _SMALL = 1000, (64,)
_POLICY = 8, 64, 64, 4


def bandwidth_rows(shapes: Shapes) -> Iterator[Row]:
    matrix = height, width = _matrix(shapes)
    yield _against_a_copy("fused", "relu(a*x+b)*y", [matrix] * 4, matrix, _fused, _fused_reference)
    yield _against_a_copy("layer-norm", "layer norm", [matrix, (width,), (width,)], matrix, _norm, _norm_reference)
    for axis, length in enumerate([width, height]):
        ours, reference = partial(pn.sum, axis=axis), partial(np.sum, axis=axis)
        yield _against_a_copy(f"sum-{axis}", f"a sum over axis {axis}", [matrix], (length,), ours, reference)


def activation_rows(shapes: Shapes) -> Iterator[Row]:
    yield _against_pytorch("gelu", _matrix(shapes), F.gelu, _torch_gelu, networks.gelu)
    yield _against_pytorch("softmax", _matrix(shapes), F.softmax, _torch_softmax, networks.softmax)


def eager_rows(shapes: Shapes) -> Iterator[Row]:
    problem = Problem(partial(normal, _SMALL, _SMALL), _additions, tolerance=1e-4)
    cases = [problem.case(name, partial(_eager, _additions)) for name in ("portanet", "torch")]
    title = f"{_QUEUED:,} additions of {_SMALL[0]} elements, queued, and one wait"
    yield Row("small-ops", title, cases, [Target("portanet", "cost", 20, ["torch"])])
    check = ResultCheck.like(_acting, 1e-5, REFERENCES)
    cases = [BenchCase(name, name, _acting, check) for name in ("portanet", "torch")]
    title = f"a network of {'-'.join(map(str, _POLICY))} on a NumPy array, compiled, beside eager PyTorch"
    yield Row("policy", title, cases, [Target("portanet", "speed", 1, ["torch"])])


def _acting(framework: Framework) -> TimedLoop:
    """A step of an agent in its environment, which is all overhead."""
    library, (observation,) = framework.module, normal((1, _POLICY[0]))
    library.manual_seed(0)
    layers = [each for sizes in pairwise(_POLICY) for each in (library.nn.Linear(*sizes), library.nn.Tanh())]
    model = library.nn.Sequential(*layers[:-1])
    device = framework.device if isinstance(framework, Torch) else None
    policy = pn.jit(model) if library is pn else model.to(device)

    def ours() -> Any:
        with pn.no_grad():
            return policy(pn.asarray(observation)).numpy()

    def theirs() -> Any:
        with library.inference_mode():
            return policy(library.as_tensor(observation, device=device)).cpu().numpy()

    act = ours if library is pn else theirs
    return TimedLoop(act, act())


def _matrix(shapes: Shapes) -> tuple[int, int]:
    elements = shapes.elements or 1 << 24
    width = math.isqrt(elements)
    return elements // width, width


def _against_pytorch(
    name: str, matrix: tuple[int, int], ours: Callable[..., Any], theirs: Kernel, reference: Callable[..., Array]
) -> Row:
    problem = Problem(partial(normal, matrix), reference)
    cases = [problem.case("portanet", partial(_eager, ours)), problem.case("torch", theirs)]
    targets = [Target("portanet", "speed", 1.25, ["torch"])]
    return Row(name, f"{name} of {matrix[0]}×{matrix[1]}", cases, targets, traffic=8 * math.prod(matrix))


def _against_a_copy(
    name: str,
    title: str,
    operands: list[tuple[int, ...]],
    result: tuple[int, ...],
    ours: Callable[..., Any],
    reference: Callable[..., Array],
) -> Row:
    """The copy moves as many bytes as the op. A kernel copies too, since a driver may copy on just one core."""
    moved = sum(map(math.prod, [*operands, result]))
    source = partial(normal, (moved // 2,))
    cases = [
        Problem(partial(normal, *operands), reference).case("portanet", partial(_compiled, ours)),
        Problem(source, np.negative).case("portanet", partial(_compiled, pn.negative), "copy by a kernel"),
        Problem(source, np.positive).case("driver", _drivers_copy, "copy by the driver"),
    ]
    copies = [case.label for case in cases[1:]]
    targets = [
        Target("portanet", "speed", 0.7, copies, lambda place: opencl_device(place) is not None),
        Target("portanet", "speed", 0.7, copies[:1], lambda place: opencl_device(place) is None),
    ]
    return Row(name, f"{title}, {operands[0][0]}×{operands[0][1]}", cases, targets, traffic=4 * moved)


def _eager(function: Callable[..., Any], framework: Framework, *operands: Any) -> Callable[[], Any]:
    return partial(function, *operands)


def _compiled(function: Callable[..., Any], framework: Framework, *operands: Any) -> Callable[[], Any]:
    return partial(pn.jit(function), *operands)


def _drivers_copy(framework: Driver, source: Any) -> Callable[[], Any]:
    out = framework.put(np.zeros(source.shape, source.dtype))

    def copy() -> Any:
        framework.module.enqueue_copy(framework.queue, out.data, source.data)
        return out

    return copy


# portanet takes a result's buffer from its pool, so PyTorch too is spared the page faults of a new one.
def _torch_gelu(framework: Framework, x: Any) -> Callable[[], Any]:
    return partial(framework.module.nn.functional.gelu, x, out=x.clone())


def _torch_softmax(framework: Framework, x: Any) -> Callable[[], Any]:
    return partial(framework.module.softmax, x, -1, out=x.clone())


def _additions(x: Any, y: Any) -> Any:
    for _ in range(_QUEUED):
        x = x + y
    return x


def _fused(a: pn.Tensor, x: pn.Tensor, b: pn.Tensor, y: pn.Tensor) -> pn.Tensor:
    return F.relu(a * x + b) * y


def _norm(x: pn.Tensor, weight: pn.Tensor, bias: pn.Tensor) -> pn.Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _fused_reference(a: Array, x: Array, b: Array, y: Array) -> Any:
    return np.maximum(a * x + b, 0) * y


def _norm_reference(x: Array, weight: Array, bias: Array) -> Any:
    return norms.layer_norm(x, weight.shape, weight, bias)
