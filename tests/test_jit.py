"""What `pn.jit` takes, follows and refuses."""

import gc
import weakref
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet import nn, optim
from portanet.errors import TraceError
from portanet.nn import functional as F

pytestmark = pytest.mark.usefixtures("cpu")


def vector(*numbers, **options):
    return pn.asarray([float(number) for number in numbers], **options)


def counted(function):
    """`function` compiled, and a list that gains an item each time that it is traced."""
    traces = []

    def traced(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return pn.jit(traced), traces


class Scale(nn.Module):
    def __init__(self, weight=2.0):
        self.weight = nn.Parameter(vector(weight))
        self.shift = 0.0

    def forward(self, x):
        return x * self.weight + (self.shift if self.training else -1.0)


class Counter(nn.Module):
    def __init__(self):
        self.register_buffer("calls", pn.zeros(()))
        self.register_buffer("last", None)

    def forward(self, x):
        self.calls += 1
        previous, self.last = self.last, x * 1
        return x if previous is None else x - previous


# Arguments and results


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


def test_the_warning_names_an_argument_whose_shape_changes():
    compiled = pn.jit(lambda fixed, tokens: fixed + tokens.sum())
    for length in range(1, 8):
        compiled(vector(1), pn.ones(length))
    with pytest.warns(pn.PortanetWarning, match="shape or layout of the argument 'tokens'"):
        compiled(vector(1), pn.ones(8))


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


# State that the function finds by itself


def test_a_captured_tensor_is_read_and_written_at_each_call():
    total, rate = vector(0), vector(1)

    def accumulate(x):
        total[...] = total + rate * x

    compiled, traces = counted(accumulate)
    compiled(vector(5))
    rate *= 10
    compiled(vector(5))
    assert (total.item(), len(traces)) == (55, 1)


def test_a_written_argument_is_the_callers_tensor(run):
    @run
    def bump(x):
        x += 1
        return x

    for x in (vector(1), vector(1)):
        assert bump(x) is x
        assert x.item() == 2


def test_one_tensor_passed_twice_is_not_two_tensors(run):
    @run
    def write_then_read(a, b):
        a += 1
        return b * 1

    x, y = vector(0), vector(10)
    assert [write_then_read(*pair).item() for pair in [(x, y), (x, x), (x, y), (y, y)]] == [10, 2, 10, 11]


def test_an_argument_may_be_a_captured_tensor(run):
    state = vector(0)

    @run
    def write_then_read(x):
        state[...] = state + 1
        return x * 1

    assert [write_then_read(x).item() for x in (vector(50), state, vector(50), state)] == [50, 2, 50, 4]


def test_tensors_that_share_memory_stay_apart(run):
    @run
    def bump(a, b):
        a += b
        b += a

    a = vector(1, 2)
    b, untouched = a.detach(), a[:1]
    bump(a, b)
    assert (a.tolist(), b.tolist(), untouched.tolist()) == ([2, 4], [3, 6], [1])


def test_two_tensors_swap(run):
    a, b = vector(1, 2), vector(3, 4)

    @run
    def swap():
        old = a.copy()
        a[...] = b
        b[...] = old

    for _ in range(3):
        swap()
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])


def test_a_tensor_made_inside_starts_afresh_at_each_call():
    @pn.jit
    def fresh(x):
        made, filled = pn.asarray([1.0, 2.0]), pn.zeros(2)
        constant = made.copy()
        made += x
        filled += x
        return made, filled, constant

    for _ in range(3):
        results = fresh(vector(1, 1))
        assert [each.tolist() for each in results] == [[2, 3], [1, 1], [1, 2]]
        for each in results:
            each += 100


def test_results_are_never_overwritten():
    state = vector(0)

    @pn.jit
    def advance():
        before = state.copy()
        state[...] = state + 1
        return before, state.copy(), state * 10

    kept = [advance() for _ in range(3)]
    assert [[each.item() for each in results] for results in kept] == [[0, 1, 10], [1, 2, 20], [2, 3, 30]]


def test_equal_results_are_separate_tensors():
    first, second = pn.jit(lambda x: (x + 1, x + 1))(vector(1))
    first += 5
    assert (first.item(), second.item()) == (7, 2)


def test_buffers_are_updated_and_replaced(run):
    counter = Counter()
    compiled = run(counter)
    assert [compiled(vector(x)).item() for x in (1, 4, 9, 16)] == [1, 3, 5, 7]
    assert {name: value.item() for name, value in counter.state_dict().items()} == {"calls": 4, "last": 16}


def test_a_buffer_replaced_outside_is_followed_without_compiling():
    counter = Counter()
    counter.last = vector(0)
    compiled, traces = counted(counter)
    compiled(vector(1))
    counter.last = vector(100)
    assert (compiled(vector(1)).item(), len(traces)) == (-99, 1)


