"""Work large enough to fill a GPU, beside PyTorch on the same one. The host checks only a sample of each result."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import portanet as pn
from portanet.bench.frameworks import Framework, Torch
from portanet.bench.kernels import Kernel, Problem, attention_reference, convolution_reference, normal
from portanet.bench.networks import GPT2, Network
from portanet.bench.rows import Array, BenchCase, ResultCheck, Row, Shapes, Target
from portanet.bench.training import Training, training_loop

_DTYPES = {"f32": pn.float32, "f16": pn.float16, "bf16": pn.bfloat16}
_PRODUCT_TARGETS = {"f32": 0.8, "f16": 0.4}
_ROW_STEP = 61  # a prime, so that the rows that are checked fall at many places within a tile
_IMAGE_SIDE = 56


def rows(shapes: Shapes) -> Iterator[Row]:
    network = GPT2.resized(shapes)
    for size in dict.fromkeys(shapes.sizes or [4096]):
        yield from (_product_row(name, size) for name in _DTYPES)
    for name in "f32", "f16":
        yield from (_attention_row(name, network, with_gradients) for with_gradients in (False, True))
    for name in "f32", "f16":
        yield _convolution_row(name, shapes.batch_size or 32, shapes.width or 128)
    yield _step_row(network)


# Products


def _product_row(name: str, size: int) -> Row:
    shape = size, size
    problem = _problem(name, [shape, shape], _product_reference, _product_sample)
    cases = _cases(problem, {"portanet": _product, "torch": _product})
    targets = [_target(_PRODUCT_TARGETS[name])] if name in _PRODUCT_TARGETS else []
    title = f"{size}×{size} @ {size}×{size} in {problem.dtype}"
    return Row(f"matmul-{name}-{size}", title, cases, targets, operations=2 * size**3)


def _product(framework: Framework, a: Any, b: Any) -> Callable[[], Any]:
    return partial(_compiled(framework, framework.module.matmul), a, b)


def _product_reference(a: Array, b: Array) -> Array:
    return _product_sample(a) @ b


def _product_sample(product: Array) -> Array:
    return product[::-_ROW_STEP]


# Attention


def _attention_row(name: str, network: Network, with_gradients: bool) -> Row:
    shape = network.batch_size, network.heads, network.tokens, network.width // network.heads
    problem = _problem(name, [shape] * (3 + with_gradients), _attention_reference, _attention_sample)
    cases = _cases(problem, {"portanet": _attention, "torch": _attention})
    title = f"causal attention{' and its gradients' * with_gradients}, {'×'.join(map(str, shape))} in {problem.dtype}"
    products = 7 if with_gradients else 2  # as FlashAttention counts them; the causal mask halves each one's work
    operations = products * math.prod(shape) * network.tokens
    return Row(f"attention-{name}{'-backward' * with_gradients}", title, cases, operations=operations)


def _attention(framework: Framework, *operands: Any) -> Callable[[], Any]:
    attend = partial(framework.module.nn.functional.scaled_dot_product_attention, is_causal=True)

    def with_gradients(*given: Any) -> list[Any]:
        leaves = [framework.module.asarray(each.detach(), requires_grad=True) for each in given[:3]]
        out = attend(*leaves)
        out.backward(given[3])
        return [out.detach(), *(each.grad for each in leaves)]

    return partial(_compiled(framework, with_gradients if operands[3:] else attend), *operands)


def _attention_reference(*operands: Array) -> Array:
    return np.stack(attention_reference(*(_attention_sample(each)[0] for each in operands), is_causal=True))


def _attention_sample(*results: Array) -> Array:
    """The first head of the first sequence, and the last of the last."""
    return np.stack([each[[0, -1], [0, -1]] for each in results])


# Convolution


def _convolution_row(name: str, batch_size: int, channels: int) -> Row:
    shapes = [(batch_size, _IMAGE_SIDE, _IMAGE_SIDE, channels), (channels, 3, 3, channels)]
    problem = _problem(name, shapes, _convolution_reference, _convolution_sample)
    channels_first = partial(_convolution, is_channels_first=True)
    cases = _cases(problem, {"portanet": _convolution, "torch": _convolution, "torch, channels first": channels_first})
    title = (
        f"a padded 3×3 convolution of {_IMAGE_SIDE}×{_IMAGE_SIDE} images, {channels} channels, batch {batch_size}, "
        f"in {problem.dtype}"
    )
    return Row(f"conv-{name}", title, cases, operations=2 * math.prod(shapes[0]) * 9 * channels)


def _convolution(framework: Framework, *stored: Any, is_channels_first: bool = False) -> Callable[[], Any]:
    operands = [each.permute(0, 3, 1, 2) for each in stored]
    convolve = _compiled(framework, partial(framework.module.nn.functional.conv2d, padding=1))
    return partial(convolve, *(each.contiguous() if is_channels_first else each for each in operands))


def _convolution_reference(images: Array, filters: Array) -> Array:
    return convolution_reference(_convolution_sample(images).transpose(0, 3, 1, 2), filters.transpose(0, 3, 1, 2))


def _convolution_sample(images: Array) -> Array:
    return images[[0, -1]]


# A training step


def _step_row(network: Network) -> Row:
    task = partial(_on_the_device, partial(training_loop, network))
    losses = partial(_on_the_device, partial(_eager_losses, network))
    check = ResultCheck(losses, 1e-3, by=("torch", "portanet"), is_on_device=True)
    cases = [
        BenchCase("portanet", "portanet", task, check),
        BenchCase("torch", "torch", task, None),  # PyTorch is the reference
    ]
    title = f"a training step, {network}, {network.heads} heads, a vocabulary of {network.vocabulary:,}"
    return Row("gpt2", title, cases, [_target(0.7)])


def _eager_losses(network: Network, framework: Framework) -> Array:
    options = {} if isinstance(framework, Torch) else {"is_compiled": False}
    return Training(framework, network, 2, **options).losses()


# Helpers


def _problem(
    name: str, shapes: Sequence[tuple[int, ...]], reference: Callable[..., Array], sample: Callable[..., Array]
) -> Problem:
    dtype = _DTYPES[name]
    tolerance = 5e-5 if dtype is pn.float32 else 4 * float(pn.finfo(dtype).eps)  # TF32 would fail the first
    return Problem(partial(normal, *shapes), reference, tolerance, dtype, sample)


def _cases(problem: Problem, kernels: dict[str, Kernel]) -> list[BenchCase]:
    cases = [problem.case(label.partition(",")[0], kernel, label) for label, kernel in kernels.items()]
    return [replace(case, task=partial(_on_the_device, case.task)) for case in cases]


def _on_the_device(task: Callable[[Framework], Any], framework: Framework) -> Any:
    framework.require_the_gpu()
    return task(framework)


def _compiled(framework: Framework, function: Callable[..., Any]) -> Callable[..., Any]:
    return function if isinstance(framework, Torch) else pn.jit(function)


def _target(bound: float) -> Target:
    return Target("portanet", "speed", bound, ["torch"], lambda place: place.is_gpu)
