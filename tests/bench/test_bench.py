"""`portanet bench`, on tiny shapes. Nothing here depends on how long anything takes."""

import importlib
import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import portanet as pn
from portanet.bench import groups, report, training
from portanet.bench.frameworks import RIVALS, Place, Torch, UnavailableError
from portanet.bench.harness import Effort, Harness
from portanet.bench.kernels import normal
from portanet.bench.networks import CNN, GPT, MLP
from portanet.bench.results import Measurement, Result, judge
from portanet.bench.rows import BenchCase, Figure, ResultCheck, Row, Shapes, Target, TimedLoop
from portanet.bench.workers import Session, Worker, WorkerError
from portanet.cli import main
from tests.helpers.mpi import require_mpi

HOST = Place("cpu:0", pn.engines.DeviceInfo(name="a processor"))
CARD = Place("opencl:9", pn.engines.DeviceInfo(name="a card that is not there", kind="gpu"))
TINY = ["--engine", "cpu", "--rounds", "2", "--seconds", "1e-6", "--batch-size", "2", "--layers", "1", "--tokens", "4"]
# With fewer channels than a vector's 16, PyTorch's strided 1×1 convolution overruns its heap:
# https://github.com/uxlfoundation/oneDNN/issues/6035
TINY += ["--width", "16", "--size", "16", "--elements", "64"]


def ones(framework):
    return np.ones(3)


ONES = ResultCheck(ones, 1e-6)


def giving(result, framework):
    print("noise on standard output")
    return TimedLoop(int, result)


def logging(path, label, framework):
    def call():
        with path.open("a") as log:
            log.write(f"{label} {os.getpid()}\n")

    return TimedLoop(call, np.ones(3), lambda: {"threads": os.environ.get("OPENBLAS_NUM_THREADS")})


def raising(framework):
    raise ValueError("no\ngood")


def dying(framework):
    def call():
        print("last words", file=sys.stderr, flush=True)
        os._exit(7)

    return TimedLoop(call, np.ones(3))


def counting_runs(name, framework):
    """How many runs have left a mark in the caches before this one."""
    folder = Path(os.environ["PORTANET_CACHE_DIR"])
    earlier = len(list(folder.glob("mark*")))
    (folder / f"mark{earlier}").touch()
    return Figure(earlier, details={"folder": str(folder), "process": os.getpid()})


def sleeping(framework):
    time.sleep(600)


@pytest.fixture(scope="module")
def measure():
    with pytest.MonkeyPatch.context() as patch, Harness([HOST], RIVALS, Effort(seconds=1e-9, rounds=3)) as harness:
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        yield lambda *cases, targets=(): harness.measure(Row("row", "a title", cases, targets))


def test_rivals_take_turns_in_their_own_processes_with_all_their_threads(measure, tmp_path):
    log = tmp_path / "log"
    result = measure(*(BenchCase(name, name, partial(logging, log, name), ONES) for name in ("portanet", "numpy")))
    labels, processes = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert labels == ("portanet", "numpy") * 4  # a warm-up, and three rounds
    assert len({*processes, str(os.getpid())}) == 3
    assert [(len(each.values), each.details) for each in result.measurements] == [(3, {"threads": None})] * 2


@pytest.mark.parametrize("wrong", [np.array([1, 1, 1.001]), np.array([1, np.nan, 1]), np.ones(1), None], ids=str)
def test_a_wrong_result_is_caught_and_not_timed(measure, wrong):
    result = measure(
        BenchCase("ours", "portanet", partial(giving, wrong), ONES),
        BenchCase("theirs", "numpy", partial(giving, np.ones(3)), ONES),
        targets=[Target("ours", "speed", 0, ["theirs"])],
    )
    ours, theirs = result.measurements
    assert ours.problem.startswith("wrong result: it differs from that of numpy")
    assert (ours.values, theirs.problem, result.verdicts[0].outcome, result.has_failed) == ([], None, "undecided", True)
    json.dumps(report.row_json("group", result), allow_nan=False)


@pytest.mark.parametrize("standard", [MLP, CNN, GPT], ids=lambda network: network.name)
def test_the_first_losses_show_an_update_that_is_wrong(cpu, monkeypatch, standard):
    check = training.same_losses(standard.resized(Shapes(batch_size=2, width=32, layers=1, tokens=4)))
    framework = SimpleNamespace(put=pn.asarray)
    expected = check.expected(framework)
    monkeypatch.setattr(training, "LEARNING_RATE", training.LEARNING_RATE / 2)
    assert check.error(check.expected(framework), expected) > check.tolerance


