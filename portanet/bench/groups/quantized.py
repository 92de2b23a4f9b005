"""A language model in a GGUF file, beside llama.cpp. It has SmolLM2-135M's shape, and random weights."""

import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import portanet as pn
from portanet.bench.frameworks import Framework, LlamaCpp
from portanet.bench.gguf_files import write_model
from portanet.bench.groups.inference import random_weights
from portanet.bench.rows import Array, BenchCase, Figure, ResultCheck, Row, Shapes, Target, TimedLoop
from portanet.models import Llama, LlamaConfig
from portanet.models.decoder import Decoder
from portanet.training.corpus import Corpus
from portanet.training.text import TextTrainer

TYPES = "f16", "q8_0", "q4_0", "q4_k_m"
_CHECKED = 9  # the tokens whose next logits are compared
_RIVALS = {"llama.cpp": False, "llama.cpp, flash attention": True}


def rows(shapes: Shapes) -> Iterator[Row]:
    width, prompt = shapes.width or 576, shapes.tokens or 512
    config = LlamaConfig(
        vocab_size=49152 * width // 576 + 300 * (width < 576),
        max_position_embeddings=8192,
        hidden_size=-(-width // 32) * 32,
        intermediate_size=-(-width // 12) * 32,
        num_hidden_layers=shapes.layers or 30,
        num_attention_heads=3 * max(width // 192, 1),
        num_key_value_heads=max(width // 192, 1),
        head_dim=64,
        tie_word_embeddings=True,
    )
    count, context = -(-prompt // 16), prompt * 125 // 32
    for kind in TYPES if find_spec(LlamaCpp.package) else TYPES[:-1]:  # only llama.cpp writes K-quants
        model = f"a Llama of {config.num_hidden_layers} layers and width {config.hidden_size}, as {kind.upper()}"
        for name, before in (("decode", 10), ("context", context)):
            row = partial(_speed_row, config, kind, f"{name}-{kind}", f"{count} tokens after {before:,}, by {model}")
            yield row(before, count, 0.9, goal=1.1)
        yield _speed_row(config, kind, f"prompt-{kind}", f"a prompt of {prompt} tokens, by {model}", prompt, 0, 1.25)
        sizes = {"portanet": _weight_bytes, "the file": _file_bytes}
        cases = [BenchCase(label, "gguf", partial(task, config, kind), None) for label, task in sizes.items()]
        targets = [Target("portanet", "cost", 1.1, ["the file"])]
        yield Row(f"weights-{kind}", f"the weights of {model}", cases, targets, unit="bytes")
    cases = [
        BenchCase(kind, "gguf", partial(_tuning_peak, config, kind, prompt // 2), None) for kind in ("f32", "q4_0")
    ]
    title = f"the device's peak memory in training adapters of rank 8, at batch 1 and {prompt // 2} tokens"
    yield Row("lora-memory", title, cases, [Target("q4_0", "cost", 0.5, ["f32"])], unit="bytes")
    case = BenchCase("portanet", "gguf", partial(_first_token, config, "q4_0"), None)
    title = "from starting `portanet generate` to its first token, as Q4_0 and with warm caches"
    yield Row("first-token", title, [case], [Target("portanet", "cost", 3.0, [])])


def _speed_row(
    config: LlamaConfig, kind: str, name: str, title: str, before: int, count: int, bound: float, goal: float = 0
) -> Row:
    task = partial(_running, config, kind, before, count)
    # llama.cpp rounds the activations to 8 bits, and portanet does not.
    check = ResultCheck.like(partial(_running, config, kind, 0, 0), 0.1, ("llama.cpp", "portanet's cpu engine"))
    cases = [BenchCase("portanet", "gguf", task, check)]
    cases += [BenchCase(label, "llama.cpp", partial(task, flash=flash), check) for label, flash in _RIVALS.items()]
    targets = [Target("portanet", "speed", bound, list(_RIVALS))]
    return Row(
        name, title, cases, targets + [Target("portanet", "speed", goal, list(_RIVALS), is_goal=True)] * (goal > 0)
    )


def _running(
    config: LlamaConfig, kind: str, before: int, count: int, framework: Framework, *, flash: bool = False
) -> TimedLoop:
    """Writes `count` greedy tokens after `before` that are in the cache already, or with none, reads those."""
    text = np.random.default_rng(0).integers(0, config.vocab_size, max(before, _CHECKED)).tolist()
    if isinstance(framework, LlamaCpp):
        return _running_theirs(framework, _file(config, kind), text, before, count, flash)
    model = pn.models.from_pretrained(_file(config, kind))
    decoder = Decoder(model, 1)
    decoder.expect(len(text) + count)
    decoder.read([text[: _CHECKED - 1]])
    logits = decoder.read([text[:_CHECKED]]).numpy()[0]

    def run() -> object:
        return list(model._stream(decoder if count else None, [text[:before]], count or 1, 0, end_tokens=()))

    for _ in range(2 if before else 0):  # which compiles, and fills the cache
        run()
    return TimedLoop(run, logits)


def _running_theirs(
    framework: LlamaCpp, file: Path, text: list[int], before: int, count: int, flash: bool
) -> TimedLoop:
    model = framework.load(file, len(text) + count, flash)

    def after(held: int, tokens: Any) -> Array:
        model.n_tokens = held
        model.eval(tokens)
        return np.ctypeslib.as_array(framework.module.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))

    def run() -> None:
        held, tokens = (before - 1, text[before - 1 : before]) if count else (0, text[:before])
        for _ in range(count or 1):
            held, tokens = held + len(tokens), [int(after(held, tokens).argmax())]

    after(0, text[: _CHECKED - 1])
    logits = after(_CHECKED - 1, text[_CHECKED - 1 : _CHECKED]).copy()
    after(0, text)
    return TimedLoop(run, logits)


def _weight_bytes(config: LlamaConfig, kind: str, framework: Framework) -> Figure:
    file = _file(config, kind)
    gc.collect()
    resting = pn.memory_stats().in_use
    model = pn.models.from_pretrained(file)
    gc.collect()
    return Figure(pn.memory_stats().in_use - resting, details={"layers": len(model.layers)})


def _file_bytes(config: LlamaConfig, kind: str, framework: Framework) -> Figure:
    return Figure(_file(config, kind).stat().st_size)


def _tuning_peak(config: LlamaConfig, kind: str, tokens: int, framework: Framework) -> Figure:
    """With the weights, over two steps of `portanet train text`."""
    gc.collect()
    resting = pn.memory_stats().in_use
    model = pn.models.from_pretrained(_file(config, "f16"), quantize=None if kind == "f32" else kind)
    model = pn.nn.add_lora(pn.nn.dequantize(model) if kind == "f32" else model, 8)
    text = np.random.default_rng(0).integers(0, config.vocab_size, (2, tokens + 1), np.int32)
    plan: dict[str, Any] = {"steps": 2, "batch_size": 1, "lr": 1e-3, "seed": 0, "eval_every": 2, "eval_batches": 1}
    trainer = TextTrainer(model, {}, Corpus(*text), context=tokens, **plan)
    gc.collect()
    pn.reset_peak_memory()
    trainer.train_round()
    return Figure(pn.memory_stats().peak - resting)


def _first_token(config: LlamaConfig, kind: str, framework: Framework) -> Figure:
    """The median of three runs, after one that fills the caches."""
    options = ["-n", "1", "--engine", str(pn.asarray(0).device)]
    command = [sys.executable, "-m", "portanet", "generate", str(_file(config, kind)), "What is a token?", *options]
    times = []
    for _ in range(4):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout
            process.stdout.read(1)
            times.append(time.perf_counter() - start)
            _, complaint = process.communicate()
        if process.returncode:
            raise pn.PortanetError(complaint.decode(errors="replace"))
    return Figure(float(np.median(times[1:])))


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="portanet-bench-", ignore_cleanup_errors=True)


@cache
def _file(config: LlamaConfig, kind: str) -> Path:
    """Each process writes its own copy. As llama.cpp's quantizer does, it keeps the token table in 8 bits or more."""
    path = Path(_folder().name, f"{hash(config)}-{kind}.gguf")
    if kind == "q4_k_m":
        LlamaCpp(None).quantize(_file(config, "f16"), path, kind)
        return path
    table = "q8_0" if kind == "q4_0" else kind
    return write_model(
        path, "llama", config, random_weights(Llama, config), lambda key: table if "embd" in key else kind
    )
