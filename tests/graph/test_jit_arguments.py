"""What `pn.jit` takes and returns, and when it compiles again."""

import gc
import weakref
from collections import ChainMap, OrderedDict, UserDict, UserList, deque, namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import portanet as pn
from tests.helpers.jit import Scale, counted, vector

pytestmark = pytest.mark.usefixtures("cpu")


def test_nested_arguments_and_results_keep_their_structure():
    Pair = namedtuple("Pair", "left right")

    def combine(batch, *, extra):
        total = batch["xs"][0] + batch["xs"][1] * batch["pair"].left + extra[0]
        return OrderedDict(total=total, rest=[Pair(batch["pair"].right, "text"), (None, 3)])

    compiled, traces = counted(combine)
    for n in (1, 2):
        out = compiled({"xs": [vector(n), vector(2)], "pair": Pair(vector(10), vector(-n))}, extra=(vector(100 * n),))
        assert type(out) is OrderedDict
        assert out["total"].tolist() == [101 * n + 20]
        assert (out["rest"][0].left.tolist(), out["rest"][0].right, out["rest"][1]) == ([-n], "text", (None, 3))
    assert len(traces) == 1


class ReadOnly(Mapping):
    def __init__(self, name, **entries):
        self.name, self._entries = name, entries

    def __getitem__(self, key):
        return self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)


class Repeated(Sequence):
    def __init__(self, item):
        self.item = item

    def __getitem__(self, at):
        return [self.item, self.item][at]

    def __len__(self):
        return 2


class Encoded(UserDict):
    """As transformers' batches are: each has a private object of its own."""

    def __init__(self, **entries):
        super().__init__(entries)
        self.encodings = [object()]


@dataclass(frozen=True, slots=True)
class Frozen:
    x: pn.Tensor
    name: str = "batch"


@dataclass
class Derived:
    given: pn.Tensor

    def __post_init__(self):
        self.x, self.given = self.given, None


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: Encoded(x=x), lambda held: held["x"]),
        (lambda x: ReadOnly("batch", x=x, size=1), lambda held: held["x"]),
        (lambda x: ChainMap({}, {"x": x}), lambda held: held["x"]),
        (lambda x: MappingProxyType({"x": x}), lambda held: held["x"]),
        (lambda x: deque([1, x], maxlen=2), lambda held: held[1]),
        (lambda x: UserList([[x]]), lambda held: held[0][0]),
        (Repeated, lambda held: held[1]),
        (Frozen, lambda held: held.x),
        (Derived, lambda held: held.x),
        (lambda x: [Frozen(UserDict(x=Derived(x)))], lambda held: held[0].x["x"].x),
    ],
)
def test_tensors_go_in_and_out_in_any_container(wrap, unwrap):
    compiled, traces = counted(lambda held: wrap(unwrap(held) * 2))
    given = [wrap(vector(n)) for n in (1, 5)]
    results = [compiled(each) for each in given]
    assert [unwrap(each).item() for each in (*given, *results)] == [1, 5, 2, 10]
    assert (type(results[0]), len(traces)) == (type(given[0]), 1)


def test_grad_takes_the_same_containers():
    gradient = pn.grad(lambda held: (held.given["w"] ** 2).sum())
    holder = dataclass(type("Holder", (), {"__annotations__": {"given": object}}))
    assert gradient(holder(UserDict(w=vector(3)))).given["w"].item() == 6


def test_a_container_that_computes_its_tensors_is_refused():
    class Doubling(Repeated):
        def __getitem__(self, at):
            return 2 * super().__getitem__(at)

    with pytest.raises(TypeError, match="a Doubling makes its items anew"):
        pn.jit(lambda held: held[0])(Doubling(vector(1)))


def test_a_dataclass_may_cache_a_property():
    @dataclass
    class Batch:
        x: pn.Tensor

        @cached_property
        def doubled(self):
            return self.x * 2

    compiled, batches = pn.jit(lambda batch: batch.doubled), [Batch(vector(1)), Batch(vector(5))]
    assert batches[0].doubled.item() == 2
    assert [compiled(batch).item() for batch in batches] == [2, 10]


