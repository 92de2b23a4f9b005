"""A training step with Adam and cross-entropy, as each framework would have it written."""

import itertools
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import portanet as pn
from portanet.bench.frameworks import Framework, Jax, Portanet, Tinygrad, Torch
from portanet.bench.networks import LEARNING_RATE, Network
from portanet.bench.rows import Array, ResultCheck, TimedLoop
from portanet.nn import functional as F

Step = Callable[[Any, Any], Any]  # from inputs and labels to the loss

BATCHES = 64  # too many to memorize quickly, which would leave gradients of zero
REFERENCES = ("torch", "portanet's cpu engine")  # the first that works computes the expected result


class Training:
    """Calling it takes a step on the next batch, and reads the loss."""

    def __init__(self, framework: Framework, network: Network, batches: int = 2, **options: Any) -> None:
        self._step = _step_for(framework, network, **options)
        data = [(framework.put(inputs), framework.put(labels)) for inputs, labels in network.batches(batches)]
        # The first two batches come twice, so that their second losses show whether the updates were right.
        self._upcoming = itertools.chain(data[:2], itertools.cycle(data))

    def __call__(self) -> float:
        return float(self._step(*next(self._upcoming)).item())

    def losses(self, count: int = 4) -> Array:
        return np.array([self() for _ in range(count)])


def training_loop(network: Network, framework: Framework, **options: Any) -> TimedLoop:
    training = Training(framework, network, BATCHES, **options)
    details = partial(kernel_times, training) if isinstance(framework, Portanet) else dict
    return TimedLoop(training, training.losses(), details)


def same_losses(network: Network, tolerance: float = 1e-3) -> ResultCheck:
    return ResultCheck(partial(_first_losses, network), tolerance, REFERENCES)


def _first_losses(network: Network, framework: Framework) -> Array:
    return Training(framework, network).losses()


def kernel_times(step: Callable[[], object]) -> dict[str, Any]:
    """Each launch of a step, in order, with its median time over a few steps."""
    steps = []
    for _ in range(5):
        with pn.profile() as profile:
            step()
        steps.append(profile.kernels)
    return {
        "kernels": [
            {"name": same[0].name, "layer": same[0].layer, "seconds": statistics.median(each.seconds for each in same)}
            for same in zip(*steps, strict=True)
        ]
    }


def _step_for(framework: Framework, network: Network, **options: Any) -> Step:
    if isinstance(framework, Torch):
        return _torch_step(framework, network, **options)
    if isinstance(framework, Jax):
        from portanet.bench.jax_training import jax_step

        return jax_step(network)
    if isinstance(framework, Tinygrad):
        from portanet.bench.tinygrad_training import tinygrad_step

        return tinygrad_step(network)
    return _portanet_step(network, **options)


def _portanet_step(
    network: Network, precision: str = "f32", job: pn.distributed.Job | None = None, is_compiled: bool = True
) -> Step:
    with pn.use_precision(precision):
        model = network.build(pn)
    optimizer = network.optimizer(pn)(model.parameters(), lr=LEARNING_RATE)
    scaler = pn.optim.GradScaler(enabled=model.precision.compute is pn.float16)

    def step(inputs: pn.Tensor, labels: pn.Tensor) -> pn.Tensor:
        if job:
            inputs, labels = job.shard(inputs), job.shard(labels.reshape(len(inputs), -1)).flatten()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        if job:
            job.average_gradients(model, len(inputs))
            loss = job.mean(loss, len(inputs))
        scaler.step(optimizer)
        scaler.update()
        return loss

    return pn.jit(step) if is_compiled else step


def _torch_step(framework: Torch, network: Network, channels_last: bool = False) -> Step:
    torch = framework.module
    model = network.build(torch).to(framework.device)
    if channels_last:
        model.to(memory_format=torch.channels_last)
    optimizer = network.optimizer(torch)(model.parameters(), lr=LEARNING_RATE, fused=True)
    loss_of = framework.compile(lambda inputs, labels: torch.nn.functional.cross_entropy(model(inputs), labels))

    def step(inputs: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        loss = loss_of(inputs, labels)
        loss.backward()
        optimizer.step()
        return loss

    return step
