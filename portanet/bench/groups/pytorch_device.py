"""Unchanged PyTorch code on the "portanet" device, beside PyTorch itself. The models are transformers' own."""

import importlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from portanet.bench.frameworks import Framework, Torch
from portanet.bench.kernels import normal
from portanet.bench.machine import peak_memory
from portanet.bench.rows import BenchCase, Figure, ResultCheck, Row, Shapes, Target, TimedLoop

_OURS = "portanet-torch"
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
_SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
_ADDITIONS, _EARLY, _LATE = 1000, 100, 1000


def rows(shapes: Shapes) -> Iterator[Row]:
    batch = shapes.batch_size or 16, shapes.tokens or 128
    title = f"a MiniLM training step with dropout and AdamW, on {batch[0]}×{batch[1]} tokens"
    yield _beside_torch("torch-minilm", title, partial(_training, _MINILM, batch))
    images = shapes.batch_size or 8
    title = f"the logits of a ResNet-50, for 224×224 images at batch {images}"
    yield _beside_torch("torch-resnet50", title, partial(_classifying, images))
    cases = [BenchCase(name, name, _adding, _like(_adding)) for name in (_OURS, "torch")]
    title = f"{_ADDITIONS:,} additions of 16 elements, queued, and one wait"
    yield Row("torch-small-ops", title, cases, [Target(_OURS, "cost", 50, ["torch"])])  # 60 µs, beside 1.2
    labels = {f"{steps:,} steps": steps for steps in (_EARLY, _LATE)}
    check = _like(partial(_training, _SMALL, batch))
    cases = [BenchCase(label, _OURS, partial(_peak, batch, steps), check, "warm") for label, steps in labels.items()]
    early, late = labels
    title = "the peak memory of a process that trains a small BERT eagerly, with its kernels built already"
    yield Row("torch-memory", title, cases, [Target(late, "cost", 1.02, [early])], unit="bytes")


def _like(task: Callable[[Framework], TimedLoop]) -> ResultCheck:
    return ResultCheck.like(task, 1e-3, ("torch",))


def _beside_torch(name: str, title: str, task: Callable[..., TimedLoop]) -> Row:
    cases = [
        BenchCase("compiled", _OURS, partial(task, is_compiled=True), _like(task)),
        BenchCase("eager", _OURS, task, _like(task)),
        BenchCase("torch", "torch", task, _like(task)),
    ]
    return Row(
        name, title, cases, [Target("eager", "speed", 0.7, ["torch"]), Target("compiled", "speed", 1.2, ["torch"])]
    )


def _model(framework: Framework, name: str, settings: dict[str, Any], is_compiled: bool) -> Any:
    """With random weights, which cost the same time and need no download."""
    assert isinstance(framework, Torch)
    framework.module.manual_seed(0)
    kind = getattr(importlib.import_module("transformers"), name)
    model = kind(kind.config_class(**settings)).to(framework.device)
    return framework.compile(model) if is_compiled else model


def _training(
    settings: dict[str, int], batch: tuple[int, int], framework: Framework, is_compiled: bool = False
) -> TimedLoop:
    """Its result is the first losses with dropout off, since each device draws other masks."""
    model, rng = _model(framework, "BertForSequenceClassification", settings, is_compiled), np.random.default_rng(0)
    optimizer = framework.module.optim.AdamW(model.parameters(), lr=2e-5)
    data = [(rng.integers(0, model.config.vocab_size, batch), rng.integers(0, 2, batch[0])) for _ in range(64)]
    batches = itertools.cycle([tuple(map(framework.put, each)) for each in (data[0], *data)])

    def step() -> float:
        tokens, labels = next(batches)
        optimizer.zero_grad()
        (loss := model(tokens, labels=labels).loss).backward()
        optimizer.step()
        framework.wait()
        return float(loss.item())

    model.eval()
    losses = np.array([step() for _ in range(3)])
    model.train()
    return TimedLoop(step, losses)


def _classifying(batch_size: int, framework: Framework, is_compiled: bool = False) -> TimedLoop:
    model = _model(framework, "ResNetForImageClassification", {"num_labels": 1000}, is_compiled).eval()
    images = framework.put(*normal((batch_size, 3, 224, 224)))

    def classify() -> Any:
        with framework.module.inference_mode():
            return framework.get(model(images).logits)

    return TimedLoop(classify, classify())


def _adding(framework: Framework) -> TimedLoop:
    x, y = map(framework.put, normal((16,), (16,)))

    def add() -> Any:
        total = x
        for _ in range(_ADDITIONS):
            total = total + y
        return framework.get(total)

    return TimedLoop(add, add())


def _peak(batch: tuple[int, int], steps: int, framework: Framework) -> Figure:
    loop = _training(_SMALL, batch, framework)
    for _ in range(steps):
        loop.call()
    return Figure(peak_memory() + framework.gpu_peak(), loop.result)