def test_an_array_in_a_dataclass_is_a_setting():
    compiled, settings = pn.jit(lambda held: pn.asarray(held.x)), Frozen(np.ones(1))
    compiled(settings)
    settings.x[0] = 7
    assert compiled(settings).item() == 7


def test_a_result_container_is_new_at_each_call():
    compiled = pn.jit(lambda x: {"log": [x + 1]})
    compiled(vector(1))["log"].append("mine")
    assert len(compiled(vector(1))["log"]) == 1


def test_new_shapes_dtypes_and_layouts_compile_again_once_each():
    compiled, traces = counted(lambda x: x * 2)
    square = pn.arange(4.0).reshape(2, 2)
    for x in [square, square.T, square.astype(pn.int32), pn.arange(3.0)] * 2:
        assert compiled(x).dtype is x.dtype
        assert_array_equal(compiled(x), 2 * x.numpy())
    assert len(traces) == 4


@pytest.mark.parametrize(
    ("first", "second"),
    [(1, 1.0), (1, True), (0.0, -0.0), ([1], (1,)), ({"a": 1}, {"a": 2}), (frozenset({1}), frozenset({1.0}))],
)
def test_arguments_that_only_look_equal_are_told_apart(first, second):
    compiled = pn.jit(lambda value: repr(value))
    assert [compiled(first), compiled(second)] == [repr(first), repr(second)]


@pytest.mark.parametrize("make", [lambda: float("nan"), lambda: slice(1, 3), lambda: np.float32(2), lambda: {1, 2}])
def test_equal_arguments_share_a_program(make):
    compiled, traces = counted(lambda value: None)
    compiled(make())
    compiled(make())
    assert len(traces) == 1


def test_keywords_are_matched_by_name():
    compiled = pn.jit(lambda a, b: a - b)
    assert compiled(a=vector(5), b=vector(1)).item() == 4
    assert compiled(b=vector(5), a=vector(1)).item() == -4


def test_a_list_changed_between_calls_is_followed():
    compiled, items = pn.jit(sum), [vector(1), vector(2)]
    assert compiled(items).item() == 3
    items[0] = vector(10)
    assert compiled(items).item() == 12
    items.append(vector(100))
    assert compiled(items).item() == 112


def test_a_method_is_compiled_for_each_instance():
    class Layer(Scale):
        forward = pn.jit(Scale.forward)

    assert [Layer(weight)(vector(1)).item() for weight in (2, 3)] == [2, 3]


def test_a_compiled_function_keeps_its_name_and_docstring():
    def step():
        """One step."""

    assert (pn.jit(step).__name__, pn.jit(step).__doc__) == ("step", "One step.")


def test_only_a_callable_compiles():
    with pytest.raises(TypeError, match="expected a function or a module, not int"):
        pn.jit(3)


def test_recompiling_warns_and_names_the_argument_and_the_cache_is_bounded():
    traces = []

    @pn.jit
    def scaled(x, factor):
        traces.append(factor)
        return x * factor

    with pytest.warns(pn.PortanetWarning, match="scaled 8 times.*the argument 'factor'") as caught:
        results = [scaled(vector(1), factor).item() for factor in [*range(40), 39, 0]]
    assert results == [*range(40), 39, 0]
    assert traces == [*range(40), 0]
    assert [warning.filename for warning in caught] == [__file__]


def test_the_warning_names_an_argument_whose_number_of_axes_changes():
    compiled = pn.jit(lambda fixed, tokens: fixed + tokens.sum())
    for axes in range(1, 8):
        compiled(vector(1), pn.ones((2,) * axes))
    with pytest.warns(pn.PortanetWarning, match="shape or layout of the argument 'tokens'") as caught:
        compiled(vector(1), pn.ones((2,) * 8))
    assert [warning.filename for warning in caught] == [__file__]


def test_the_first_calls_arguments_are_not_kept_alive():
    compiled, x = pn.jit(Scale()), vector(1, 2)
    compiled(x).sum().backward()
    argument = weakref.ref(x)
    gc.disable()
    try:
        del x
        assert argument() is None
    finally:
        gc.enable()