def test_random_draws_differ_and_repeat_after_reseeding():
    def draws():
        pn.rand(3)  # unused, yet it advances the stream
        return pn.rand(4), pn.randn(4), pn.randint(0, 1000, 4), pn.randperm(6), pn.rand(4)

    def five_calls(function):
        pn.manual_seed(1)
        return [tuple(tuple(each.tolist()) for each in function()) for _ in range(5)]

    compiled = pn.jit(draws)
    assert five_calls(compiled) == five_calls(compiled) == five_calls(draws)
    assert len({draw for call in five_calls(compiled) for draw in call}) == 25


def test_draws_keep_their_order_when_used_in_another():
    def draws():
        first, second = pn.rand(2), pn.rand(2)
        return (second * 2).sum() - first

    results = []
    for function in (draws, pn.jit(draws)):
        pn.manual_seed(0)
        results.append(function().numpy())
    assert_allclose(*results, rtol=1e-6)


# Later changes that it follows


def test_train_eval_and_attributes_are_followed():
    model = nn.Sequential(Scale())
    compiled, traces = counted(model)
    assert compiled(vector(1)).item() == 2
    model.eval()
    assert compiled(vector(1)).item() == 1
    model.train()
    assert (compiled(vector(1)).item(), len(traces)) == (2, 2)
    model[0].shift = 5.0
    assert compiled(vector(1)).item() == 7


def test_replaced_parameters_and_submodules_are_followed():
    model = nn.Sequential(Scale())
    compiled = pn.jit(model)
    assert compiled(vector(1)).item() == 2
    model[0].weight = nn.Parameter(vector(3))
    assert compiled(vector(1)).item() == 3
    model[0] = Scale(4)
    assert compiled(vector(1)).item() == 4
    model.append(Scale(10))
    assert compiled(vector(1)).item() == 40
    model[1].forward = lambda x: -x
    assert compiled(vector(1)).item() == -4


def test_a_list_attribute_changed_in_place_is_followed():
    class Polynomial(nn.Module):
        def forward(self, x):
            return sum(x**power for power in self.powers)

    model = Polynomial()
    model.powers = [1]
    compiled = pn.jit(model)
    assert compiled(vector(3)).item() == 3
    model.powers.append(2)
    assert compiled(vector(3)).item() == 12


def test_load_state_dict_is_followed_without_compiling():
    model = Scale()
    compiled, traces = counted(model)
    compiled(vector(1))
    model.load_state_dict({"weight": vector(7)})
    assert (compiled(vector(1)).item(), len(traces)) == (7, 1)


def test_requires_grad_and_no_grad_are_followed():
    model = Scale()
    compiled = pn.jit(model)
    assert compiled(vector(1)).requires_grad
    with pn.no_grad():
        assert not compiled(vector(1)).requires_grad
    model.requires_grad_(False)
    assert not compiled(vector(1)).requires_grad
    assert compiled(vector(1, requires_grad=True)).requires_grad


def sgd_step(model, opt):
    def step(x):
        opt.zero_grad()
        model(x).sum().backward()
        opt.step()

    return counted(step)


def test_hyperparameters_are_followed_without_compiling():
    model = Scale(8)
    opt = optim.SGD(model.parameters(), lr=1)
    step, traces = sgd_step(model, opt)
    step(vector(1))
    opt.param_groups[0]["lr"] = 0.5
    step(vector(2))
    opt.param_groups[0].update(weight_decay=1)
    step(vector(2))
    assert (model.weight.item(), len(traces)) == (2, 1)


def test_turning_momentum_on_is_followed():
    model = Scale(0)
    opt = optim.SGD(model.parameters(), lr=1)
    step, _ = sgd_step(model, opt)
    step(vector(1))
    opt.param_groups[0]["momentum"] = 0.5
    step(vector(1))
    step(vector(1))
    assert model.weight.item() == -3.5


def test_a_new_group_and_a_frozen_parameter_are_followed():
    model = nn.Sequential(Scale(1), Scale(1))
    opt = optim.SGD(model[0].parameters(), lr=0.5)
    step, _ = sgd_step(model, opt)
    step(vector(1))
    opt.add_param_group({"params": model[1].parameters(), "lr": 4})
    model[0].requires_grad_(False)
    step(vector(1))
    assert [weight.item() for weight in model.parameters()] == [0.5, -1]


def test_cleared_optimizer_state_is_followed():
    model = Scale(0)
    opt = optim.SGD(model.parameters(), lr=1, momentum=0.5)
    step, _ = sgd_step(model, opt)
    step(vector(1))
    opt.state.clear()
    step(vector(1))
    assert model.weight.item() == -2


def test_the_default_engine_is_followed(opencl):
    compiled = pn.jit(lambda: pn.asarray([1.0]))
    assert compiled().device == opencl
    with pn.use_engine("cpu"):
        assert compiled().device == "cpu"


