"""Whole training steps: their speed, and how closely half precision follows `f32`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from portanet.bench.frameworks import Framework, Place
from portanet.bench.networks import CNN, DISTILGPT2, GPT, MLP, RESNET18, Network
from portanet.bench.rows import Array, BenchCase, Figure, ResultCheck, Row, Shapes, Target
from portanet.bench.training import Training, same_losses, training_loop

_PRESETS = "f32", "mixed_f16", "mixed_bf16", "f16", "bf16"
_LEADS = {"mlp": 1.25, "cnn": 2.0, "gpt": 1.7}
_STEPS, _LAST_STEPS = 300, 20


def rows(shapes: Shapes) -> Iterator[Row]:
    for network in MLP, CNN, GPT:
        yield _against_rivals(network.resized(shapes))
    yield _half_precision(GPT.resized(shapes))


def large_rows(shapes: Shapes) -> Iterator[Row]:
    for name, network, bound in ("distilgpt2-step", DISTILGPT2, 2), ("resnet18-step", RESNET18, 1.5):
        network = network.resized(shapes)
        cases = _cases(network, "torch")
        targets = [Target("portanet", "speed", bound, [case.label for case in cases[1:]])]
        yield Row(name, f"a training step, {network}", cases, targets)


def _against_rivals(network: Network) -> Row:
    cases = _cases(network, "torch", "torch.compile", "jax", "tinygrad")
    strongest = [case.label for case in cases[1:-1]]
    targets = [
        Target("portanet", "speed", _LEADS[network.name], strongest),
        Target("portanet", "speed", 5.0, ["tinygrad"], _is_pocl),
    ]
    return Row(network.name, f"a training step, {network}", cases, targets)


def _cases(network: Network, *rivals: str) -> list[BenchCase]:
    # By its fourth loss, the ResNet in PyTorch's two layouts already differs by over 0.1%.
    task, check = partial(training_loop, network), same_losses(network, 5e-3 if network.name == "resnet" else 1e-3)
    cases = [BenchCase(name, name, task, check) for name in ("portanet", *rivals)]
    if network.name in ("cnn", "resnet"):  # which layout is faster depends on the device
        cases.insert(2, BenchCase("torch, channels last", "torch", partial(task, channels_last=True), check))
    return cases


def _half_precision(network: Network) -> Row:
    task = partial(training_loop, network)
    cases = [
        BenchCase("f32", "portanet", task, same_losses(network)),
        BenchCase("mixed_f16", "portanet", partial(task, precision="mixed_f16"), same_losses(network, tolerance=5e-3)),
    ]
    title = f"a training step in half precision, {network}"
    return Row(f"{network.name}-f16", title, cases, [Target("mixed_f16", "speed", 0.9, ["f32"])])


def _is_pocl(place: Place) -> bool:
    return "portable computing language" in place.info.platform.lower()


class _ByteModel(Network):
    def batches(self, count: int) -> list[tuple[Array, Array]]:
        from pydoc_data.topics import topics  # Python's reference manual: a long text that needs no download

        text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int64)
        starts = np.random.default_rng(0).integers(0, len(text) - self.tokens, (count, self.batch_size, 1))
        return [(text[places], text[places + 1].ravel()) for places in starts + np.arange(self.tokens)]


def precision_rows(shapes: Shapes) -> Iterator[Row]:
    network = _ByteModel("gpt", 16, 64, layers=2, tokens=64, vocabulary=256).resized(shapes)
    task = partial(_final_loss, network)
    check = ResultCheck.like(partial(task, "f32"), 0.02, by=("portanet",))
    cases = [BenchCase(name, "portanet", partial(task, name), None if name == "f32" else check) for name in _PRESETS]
    targets = [Target(name, "cost", 1.01, ["f32"]) for name in _PRESETS[1:]]
    yield Row("precision", f"the loss after {_STEPS} steps on text, {network}", cases, targets, unit="nats")


def _final_loss(network: Network, precision: str, framework: Framework) -> Figure:
    loss = Training(framework, network, _STEPS, precision=precision).losses(_STEPS)[-_LAST_STEPS:].mean()
    return Figure(float(loss), np.asarray(loss))
