"""Runs the entries of PyTorch's `op_db` on the device, beside the CPU. As a script, it writes the coverage page."""

import re
import sys
import textwrap
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import portanet_torch  # noqa: F401

LEFT_OUT = ("linalg", "special", "fft", "masked", "signal", "sparse")
ENTRIES = {
    entry.full_name: entry
    for entry in op_db
    if torch.float32 in entry.supported_dtypes("cpu") and entry.name.partition(".")[0] not in LEFT_OUT
}
TOLERANCE = 1e-4
PAGE = Path(__file__).parents[3] / "docs" / "pytorch-ops.md"
INTRODUCTION = """\
# PyTorch's ops on the device

<!-- plugins/portanet-torch/tests/op_coverage.py writes this page -->

PyTorch's own op tests, its `op_db`, have {count} `float32` entries outside `linalg`, `special`, `fft`, `masked`,
`signal` and `sparse`. Every sample of each is run on [the device](pytorch-device.md), with the `cpu` engine and no
fallback, and its values and gradients are compared with the CPU's. A value may differ by 10⁻⁴ of itself, plus 10⁻⁵ of
its tensor's largest or of 1, plus twice the CPU's own greatest error against `float64`.

| outcome | entries | share |
|---|---|---|"""
SECTIONS = {
    "same": ("The CPU's results", "On every sample."),
    "random": (
        "Other random numbers",
        "The device has its own generator. Samples that draw nothing give the CPU's results.",
    ),
    "raises": ("An error", "On at least one sample. The others give the CPU's results."),
}


class Outcome(NamedTuple):
    kind: str
    """"same", "random" (it draws other numbers), "raises" or "wrong"."""
    detail: str = ""


def run(name):
    """The outcome for all of an entry's samples. One that raises does not hide a later one that is wrong."""
    entry, outcomes = ENTRIES[name], []
    if name.startswith("jiterator"):
        return Outcome("raises", "it compiles CUDA code, and raises on the CPU too")
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in entry.sample_inputs("cpu", torch.float32, requires_grad=entry.supports_autograd):
            outcomes.append(_compare(entry, (sample.input, *sample.args), sample.kwargs))
    return max(outcomes, key=lambda each: ("same", "random", "raises", "wrong").index(each.kind))


def _compare(entry, args, kwargs):
    moved = tree_map(_moved, (args, kwargs))
    if entry.name == "tensor_split":  # PyTorch wants its indices on the CPU
        moved = (moved[0][0], *args[1:]), kwargs
    expected, did_draw = _results(entry, args, kwargs)
    try:
        found, _ = _results(entry, *moved)
        found = [each.cpu() if torch.is_tensor(each) else each for each in found]
    except Exception as error:
        return Outcome("raises", f"{type(error).__name__}: {error}".splitlines()[0])
    has_no_values = did_draw or entry.has_nondeterministic_output
    try:
        assert len(found) == len(expected)
        for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            _assert_same(
                ours, theirs, has_no_values, lambda at=at: _results(entry, *tree_map(_widened, (args, kwargs)))[0][at]
            )
    except AssertionError as error:
        return Outcome("wrong", f"{error}\nfor {args} and {kwargs}")
    return Outcome("random" if did_draw else "same")


def _moved(x):
    """With its strides, its offset and the rest of its storage."""
    if not torch.is_tensor(x):
        return "portanet" if isinstance(x, str | torch.device) and str(x) == "cpu" else x
    if x.layout is not torch.strided or x.is_complex():
        return _Refused(x)
    storage = x.untyped_storage().to(device=torch.device("portanet"))
    moved = torch.empty(0, dtype=x.dtype, device="portanet").set_(storage, x.storage_offset(), x.shape, x.stride())
    return moved.requires_grad_(x.requires_grad)


def _widened(x):
    is_float32 = torch.is_tensor(x) and x.dtype is torch.float32
    return x.detach().double().requires_grad_(x.requires_grad) if is_float32 else x


