"""Learning-rate schedules give PyTorch's rates, and resume from a file."""

import pytest
from numpy.testing import assert_allclose

import portanet as pn
from portanet.errors import TraceError
from portanet.optim import lr_scheduler

pytestmark = pytest.mark.usefixtures("cpu")


def warm_then_cosine(lr, opt):
    return lr.SequentialLR(opt, [lr.LinearLR(opt, 0.1, total_iters=4), lr.CosineAnnealingLR(opt, 12)], [4])


def three_phases(lr, opt):
    phases = [lr.ConstantLR(opt, 0.5, 3), lr.LambdaLR(opt, lambda t: 1 / (t + 2)), lr.ExponentialLR(opt, 0.9)]
    return lr.SequentialLR(opt, phases, [3, 9])


SCHEDULES = {
    "step": lambda lr, opt: lr.StepLR(opt, 3),
    "multi-step": lambda lr, opt: lr.MultiStepLR(opt, [0, 2, 9, 9], gamma=0.5),
    "exponential": lambda lr, opt: lr.ExponentialLR(opt, 0.9),
    "cosine": lambda lr, opt: lr.CosineAnnealingLR(opt, T_max=8, eta_min=0.01),
    "linear": lambda lr, opt: lr.LinearLR(opt),
    "linear to zero": lambda lr, opt: lr.LinearLR(opt, 1, 0, total_iters=10),
    "constant": lambda lr, opt: lr.ConstantLR(opt, total_iters=8),
    "lambda": lambda lr, opt: lr.LambdaLR(opt, [lambda t: 0.9**t, lambda t: min(1, t / 4)]),
    "one cycle": lambda lr, opt: lr.OneCycleLR(opt, [0.5, 0.1], 20),
    "one cycle of lines": lambda lr, opt: lr.OneCycleLR(opt, 0.5, None, 4, 5, 0.33, "linear", three_phase=True),
    "warm-up and cosine": warm_then_cosine,
    "three phases": three_phases,
}
each_schedule = pytest.mark.parametrize("build", SCHEDULES.values(), ids=SCHEDULES)


def optimizer(library):
    first, second = (library.nn.Parameter(library.zeros(1)) for _ in range(2))
    return library.optim.SGD([{"params": [first]}, {"params": [second], "lr": 0.2}], lr=1.0)


def rates(steps, *schedules):
    opt, seen = schedules[0].optimizer, []
    for _ in range(steps):
        seen.append([group["lr"] for group in opt.param_groups])
        assert schedules[-1].get_last_lr() == seen[-1]
        opt.step()
        for schedule in schedules:
            schedule.step()
    return seen


@each_schedule
def test_rates(torch, build):
    ours, theirs = (rates(20, build(library.optim.lr_scheduler, optimizer(library))) for library in (pn, torch))
    assert_allclose(ours, theirs, rtol=1e-12, atol=1e-15)


def test_two_schedules_on_one_optimizer_multiply(torch):
    def chained(library):
        opt = optimizer(library)
        return rates(20, *[SCHEDULES[name](library.optim.lr_scheduler, opt) for name in ("linear", "cosine", "step")])

    assert_allclose(chained(pn), chained(torch), rtol=1e-12)


@each_schedule
@pytest.mark.parametrize("saved_at", [2, 7])
def test_a_schedule_resumes_from_a_file(tmp_path, build, saved_at):
    first, second = (build(lr_scheduler, optimizer(pn)) for _ in range(2))
    rates(saved_at, first)
    pn.save(first.state_dict(), tmp_path / "schedule")
    second.load_state_dict(pn.load(tmp_path / "schedule"))
    assert rates(12, second) == rates(12, first)


