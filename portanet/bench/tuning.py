"""`portanet tune`: searches for the tiles that multiply matrices fastest on a device."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import portanet as pn
from portanet.engines.registry import resolve
from portanet.engines.tuning import Tiles, Tunable
from portanet.errors import EngineError

_SIDES = (256, 512, 1024, 2048, 4096)
_LONG_ENOUGH = 0.005  # seconds for one product, beside which a launch is nothing
_ROUNDS = 7
_WORTHWHILE = 1.02  # a smaller gain is noise


class Trial(NamedTuple):
    tiles: Tiles
    speed: float | None
    """As a multiple of the default's."""
    is_best: bool = False
    """So far."""
    problem: str = ""


@dataclass(frozen=True)
class Products:
    """The three products of a linear layer's training, two of them ragged. Whole numbers make every sum exact."""

    operands: Sequence[NDArray[Any]]
    expected: Sequence[NDArray[Any]]

    @classmethod
    def of_side(cls, side: int) -> "Products":
        rng = np.random.default_rng(0)
        shapes = (side - 5, side - 3), (side - 7, side - 3), (side, side), (side - 5, side - 7)
        operands = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
        return cls(operands, _multiply(*operands))

    def on(self, engine: pn.engines.ComputeEngine) -> Callable[[], float]:
        """A function that times the products. Raises if they are wrong."""
        device = pn.Device("tuning:0", engine, resolve)
        operands, multiply = [pn.asarray(each, device=device) for each in self.operands], pn.jit(_multiply)
        for result, expected in zip(multiply(*operands), self.expected, strict=True):
            if not np.array_equal(result.numpy(), expected):
                raise EngineError("it gave a wrong result")

        def seconds() -> float:
            start = time.perf_counter()
            multiply(*operands)
            device.synchronize()
            return time.perf_counter() - start

        return seconds


def _multiply(x: Any, weight: Any, square: Any, grad: Any) -> list[Any]:
    return [x @ weight.T, square @ square, grad.T @ x]


def search(engine: Tunable, seconds: float) -> Iterator[Trial]:
    """The default, and then whatever is most like the best so far, until another trial would overrun the time."""
    deadline = time.monotonic() + seconds
    best, *untried = engine.tile_choices()
    for side in _SIDES:
        started = time.monotonic()
        products = Products.of_side(side)
        time_best = products.on(engine.with_tiles(best))
        if min(time_best(), time_best()) > len(products.expected) * _LONG_ENOUGH:
            break
    speed, longest = 1.0, time.monotonic() - started
    yield Trial(best, speed, is_best=True)
    while untried and (started := time.monotonic()) + longest < deadline:
        tiles = min(untried, key=lambda each: _distance(each, best))
        untried.remove(tiles)
        try:
            time_tiles = products.on(engine.with_tiles(tiles))
        except pn.PortanetError as error:
            yield Trial(tiles, None, problem=str(error))
            continue
        gain = _gain(time_best, time_tiles)
        if gain > _WORTHWHILE:  # of many trials, some win by luck, so a winner must win again
            gain = min(gain, _gain(time_best, time_tiles))
        yield Trial(tiles, speed * gain, is_best=gain > _WORTHWHILE)
        if gain > _WORTHWHILE:
            best, time_best, speed = tiles, time_tiles, speed * gain
        longest = max(longest, time.monotonic() - started)


def _gain(time_best: Callable[[], float], time_other: Callable[[], float]) -> float:
    """They take turns, so that a slow moment falls on both."""
    return statistics.median(time_best() / time_other() for _ in range(_ROUNDS))


def _distance(tiles: Tiles, other: Tiles) -> int:
    """The first two numbers are a tile's shape, and change together."""
    return (tiles[:2] != other[:2]) + sum(ours != theirs for ours, theirs in zip(tiles[2:], other[2:], strict=True))