def test_other_outside_values_are_fixed_at_the_first_call():
    settings = {"factor": 2}
    compiled = pn.jit(lambda x: x * settings["factor"])
    compiled(vector(1))
    settings["factor"] = 3
    assert compiled(vector(1)).item() == 2


def test_a_compiled_function_inside_another_is_part_of_it():
    state = vector(0)

    @pn.jit
    def inner(x):
        state[...] = state + x
        return state * 2

    outer = pn.jit(lambda x: inner(x) + inner(x))
    assert [inner(vector(1)).item(), outer(vector(1)).item(), outer(vector(1)).item()] == [2, 10, 18]


def test_a_module_without_parameters_may_be_built_inside():
    compiled = pn.jit(lambda x: nn.Sequential(nn.ReLU(), Counter())(x))
    assert [compiled(vector(x)).item() for x in (-1, 2, 5)] == [0, 2, 5]


def test_the_variable_turns_it_off(monkeypatch):
    compiled, traces = counted(lambda x: x.item())
    monkeypatch.setenv("PORTANET_JIT", "0")
    assert ([compiled(vector(n)) for n in (1, 2)], len(traces)) == ([1, 2], 2)


# What a replay cannot repeat


class World:
    def __init__(self):
        self.model = Scale()
        self.model.history = []
        self.opt = optim.Adam(self.model.parameters())
        self.schedule = optim.lr_scheduler.CosineAnnealingLR(self.opt, 10)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda world, x: x.item(), "reading a tensor's value"),
        (lambda world, x: 1 if x > 0 else 2, "reading a tensor's value"),
        (lambda world, x: np.asarray(x), "reading a tensor's value"),
        (lambda world, x: world.model.weight.tolist(), "reading a tensor's value"),
        (lambda world, x: world.schedule.step(), "stepping a scheduler"),
        (lambda world, x: nn.Linear(1, 1), "creating a parameter"),
        (lambda world, x: optim.SGD(world.model.parameters()), "creating an optimizer"),
        (lambda world, x: setattr(world.model, "shift", 1.0), "setting Scale.shift"),
        (lambda world, x: setattr(world.model, "seen", x), "setting Scale.seen"),
        (lambda world, x: delattr(world.model, "shift"), "deleting Scale.shift"),
        (lambda world, x: world.model.eval(), "setting Scale.training"),
        (lambda world, x: world.model.register_buffer("new", x), "adding the buffer new"),
        (lambda world, x: world.model.history.append(x), "changed what Scale.history holds"),
        (lambda world, x: world.model.to("cpu"), "moving a module"),
        (lambda world, x: world.opt.param_groups[0].update(lr=1), "setting an optimizer's lr"),
        (lambda world, x: pn.manual_seed(0), "seeding"),
        (lambda world, x: pn.save({"step": 1}, "never-written"), "saving"),
    ],
)
def test_what_cannot_be_replayed_raises(action, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TraceError, match=message):
        pn.jit(action)(World(), vector(1))


def test_a_numpy_argument_raises():
    with pytest.raises(TraceError, match=r"the argument 'batch' holds a NumPy array.*pn.asarray"):
        pn.jit(lambda batch: batch[0] * 2)([np.ones(2)])


def test_changing_an_arguments_contents_raises():
    with pytest.raises(TraceError, match="changed what the argument 'cache' holds"):
        pn.jit(lambda cache, x: cache.append(x))([], vector(1))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.item(),
        lambda x: x + 1,
        lambda x: x[:1].numpy(),
        lambda x: pn.jit(pn.exp)(x),
        lambda x: pn.jit(lambda: x + 1)(),
    ],
)
def test_a_tensor_that_escapes_has_no_value(use):
    escaped = []
    pn.jit(lambda x: escaped.append(x * 2))(vector(1))
    assert "<traced>" in repr(escaped[0])
    with pytest.raises(TraceError, match="kept outside"):
        use(escaped[0])


def test_a_failure_while_tracing_changes_nothing():
    model, counter, x = Scale(), Counter(), vector(1)
    opt = optim.SGD(model.parameters(), lr=1, momentum=0.5)
    model.weight.grad = gradient = vector(9)
    random_state = pn.get_rng_state()

    @pn.jit
    def step(x, fail):
        opt.zero_grad()
        with pn.no_grad():
            x += counter(x) + 0 * pn.rand(1)
        model(x).sum().backward()
        opt.step()
        if fail:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        step(x, True)
    assert (x.item(), model.weight.item(), counter.calls.item(), counter.last) == (1, 2, 0, None)
    assert model.weight.grad is gradient
    assert pn.get_rng_state() == random_state
    step(x, False)
    assert (x.item(), model.weight.item(), counter.calls.item()) == (2, 0, 1)


