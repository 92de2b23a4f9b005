"""Checks a module against PyTorch's of the same name: `assert_parity(lambda nn: nn.Linear(3, 2), normal(4, 3))`."""

import tempfile
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn

UPDATES = 10


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_parity(build, *inputs, run=lambda function: function, tolerance=1e-5, **options):
    """`build(nn)` makes the module from either library's `nn`, and it is called as `module(*inputs, **options)`.

    Arrays may be nested in tuples, as may the results. The float arrays among `inputs` get gradients; those among
    `options` do not. `run` is the fixture of that name. `tolerance` is relative to each array's largest element, or to
    1 if that is more.
    """
    import torch

    ours, theirs = _Side(pn, build, inputs, options, run), _Side(torch, build, inputs, options)
    _assert_close("initial", ours.state(), theirs.state(), 1e-5)  # normal draws agree no better
    _assert_close("first pass", ours.differentiate(), theirs.differentiate(), tolerance)
    _assert_close("after training", ours.train(), theirs.train(), tolerance)
    _assert_close("in eval mode", ours.evaluate(), theirs.evaluate(), tolerance)
    with tempfile.TemporaryDirectory() as folder:
        _assert_files_cross(ours, theirs, Path(folder))


def assert_function_parity(name, *inputs, tolerance=1e-5, **options):
    """The same for the function `name` of `nn.functional`, which has only its results and gradients to compare."""
    import torch

    def build(nn):
        layer = nn.Identity()
        layer.forward = getattr(nn.functional, name)
        return layer

    ours, theirs = (_Side(library, build, inputs, options).differentiate() for library in (pn, torch))
    _assert_close(name, ours, theirs, tolerance)


class _Side:
    """The module in one library."""

    def __init__(self, library, build, inputs, options, run=lambda function: function):
        self.library, self.build, self.inputs, self.run = library, build, inputs, run
        self.options = {name: self._tensors(value, requires_grad=False) for name, value in options.items()}
        self.rebuild()

    def rebuild(self):
        self.library.manual_seed(0)
        self.module = self.build(self.library.nn)

    def state(self):
        return _arrays(self.module.state_dict())

    def differentiate(self):
        inputs = self._tensors(self.inputs, requires_grad=True)
        outputs = self.run(self._call)(inputs)
        self._loss(outputs).backward()
        gradients = {f"gradient of input {at}": each.grad for at, each in enumerate(_leaves(inputs))}
        gradients |= {f"gradient of {name}": each.grad for name, each in self.module.named_parameters()}
        return _arrays(outputs | gradients)

    def train(self):
        """By SGD, since Adam would blow the rounding noise in a gradient of zero up to a whole step."""
        parameters = list(self.module.parameters())
        opt = self.library.optim.SGD(parameters, lr=0.02, momentum=0.5) if parameters else None

        @self.run
        def step(inputs):
            self.module.zero_grad()
            outputs = self._call(inputs)
            if opt:
                (self._loss(outputs) / max(1, sum(np.prod(each.shape) for each in outputs.values())) ** 0.5).backward()
                opt.step()

        for _ in range(UPDATES):
            step(self._tensors(self.inputs, requires_grad=False))
        return self.state()

    def evaluate(self):
        self.module.eval()
        return _arrays(self.run(self._call)(self._tensors(self.inputs, requires_grad=False)))

    def _call(self, inputs):
        return {f"output {at}": each for at, each in enumerate(_leaves(self.module(*inputs, **self.options)))}

    def _loss(self, outputs):
        """Random weights, since a plain sum hides a gradient sent to the wrong place."""
        weights = [normal(*each.shape, seed=100 + at) for at, each in enumerate(outputs.values())]
        pairs = zip(outputs.values(), weights, strict=True)
        return sum((each * self.library.asarray(weight)).sum() for each, weight in pairs)

    def _tensors(self, value, *, requires_grad):
        if isinstance(value, tuple):
            return tuple(self._tensors(each, requires_grad=requires_grad) for each in value)
        if isinstance(value, np.ndarray):
            return self.library.asarray(value.copy(), requires_grad=requires_grad and value.dtype.kind == "f")
        return value


def _leaves(value):
    if isinstance(value, tuple):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value] if hasattr(value, "backward") else []


def _arrays(tensors):
    return {name: each.detach().numpy().copy() for name, each in tensors.items() if each is not None}


def _assert_close(stage, ours, theirs, tolerance):
    assert list(ours) == list(theirs), f"{stage}: {list(ours)} != {list(theirs)}"
    for name, expected in theirs.items():
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        assert_allclose(ours[name], expected, rtol=0, atol=tolerance * scale, err_msg=f"{stage}: {name}", strict=True)


def _assert_files_cross(ours, theirs, folder):
    """Each side's trained state goes into a new module of the other's."""
    from safetensors.torch import load_file, save_file

    expected = theirs.state(), ours.state()
    pn.save(ours.module.state_dict(), folder / "ours")
    save_file({name: each.clone() for name, each in theirs.module.state_dict().items()}, folder / "theirs")
    for side, loaded, saved in zip(
        (ours, theirs), (pn.load(folder / "theirs"), load_file(folder / "ours")), expected, strict=True
    ):
        side.rebuild()
        side.module.load_state_dict(loaded)
        for name, array in side.state().items():
            assert_array_equal(array, saved[name], err_msg=f"loaded: {name}", strict=True)
