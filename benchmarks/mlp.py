"""A training step beside PyTorch's: `python benchmarks/mlp.py [BATCH]`.

A 784-512-256-10 perceptron with cross-entropy and Adam. Each step takes the next batch, and its loss is read. It runs
on every OpenCL device, on the `cpu` engine, and on the `c` engine if plugins/portanet-c is installed.
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from harness import opencl_devices, race, report

import portanet as pn

WIDTHS = (784, 512, 256, 10)
BATCHES = 64


def batches(size: int) -> list[tuple[Any, Any]]:
    rng = np.random.default_rng(0)
    return [(rng.random((size, WIDTHS[0]), np.float32), rng.integers(0, WIDTHS[-1], size)) for _ in range(BATCHES)]


def trainer(framework: Any, size: int, **adam_options: bool) -> tuple[Callable[..., Any], list[tuple[Any, Any]]]:
    """The same code serves both frameworks."""
    nn = framework.nn
    framework.manual_seed(0)
    layers = [layer for widths in itertools.pairwise(WIDTHS) for layer in (nn.Linear(*widths), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    optimizer = framework.optim.Adam(model.parameters(), lr=1e-3, **adam_options)

    def step(images: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step, [(framework.asarray(images), framework.asarray(labels)) for images, labels in batches(size)]


def first_losses(step: Callable[..., Any], data: list[tuple[Any, Any]]) -> list[float]:
    return [step(*batch).item() for batch in data[:5]]


def endlessly(step: Callable[..., Any], data: list[tuple[Any, Any]]) -> Callable[[], object]:
    upcoming = itertools.cycle(data)
    return lambda: step(*next(upcoming)).item()


def with_pytorch(size: int) -> Callable[[], object]:
    import torch

    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    return endlessly(*trainer(torch, size, fused=True))


def with_portanet(size: int, device: str, expected: list[float]) -> Callable[[], object]:
    pn.set_engine(device)
    step, data = trainer(pn, size)
    compiled = pn.jit(step)
    np.testing.assert_allclose(first_losses(compiled, data), expected, atol=1e-4)
    return endlessly(compiled, data)


if __name__ == "__main__":
    import torch

    size = int(sys.argv[1]) if sys.argv[1:] else 128
    expected = first_losses(*trainer(torch, size))
    on_host = {f"portanet, engine {name}": name for name in ("cpu", "c") if name in pn.engines.available()}
    devices = opencl_devices() | on_host
    rivals = {name: partial(with_portanet, size, device, expected) for name, device in devices.items()}
    report(f"MLP training step, batch {size}", race({"PyTorch, fused Adam": partial(with_pytorch, size), **rivals}))