# Gradients


def test_gradients_add_up_across_calls(run):
    model = Scale()
    accumulate = run(lambda x: model(x).sum().backward())
    kept = []
    for x in (1, 10, 100):
        accumulate(vector(x))
        kept.append(model.weight.grad)
    assert [each.item() for each in kept] == [1, 11, 111]
    model.zero_grad()
    accumulate(vector(5))
    assert model.weight.grad.item() == 5


def test_backward_and_step_may_be_compiled_apart():
    model = Scale(0)
    opt = optim.SGD(model.parameters(), lr=1)
    backward, step, forget = pn.jit(lambda x: model(x).sum().backward()), pn.jit(opt.step), pn.jit(opt.zero_grad)
    step()
    for x in (1, 10):
        backward(vector(x))
        backward(vector(x))
        step()
        forget()
    assert (model.weight.item(), model.weight.grad) == (-22, None)


def test_an_arguments_gradient_goes_to_each_calls_argument():
    compiled = pn.jit(lambda x: (x * x).sum().backward())
    first, second = vector(1, requires_grad=True), vector(5, requires_grad=True)
    compiled(first)
    compiled(second)
    assert (first.grad.item(), second.grad.item()) == (2, 10)


def test_a_leaf_made_inside_keeps_its_gradient(run):
    @run
    def saliency(x):
        x = pn.asarray(x, requires_grad=True)
        (x * x).sum().backward()
        return x

    for value in (3, 4):
        leaf = saliency(vector(value))
        assert leaf.grad.item() == 2 * value
        leaf.sum().backward()
        assert leaf.grad.item() == 2 * value + 1


def test_a_compiled_model_is_differentiable():
    pn.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3), nn.Softmax()), pn.randn((6, 4))
    gradients = []
    for function in (model, pn.jit(model)):
        model.zero_grad()
        for scale in (1, 2):
            pn.log(function(x * scale)).sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    for eager, compiled in zip(*gradients, strict=True):
        assert_allclose(compiled, eager, rtol=1e-5, atol=1e-6)


def test_some_of_several_outputs_are_differentiated(run):
    @run
    def several(a, b, c):
        shared = a * b
        return shared * 2, shared * c, c * c, a, pn.argmax(a)

    for used, expected in [([0], [6, 4, None]), ([1, 2], [15, 10, 16]), ([3], [1, None, None])]:
        leaves = [vector(n, requires_grad=True) for n in (2, 3, 5)]
        outputs = several(*leaves)
        sum(outputs[at] for at in used).sum().backward()
        assert [None if leaf.grad is None else leaf.grad.item() for leaf in leaves] == expected
        assert not outputs[4].requires_grad


def test_unrelated_outputs_are_differentiated_in_turn(run):
    a, b = vector(2, requires_grad=True), vector(3, requires_grad=True)
    first, second = run(lambda x, y: (x * x, y * y))(a * 1, b * 1)
    first.backward()
    second.backward()
    assert (a.grad.item(), b.grad.item()) == (4, 6)


def test_gradients_flow_through_computed_arguments(run):
    leaf, product = vector(2, requires_grad=True), run(lambda x, y: x * y)
    hidden = leaf * 3
    product(product(hidden, hidden * leaf), leaf).backward()
    assert leaf.grad.item() == 9 * 4 * 2**3


def test_a_write_to_a_computed_argument_is_differentiated(run):
    @run
    def scale(x, factor):
        x *= factor

    leaf, factor = vector(2, requires_grad=True), vector(5, requires_grad=True)
    hidden = leaf * 3
    scale(hidden, factor)
    hidden.backward()
    assert (hidden.item(), leaf.grad.item(), factor.grad.item()) == (30, 15, 6)


def test_backward_sees_the_values_of_its_own_call(run):
    model, x = Scale(2), vector(1, requires_grad=True)
    out = run(model)(x)
    with pn.no_grad():
        model.weight *= 100
    out.backward()
    assert x.grad.item() == 2


def test_a_second_backward_needs_retain_graph(run):
    x = vector(3, requires_grad=True)
    out = run(lambda x: x * x)(x)
    out.backward(retain_graph=True)
    out.backward()
    assert x.grad.item() == 12
    with pytest.raises(RuntimeError, match="retain_graph"):
        out.backward()


def test_a_loss_that_was_differentiated_inside_cannot_be_again(run):
    @run
    def step(x):
        loss = F.mse_loss(x, x * 0)
        loss.backward()
        return loss

    with pytest.raises(RuntimeError, match="retain_graph"):
        step(vector(1, requires_grad=True)).backward()


def test_backward_inside_cannot_reach_a_tape_outside():
    with pytest.raises(TraceError, match="computed, with a gradient, outside"):
        pn.jit(lambda x: x.sum().backward())(vector(1, requires_grad=True) * 2)
