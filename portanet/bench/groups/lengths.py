"""An encoder's training step on sequences whose length changes from batch to batch."""

import random
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

import numpy as np

import portanet as pn
from portanet import nn
from portanet.bench.frameworks import Framework
from portanet.bench.networks import CLASSES, LEARNING_RATE, Network
from portanet.bench.rows import Array, BenchCase, Figure, ResultCheck, Row, Shapes, Target, TimedLoop

_ENCODER = Network("encoder", 8, 256, layers=6)
_LENGTHS, _SETTLED = 23, 3  # after so many lengths, no other should need a kernel
_CHECKED = _SETTLED + 1  # losses
_FIRST, _LATER = "the first call", "the worst length after the third"


def rows(shapes: Shapes) -> Iterator[Row]:
    network = _ENCODER.resized(shapes)
    lengths = _lengths(network)
    about = (
        f"{network.layers} encoder layers, width {network.width}, batch {network.batch_size}, "
        f"{len(lengths)} lengths of {min(lengths)} to {max(lengths)} tokens"
    )

    def same_losses(given: Sequence[int]) -> ResultCheck:
        return ResultCheck(partial(_losses, network, given[:_CHECKED]), 1e-3, ("portanet's cpu engine",))

    def new_lengths(unit: Literal["seconds", "kernels"], process: Literal["cold", "fresh"]) -> list[BenchCase]:
        return [
            BenchCase(label, "portanet", partial(_worst_call, network, given, unit), same_losses(given), process)
            for label, given in {_FIRST: lengths[:1], _LATER: lengths}.items()
        ]

    title = f"a training step at a new length, with cold caches, {about}"
    yield Row("lengths-first", title, new_lengths("seconds", "cold"), [Target(_LATER, "cost", 0.1, [_FIRST])])

    no_kernels = Target(_LATER, "cost", 0, [_FIRST], lambda place: place.name.startswith("opencl"))
    title = f"the OpenCL kernels that a new length builds, {about}"
    yield Row("lengths-kernels", title, new_lengths("kernels", "fresh"), [no_kernels], unit="kernels")

    quartiles = [sorted(lengths)[len(lengths) * at // 4] for at in (1, 2, 3)]  # each is slow to specialize
    cases = [
        BenchCase(label, "portanet", partial(_steps, network, quartiles, specialize), same_losses(quartiles))
        for label, specialize in {"specialized": True, "for any size": False}.items()
    ]
    title = f"a step at each of {', '.join(map(str, quartiles))} tokens, {about}"
    yield Row("lengths-steps", title, cases, [Target("for any size", "speed", 0.8, ["specialized"])])


def _lengths(network: Network) -> list[int]:
    shortest = max(network.tokens // 8, 2)
    choices = range(shortest, max(network.tokens, shortest + _SETTLED) + 1)
    return random.Random(0).sample(choices, min(_LENGTHS, len(choices)))


class _Classifier(nn.Module):
    """As BERT: learned positions, GELU, dropout, a padding mask, and a head on the first token."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        width = network.width
        self.words = nn.Embedding(network.vocabulary, width)
        self.positions = nn.Embedding(max(_lengths(network)), width)
        layer = nn.TransformerEncoderLayer(width, network.heads, 4 * width, activation="gelu", batch_first=True)
        self.norm, self.encoder = nn.LayerNorm(width), nn.TransformerEncoder(layer, network.layers)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: pn.Tensor) -> pn.Tensor:
        x = self.norm(self.words(tokens) + self.positions(pn.arange(tokens.shape[1])))
        logits: pn.Tensor = self.head(self.encoder(x, src_key_padding_mask=tokens == 0)[:, 0])
        return logits


class _Training:
    """Calling it takes a step on a new batch of that length, and reads the loss."""

    def __init__(self, network: Network, specialize: bool | None = None) -> None:
        pn.manual_seed(0)
        model = _Classifier(network)
        optimizer = pn.optim.AdamW(model.parameters(), lr=LEARNING_RATE / 10)

        def step(tokens: pn.Tensor, labels: pn.Tensor) -> pn.Tensor:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(tokens), labels)
            loss.backward()
            optimizer.step()
            return loss

        self._network, self._step, self._rng = network, pn.jit(step, specialize=specialize), np.random.default_rng(0)

    def __call__(self, length: int) -> float:
        tokens = self._rng.integers(0, self._network.vocabulary, (self._network.batch_size, length))
        return float(self._step(pn.asarray(tokens), pn.asarray(self._rng.integers(0, CLASSES, len(tokens)))))


def _losses(network: Network, lengths: Sequence[int], framework: Framework) -> Array:
    return np.array(list(map(_Training(network), lengths)))


def _worst_call(network: Network, lengths: Sequence[int], unit: str, framework: Framework) -> Figure:
    """Of the calls after the third, or if there are none, of all."""
    training, losses = _Training(network), []
    costs: dict[str, list[float]] = {"seconds": [], "kernels": []}
    for length in lengths:
        start, built = time.perf_counter(), _kernels_built()
        losses.append(training(length))
        costs["seconds"].append(time.perf_counter() - start)
        costs["kernels"].append(_kernels_built() - built)
    calls = [dict(zip(("length", *costs), each, strict=True)) for each in zip(lengths, *costs.values(), strict=True)]
    return Figure(max(costs[unit][_SETTLED:] or costs[unit]), np.array(losses[:_CHECKED]), {"calls": calls})


def _kernels_built() -> int:
    """Only the OpenCL engine counts them."""
    runtime = getattr(pn.asarray(0).device.engine, "runtime", None)
    return getattr(runtime, "kernels_built", 0)


def _steps(network: Network, lengths: Sequence[int], specialize: bool, framework: Framework) -> TimedLoop:
    training = _Training(network, specialize)
    return TimedLoop(lambda: list(map(training, lengths)), np.array(list(map(training, lengths))))