class _Refused(NamedTuple):
    """A tensor that is moved only where the error of doing so is caught."""

    tensor: torch.Tensor


def _results(entry, args, kwargs):
    """Its results, then its gradients for fixed cotangents, and whether it drew random numbers on the CPU."""
    args, kwargs = tree_map(
        lambda x: x.tensor.to("portanet") if isinstance(x, _Refused) else x,
        (args, kwargs),
        is_leaf=lambda x: isinstance(x, _Refused),
    )
    with _Draws() as draws:
        results = tree_leaves(entry(*args, **kwargs))
    inputs = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each) and each.requires_grad]
    outputs = [each for each in results if torch.is_tensor(each) and each.requires_grad]
    if inputs and outputs:
        generator = torch.Generator().manual_seed(1)
        cotangents = [torch.randn(each.shape, generator=generator).to(each.device, each.dtype) for each in outputs]
        results += torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)
    return results, draws.happened


class _Draws:
    """Random entries seed the generator and put it back, so this notes its state as they do."""

    def __enter__(self):
        self._states, self._restore, self._before = [], torch.set_rng_state, torch.get_rng_state()

        def restore(state):
            self._states.append(torch.get_rng_state())
            self._restore(state)

        torch.set_rng_state = restore
        return self

    def __exit__(self, *details):
        torch.set_rng_state = self._restore
        seeded = torch.Generator().manual_seed(42).get_state()
        has_moved = not torch.equal(self._before, torch.get_rng_state())
        self.happened = has_moved or any(not torch.equal(each, seeded) for each in self._states)


def _assert_same(ours, theirs, has_no_values, in_float64):
    if not torch.is_tensor(theirs):
        assert has_no_values or ours == theirs, f"{ours} is not {theirs}"
    elif has_no_values:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    elif theirs.is_floating_point():
        finite = theirs.detach().nan_to_num(0, 0, 0).abs()
        tolerance = max(TOLERANCE, torch.finfo(theirs.dtype).eps)
        scale = finite.max().item() if finite.numel() else 0
        close = partial(torch.testing.assert_close, ours, theirs, rtol=tolerance, equal_nan=True)
        try:
            close(atol=1e-5 * max(scale, 1))
        except AssertionError:  # an ill-conditioned sample, on which the CPU's own float32 is off by as much
            close(atol=1e-5 * max(scale, 1) + 2 * (theirs - in_float64()).nan_to_num(0, 0, 0).abs().max().item())
    else:
        torch.testing.assert_close(ours, theirs)


def page(outcomes):
    sections = []
    for kind, (heading, meaning) in SECTIONS.items():
        names = sorted((name for name, each in outcomes.items() if each.kind == kind), key=str.lower)
        listed = textwrap.fill(", ".join(f"`{name}`" for name in names), 120, break_long_words=False)
        sections.append(f"## {heading}\n\n{meaning}\n\n{listed}\n")
    counts = Counter(each.kind for each in outcomes.values())
    rows = [f"| {SECTIONS[kind][0]} | {counts[kind]} | {counts[kind] / len(outcomes):.1%} |" for kind in SECTIONS]
    return "\n".join([INTRODUCTION.format(count=len(outcomes)), *rows, "", *sections])


def listed_outcomes(text):
    """The reverse of `page`."""
    lists = [section.split("\n\n")[2] for section in text.split("\n## ")[1:]]
    return {name: kind for kind, each in zip(SECTIONS, lists, strict=True) for name in re.findall("`(.+?)`", each)}


if __name__ == "__main__":
    outcomes = {name: run(name) for name in ENTRIES}
    if wrong := {name: each.detail for name, each in outcomes.items() if each.kind == "wrong"}:
        sys.exit(f"wrong: {wrong}")
    PAGE.write_text(page(outcomes), encoding="utf-8")