@pytest.mark.parametrize(("kind", "key"), [("SGD", "momentum"), ("Adam", "betas")])
def test_one_cycle_moves_the_momentum_and_resumes_from_pytorchs_state(torch, kind, key):
    def momenta(steps, schedule):
        return [rates(1, schedule) and schedule.optimizer.param_groups[0][key] for _ in range(steps)]

    def build(library):
        opt = getattr(library.optim, kind)([library.nn.Parameter(library.zeros(1))], lr=1.0)
        return library.optim.lr_scheduler.OneCycleLR(opt, 0.1, 12, three_phase=True)

    ours, theirs, resumed = build(pn), build(torch), build(pn)
    assert_allclose(momenta(5, ours), momenta(5, theirs), rtol=1e-12)
    resumed.load_state_dict(theirs.state_dict())
    assert resumed.optimizer.param_groups[0][key] == ours.optimizer.param_groups[0][key]
    assert_allclose(momenta(7, resumed), momenta(7, theirs), rtol=1e-12)
    with pytest.raises(pn.PortanetError, match="all 12 steps have been taken"):
        resumed.step()


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1},
        {"patience": 0, "cooldown": 2, "factor": 0.5, "threshold": 0.1, "min_lr": [0, 0.06]},
        {"mode": "max", "patience": 2, "threshold": 0.5, "threshold_mode": "abs", "eps": 0.05},
    ],
    ids=str,
)
def test_a_plateau_cuts_the_rate_when_pytorchs_does_across_files(torch, tmp_path, options):
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer(torch), **options)
    ours = lr_scheduler.ReduceLROnPlateau(optimizer(pn), **options)
    for metric in [5, 4, 4, 3.875, 6, float("nan"), 6.25, 3, 3, 3, 7, 2.875, 3, 3, 3]:
        pn.save(ours.state_dict(), tmp_path / "schedule")
        ours = lr_scheduler.ReduceLROnPlateau(optimizer(pn))
        ours.load_state_dict(pn.load(tmp_path / "schedule"))
        ours.step(pn.asarray(metric))
        theirs.step(metric)
        assert ours.state_dict().items() <= theirs.state_dict().items()
    assert ours.get_last_lr()[0] < 1


def test_a_compiled_step_follows_a_schedule_but_cannot_step_it(compilations):
    opt = optimizer(pn)
    (weight,), schedule = opt.param_groups[0]["params"], lr_scheduler.ExponentialLR(opt, 0.5)
    weight.grad = pn.ones(1)
    step = pn.jit(opt.step)
    step()
    compilations.clear()
    for _ in range(2):
        schedule.step()
        step()
    assert (weight.item(), compilations) == (-1.75, [])
    with pytest.raises(TraceError, match="stepping a scheduler"):
        pn.jit(schedule.step)()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda lr, opt: lr.StepLR(opt, 0), "step_size is 0"),
        (lambda lr, opt: lr.StepLR(opt.param_groups, 1), "the first argument is the optimizer, not a list"),
        (lambda lr, opt: lr.StepLR(opt, 1, last_epoch=3), "no initial_lr to resume from"),
        (lambda lr, opt: lr.MultiStepLR(opt, 3), "milestones is 3"),
        (lambda lr, opt: lr.CosineAnnealingLR(opt, 0), "T_max is 0"),
        (lambda lr, opt: lr.LinearLR(opt, start_factor=0), "start_factor is 0"),
        (lambda lr, opt: lr.LambdaLR(opt, [abs]), "one for each of the 2 groups"),
        (lambda lr, opt: lr.OneCycleLR(opt, 0.1, epochs=3), "steps_per_epoch is None"),
        (lambda lr, opt: lr.OneCycleLR(opt, [0.1], 10), "one for each of the 2 groups"),
        (lambda lr, opt: lr.OneCycleLR(opt, 0.1, 10, anneal_strategy="cosine"), "'cos' or 'linear'"),
        (lambda lr, opt: lr.ReduceLROnPlateau(opt, factor=1), "factor is 1"),
        (lambda lr, opt: lr.SequentialLR(opt, [lr.ReduceLROnPlateau(opt)], []), "needs a metric"),
        (lambda lr, opt: lr.SequentialLR(opt, [lr.LinearLR(opt)], [3]), "must be 0 steps"),
        (lambda lr, opt: lr.SequentialLR(opt, [lr.LinearLR(optimizer(pn))], []), "of this same optimizer"),
        (lambda lr, opt: lr.StepLR(opt, 1).load_state_dict(lr.LinearLR(opt).state_dict()), "it was not StepLR"),
    ],
)
def test_mistakes_name_the_cause(mistake, message):
    with pytest.raises(pn.PortanetError, match=message):
        mistake(lr_scheduler, optimizer(pn))