@pytest.mark.parametrize(
    ("task", "problem"), [(raising, "ValueError: no good"), (dying, "its process ended with status 7: last words")]
)
def test_a_rival_that_fails_breaks_nothing_else(measure, task, problem):
    right = partial(giving, np.ones(3))
    result = measure(BenchCase("ours", "portanet", right, ONES), BenchCase("theirs", "numpy", task, ONES))
    assert [each.problem for each in result.measurements] == [None, problem]
    assert problem in "".join(report.row_lines(result))
    assert not result.has_failed
    assert measure(BenchCase("again", "numpy", right, ONES)).measurements[0].values


def test_a_missing_rival_is_shown_with_the_remedy(measure, tmp_path, monkeypatch):
    (tmp_path / "jax.py").write_text("raise ModuleNotFoundError('hidden', name='jax')")
    monkeypatch.syspath_prepend(tmp_path)
    right = partial(giving, np.ones(3))
    result = measure(
        *(
            BenchCase(name, name, right, ResultCheck(ones, 0, by=("jax", "numpy")))
            for name in ("portanet", "numpy", "jax")
        ),
        targets=[Target("portanet", "speed", 0, ["numpy", "jax"])],
    )
    assert [each.problem for each in result.measurements] == [None, None, "it is not installed (`pip install jax`)"]
    assert result.measurements[0].checked_by == "numpy"
    assert (result.verdicts[0].outcome, result.verdicts[0].absent) == ("undecided", ["jax"])


def test_a_silent_process_is_ended():
    worker = Worker(None, timeout=0.1)
    with pytest.raises(WorkerError, match=r"no answer in 0\.1 s"):
        worker.ask(sleeping)
    assert not worker.is_alive
    with pytest.raises(WorkerError):
        worker.ask(Session.clear)
    worker.close()


@pytest.mark.long
def test_cold_caches_are_empty_and_warm_ones_have_seen_one_run():
    first, second = partial(counting_runs, "first"), partial(counting_runs, "second")
    ways = [(first, "cold"), (first, "warm"), (second, "warm")]
    cases = [BenchCase(str(at), "numpy", task, None, process) for at, (task, process) in enumerate(ways)]
    with Harness([HOST], RIVALS, Effort()) as harness:
        found = harness.measure(Row("row", "a title", cases)).measurements
    assert [each.values for each in found] == [[0], [1], [1]]
    assert len({each.details["process"] for each in found}) == 3
    assert not any(Path(each.details["folder"]).exists() for each in found)


@pytest.mark.parametrize(
    ("kind", "bound", "theirs", "expected"),
    [
        ("speed", 2, ["slow", "fast"], ("met", 2, "fast")),
        ("speed", 2.1, ["slow", "fast"], ("missed", 2, "fast")),
        ("cost", 0.2, ["slow"], ("met", 0.125, "slow")),
        ("cost", 0.2, ["slow", "fast"], ("missed", 0.5, "fast")),
        ("speed", 2, ["slow", "absent"], ("undecided", 8, "slow")),
        ("speed", 9, ["slow", "absent"], ("missed", 8, "slow")),
        ("speed", 1, ["absent"], ("undecided", None, None)),
    ],
)
def test_a_target_is_judged_round_by_round_against_the_best_rival(kind, bound, theirs, expected):
    rounds = {"ours": [1, 2, 4], "fast": [2, 9, 8], "slow": [8, 16, 32], "absent": []}
    by_label = {label: Measurement(None, None, values=values) for label, values in rounds.items()}
    verdict = judge(Target("ours", kind, bound, theirs), HOST, by_label)
    assert (verdict.outcome, verdict.ratio, verdict.best) == expected


def test_rows_are_chosen_by_group_name_or_pattern():
    def chosen(*patterns):
        return [row.name for _, row in groups.select(patterns, Shapes())]

    assert chosen("gpt") == ["gpt"]
    assert chosen("memory-c*", "steps", "mlp") == ["mlp", "cnn", "gpt", "gpt-f16", "memory-compiled"]
    assert len(set(chosen())) == len(chosen())


def test_every_target_names_cases_of_its_row():
    for group, row in groups.select([], Shapes()):
        labels = [case.label for case in row.cases]
        assert len(set(labels)) == len(labels)
        assert row.targets or group == "gpu"
        assert all({target.ours, *target.theirs} <= set(labels) for target in row.targets), row.name


