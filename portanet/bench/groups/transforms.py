"""Loops and batches: an LSTM over a long sequence, and per-example gradients beside `torch.func`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import portanet as pn
from portanet.bench.frameworks import Framework
from portanet.bench.kernels import normal
from portanet.bench.networks import CNN, MLP, Network
from portanet.bench.rows import BenchCase, Figure, ResultCheck, Row, Shapes, Target, TimedLoop

_REFERENCES = ("torch", "portanet's cpu engine")
_TOLERANCE = 1e-3
_SHORT, _LONG = 16, 1000  # steps
_GROUPS = 4  # of the group norms that stand in for batch norms, under which an example has no gradient of its own


@dataclass(frozen=True)
class Recurrence:
    batch_size: int
    width: int
    steps: int

    def __str__(self) -> str:
        return f"width {self.width}, batch {self.batch_size}"


def rows(shapes: Shapes) -> Iterator[Row]:
    long = Recurrence(shapes.batch_size or 32, shapes.width or 256, shapes.tokens or _LONG)
    yield _beside_torch("lstm", f"an LSTM's gradients over {long.steps:,} steps, {long}", partial(_lstm, long))
    cases = [
        BenchCase(label, "portanet", partial(_compiling, each), _like(partial(_lstm, each)), "cold")
        for label, each in {"short": replace(long, steps=_SHORT), "long": long}.items()
    ]
    title = f"compiling them for {_SHORT} steps and for {long.steps:,}, {long}"
    yield Row("lstm-compiling", title, cases, [Target("long", "cost", 2, ["short"])])
    for network in MLP.resized(shapes), CNN.resized(shapes):
        title = f"a gradient for each example, {network}"
        yield _beside_torch(f"{network.name}-examples", title, partial(_per_example_gradients, network))


def _beside_torch(name: str, title: str, task: Callable[..., TimedLoop]) -> Row:
    cases = [
        BenchCase("portanet", "portanet", task, _like(task)),
        BenchCase("portanet, eager", "portanet", partial(task, is_compiled=False), _like(task)),
        BenchCase("torch", "torch", task, _like(task)),
    ]
    return Row(name, title, cases, [Target("portanet", "speed", 1, ["torch"])])


def _like(task: Callable[[Framework], TimedLoop]) -> ResultCheck:
    return ResultCheck.like(task, _TOLERANCE, _REFERENCES)


def _timed(framework: Framework, gradients: Callable[[], Any]) -> TimedLoop:
    """The result is the norm of each gradient."""

    def call() -> None:
        gradients()
        framework.wait()

    return TimedLoop(call, np.array([np.linalg.norm(framework.get(each).astype(np.float64)) for each in gradients()]))


def _lstm_gradients(recurrence: Recurrence, framework: Framework, is_compiled: bool) -> Callable[[], Any]:
    library = framework.module
    library.manual_seed(0)
    layer = library.nn.LSTM(recurrence.width, recurrence.width)
    layer = layer if library is pn else layer.to(vars(framework)["device"])
    x = framework.put(*normal((recurrence.steps, recurrence.batch_size, recurrence.width)))

    def gradients(x: Any) -> list[Any]:
        layer.zero_grad()
        (layer(x)[0] ** 2).mean().backward()
        return [each.grad for each in layer.parameters()]

    return partial(pn.jit(gradients) if library is pn and is_compiled else gradients, x)


def _lstm(recurrence: Recurrence, framework: Framework, is_compiled: bool = True) -> TimedLoop:
    return _timed(framework, _lstm_gradients(recurrence, framework, is_compiled))


def _compiling(recurrence: Recurrence, framework: Framework) -> Figure:
    """How much longer the first three calls take than three times the fourth."""
    gradients, times = _lstm_gradients(recurrence, framework, is_compiled=True), []
    for _ in range(4):
        start = time.perf_counter()
        gradients()
        framework.wait()
        times.append(time.perf_counter() - start)
    return Figure(max(sum(times[:3]) - 3 * times[3], 0), _timed(framework, gradients).result)


def _per_example_gradients(network: Network, framework: Framework, is_compiled: bool = True) -> TimedLoop:
    library = framework.module
    nn, func = library.nn, pn if library is pn else library.func
    layers = [
        nn.GroupNorm(np.gcd(_GROUPS, each.num_features).item(), each.num_features)
        if isinstance(each, nn.BatchNorm2d)
        else each
        for each in network.build(library)
    ]
    model = nn.Sequential(*layers) if library is pn else nn.Sequential(*layers).to(vars(framework)["device"])
    functional_call = (nn if library is pn else func).functional_call

    def loss(parameters: dict[str, Any], x: Any, label: Any) -> Any:
        return nn.functional.cross_entropy(functional_call(model, parameters, (x[None],)), label[None])

    mapped = func.vmap(func.grad(loss), (None, 0, 0))
    mapped = pn.jit(mapped) if library is pn and is_compiled else mapped
    given = model.state_dict(), *map(framework.put, network.batches(1)[0])
    return _timed(framework, lambda: mapped(*given).values())
