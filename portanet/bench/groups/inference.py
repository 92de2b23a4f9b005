"""Running models of published shapes. The weights are random, which costs the same time and needs no download."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import portanet as pn
from portanet.bench import torch_models
from portanet.bench.frameworks import Framework, OnnxRuntime, Torch
from portanet.bench.kernels import normal
from portanet.bench.rows import Array, BenchCase, ResultCheck, Row, Shapes, Target, TimedLoop
from portanet.bench.training import REFERENCES, kernel_times
from portanet.models import GPT2, GPT2Config, ResNet, ResNetConfig

PROMPT = list(range(1000, 1010))


def rows(shapes: Shapes) -> Iterator[Row]:
    width = shapes.width or 768
    yield _decoding_row(
        GPT2Config(n_embd=width, n_layer=shapes.layers or 6, n_head=math.gcd(width, 12)), shapes.tokens or 64
    )
    resnet = ResNetConfig(width=shapes.width or 64)
    yield _resnet_row("resnet18", resnet, 1)
    yield _resnet_row("resnet18-batched", resnet, shapes.batch_size or 16)
    yield _resnet_row("resnet50", replace(resnet, blocks=(3, 4, 6, 3), bottleneck=True), 1)


def random_weights(build: Callable[[Any], pn.nn.Module], config: Any) -> dict[str, Array]:
    """A state dict that preserves the activations' variance. Biases and statistics are random too, so errors show."""
    rng = np.random.default_rng(0)

    def draw(name: str, shape: tuple[int, ...]) -> Array:
        numbers = np.asarray(rng.standard_normal(shape, np.float32))
        if len(shape) > 1:
            return numbers / np.float32(math.sqrt(math.prod(shape[1:])))
        return np.asarray(np.exp(numbers / 10) if name.endswith(("weight", "var")) else numbers / 10)

    with pn.use_engine("cpu"):
        state = pn.nn.utils.skip_init(build, config).state_dict()
    return {name: draw(name, each.shape) if each.dtype.is_float else each.numpy() for name, each in state.items()}


def _decoding_row(config: GPT2Config, count: int) -> Row:
    task = partial(_decoding, config, count)
    same_tokens = ResultCheck.like(task, 0, REFERENCES)
    # In half precision a near tie may go the other way, and the texts would then diverge.
    near_logits = ResultCheck.like(partial(task, checks_logits=True), 1e-2, REFERENCES)
    cases = [
        BenchCase("portanet", "portanet", task, same_tokens),
        BenchCase("portanet, f16", "portanet", partial(task, precision="f16", checks_logits=True), near_logits),
        BenchCase("torch", "torch", task, same_tokens),
        BenchCase("torch, weights (in, out)", "torch", partial(task, transposed=True), same_tokens),
    ]
    rivals = [case.label for case in cases[2:]]
    title = f"{count} greedy tokens after {len(PROMPT)}, by a GPT-2 of {config.n_layer} blocks, width {config.n_embd}"
    targets = [Target("portanet", "speed", 1.0, rivals), Target("portanet, f16", "speed", 1.5, rivals)]
    return Row("distilgpt2", title, cases, targets)


def _decoding(
    config: GPT2Config,
    count: int,
    framework: Framework,
    *,
    precision: str = "f32",
    transposed: bool = False,
    checks_logits: bool = False,
) -> TimedLoop:
    """Its result is the new tokens, or the logits that choose the first."""
    if isinstance(framework, Torch):
        torch = framework.module
        weights = {name: framework.put(array) for name, array in random_weights(GPT2, config).items()}
        if transposed:  # as transformers holds them
            weights |= {name: each.t().contiguous().t() for name, each in weights.items() if ".c_" in name}
        rival = torch_models.GPT2(torch, weights, config.n_head, len(PROMPT) + count)
        prompt = framework.put(np.array(PROMPT))

        def greedy() -> Array:
            with torch.inference_mode():
                chosen = [rival.next_logits(prompt, 0).argmax(-1)]
                for position in range(len(PROMPT), len(PROMPT) + count - 1):
                    chosen.append(rival.next_logits(chosen[-1], position).argmax(-1))
                return framework.get(torch.cat(chosen))

        return TimedLoop(greedy, framework.get(rival.next_logits(prompt, 0)) if checks_logits else greedy())

    model = _loaded(GPT2, config, precision)

    def generate() -> Array:
        return np.asarray(model.generate([PROMPT], count))[0, len(PROMPT) :]

    def logits() -> Array:
        cache = model.new_cache(1, len(PROMPT))
        with pn.no_grad():
            model(pn.asarray([PROMPT[:-1]]), cache, only=0)
            return np.asarray(model(pn.asarray([PROMPT[-1:]]), cache, len(PROMPT) - 1, only=0))

    return TimedLoop(
        generate, logits() if checks_logits else generate(), partial(kernel_times, partial(model.generate, [[0]], 1))
    )


def _resnet_row(name: str, config: ResNetConfig, batch_size: int) -> Row:
    task = partial(_classifying, config, batch_size)
    check = ResultCheck.like(task, 1e-4, REFERENCES)
    cases = [
        BenchCase("portanet", "portanet", task, check),
        BenchCase("torch", "torch", task, check),
        BenchCase("torch, channels last", "torch", partial(task, channels_last=True), check),
        BenchCase("onnxruntime", "onnxruntime", task, check),
    ]
    depth = 2 + sum(config.blocks) * (3 if config.bottleneck else 2)
    title = f"the logits of a ResNet-{depth} of width {config.width}, for 224×224 images at batch {batch_size}"
    return Row(name, title, cases, [Target("portanet", "speed", 1.15, [case.label for case in cases[1:]])])


def _classifying(
    config: ResNetConfig, batch_size: int, framework: Framework, *, channels_last: bool = False
) -> TimedLoop:
    images = framework.put(*normal((batch_size, 3, *config.image_size)))
    if isinstance(framework, OnnxRuntime):
        from portanet.bench import onnx_models

        session = framework.session(onnx_models.resnet(random_weights(ResNet, config), images.shape))
        run = partial(session.run, None, {"images": images})
        return TimedLoop(run, run()[0])
    model: Callable[[Any], Any]
    if isinstance(framework, Torch):
        torch = framework.module
        layout = torch.channels_last if channels_last else torch.contiguous_format
        weights = {name: framework.put(array) for name, array in random_weights(ResNet, config).items()}
        weights |= {name: each.contiguous(memory_format=layout) for name, each in weights.items() if each.ndim == 4}
        images = images.contiguous(memory_format=layout)
        model, no_gradients = partial(torch_models.resnet, torch, weights), torch.inference_mode
    else:
        model, no_gradients = pn.jit(_loaded(ResNet, config)), pn.no_grad

    def classify() -> Array:
        with no_gradients():
            return framework.get(model(images))

    return TimedLoop(classify, classify(), dict if isinstance(framework, Torch) else partial(kernel_times, classify))


def _loaded(build: Callable[[Any], pn.nn.Module], config: Any, precision: str = "f32") -> Any:
    with pn.use_precision(precision):
        model = pn.nn.utils.skip_init(build, config)
    model.load_state_dict(random_weights(build, config))
    return model.eval()