@pytest.mark.parametrize(("place", "names", "runs"), [(HOST, [], False), (HOST, ["gpt*"], True), (CARD, [], True)])
def test_a_processor_runs_the_rows_for_gpus_only_if_they_are_named(monkeypatch, capsys, place, names, runs):
    monkeypatch.setattr(importlib.import_module("portanet.cli.bench"), "_place", lambda engine: place)
    monkeypatch.setattr(Harness, "measure", lambda self, row, announce: Result(row, [], []))
    assert main(["bench", *names]) == 0
    printed = capsys.readouterr().out
    assert ("\ngpt: " in printed, "\ngpt2: " in printed) == (True, runs)


def test_the_rows_for_gpus_have_targets_only_there_and_refuse_a_rival_on_the_host(torch, monkeypatch):
    for flags, name in (torch.backends.cudnn, "benchmark"), (torch.backends.cudnn, "allow_tf32"):
        monkeypatch.setattr(flags, name, getattr(flags, name))
    rows, rival = [row for _, row in groups.select(["gpu"], Shapes())], Torch(CARD)
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (False, False)
    targets = [target for row in rows for target in row.targets]
    assert [(each.bound, each.applies(CARD), each.applies(HOST)) for each in targets] == [
        (bound, True, False) for bound in (0.8, 0.4, 0.7)
    ]
    for case in [case for row in rows for case in row.cases if case.framework == "torch"]:
        with pytest.raises(UnavailableError, match="does not find a card that is not there"):
            case.task(rival)


def test_a_product_rounded_as_tf32_is_wrong():
    ((_, row),) = groups.select(["matmul-f32-*"], Shapes(sizes=(256,)))
    check = row.cases[0].check
    for dtype, is_right in (np.float32, True), (np.float16, False):  # float16 has the digits of TF32
        a, b = (each.astype(dtype).astype(np.float32) for each in normal((256, 256), (256, 256)))
        assert (check.error((a @ b)[::-61], check.expected(None)) <= check.tolerance) == is_right


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["gtp"], "no group or row is named 'gtp'"),
        (["--rival", "caffe"], "'caffe' is not one of"),
        (["--width", "30"], "not a multiple of 4"),
        (["--seconds", "nan"], "not a positive number"),
        (["--engine", "abacus"], "no engine named 'abacus'"),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, said):
    assert main(["bench", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_the_json_has_the_machine_the_figures_and_a_profile(capsys):
    assert main(["bench", "gpt-f16", "--rival", "none", "--json", *TINY]) == 0
    printed = capsys.readouterr()
    run = json.loads(printed.out)
    assert run["host"]["versions"]["portanet"] == pn.__version__
    assert [device["device"] for device in run["devices"]] == ["cpu:0"]
    (row,) = run["rows"]
    full, half = row["cases"]
    assert (full["label"], len(full["rounds"]), full["checked_by"]) == ("f32", 2, "portanet's cpu engine")
    assert full["error"] < half["error"] < 5e-3
    assert any(kernel["name"].startswith("matmul") and "qkv" in kernel["layer"] for kernel in full["kernels"])
    assert row["targets"][0]["ratio"] > 0
    assert "mixed_f16 on cpu:0 has" in printed.err


@pytest.mark.long
def test_every_row_runs_and_agrees_with_pytorch_and_numpy(capsys, torch):
    fresh = {"startup", "footprint", "scaling", "lengths"}  # dozens of processes, so one row of each kind will do
    names = [
        *(groups.GROUPS.keys() - fresh - {"ranks", "pytorch", "quantized", "sweep"}),
        "sweep-argmax",
        "decode-q4_0",
        "prompt-f16",
        "weights-q8_0",
        "lora-memory",
        "gpt-first",
        "cnn-footprint",
        "lengths-steps",
        "mlp-scaling",
        "mlp-compiling",
    ]
    assert main(["bench", *names, "--rival", "torch", "--rival", "numpy", "--json", *TINY]) == 0
    cases = [case for row in json.loads(capsys.readouterr().out)["rows"] for case in row["cases"]]
    assert [case for case in cases if case["problem"] or case["median"] is None] == []
    assert {"torch", "portanet"} <= {case["checked_by"] for case in cases}


@pytest.mark.long
def test_two_ranks_are_timed_against_one_and_give_the_same_losses(capsys):
    require_mpi()
    assert main(["bench", "ranks", "--rival", "none", "--json", *TINY]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert [(len(case["rounds"]), case["error"] < 1e-5) for case in row["cases"]] == [(2, True)] * 2
    assert row["targets"][0]["ratio"] > 0
