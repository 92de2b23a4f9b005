"""`portanet train` under mpiexec."""

import json
import os
import signal

import numpy as np
import pytest
from launching import finish, mpiexec, started

import portanet as pn
from portanet.cli import main

# The command, but rank 1 meets with an accident as it begins a given step.
ACCIDENT = """
import os, sys
from portanet.cli import main
from portanet.training.trainer import Trainer

take_step = Trainer._take_step

def eventful(self):
    if (self.job.rank, self.step) == (1, {step}):
        {action}
    take_step(self)

Trainer._take_step = eventful
sys.exit(main())
"""


def write_data(path):
    """In batches of 5, the 21 examples make shares of 3 and 2, and last of 1 and none."""
    rng = np.random.default_rng(0)
    parts = {}
    for part, count in {"train": 21, "test": 9}.items():
        parts |= {f"x_{part}": rng.integers(0, 256, (count, 8, 8), np.uint8), f"y_{part}": np.arange(count) % 3}
    np.savez(path, **parts)
    return ["train", "images", str(path), "--engine", "cpu", "--epochs", "3", "--batch-size", "5", "--json"]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data") / "noise.npz")


def on_two_ranks(*arguments, **options):
    return mpiexec(2, "-m", "portanet", *arguments, **options)


def weights(path):
    return np.concatenate([np.ravel(each) for each in pn.load(path, "cpu")["weights"].values()])


def test_two_ranks_match_one_process_and_speak_once(command, tmp_path, capsys):
    assert main([*command, "--out", str(tmp_path / "one")]) == 0
    alone = json.loads(capsys.readouterr().out)
    (folder := tmp_path / "two").mkdir()
    done = on_two_ranks(*command, cwd=folder)
    assert done.returncode == 0, done.stderr
    together = json.loads(done.stdout)
    assert (together["ranks"], together["accuracy"]) == (2, alone["accuracy"])
    assert together["loss"] == pytest.approx(alone["loss"], abs=1e-5)
    assert (done.stderr.count("Epoch"), done.stderr.count("Saved")) == (3, 1)
    (saved,) = folder.iterdir()
    np.testing.assert_allclose(weights(saved), weights(tmp_path / "one"), rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """In three parts, the shares of 3 and 2 leave rank 1 with an empty one."""
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("the quick brown fox jumps over the lazy dog. " * 8)
    options = "--blocks 1 --width 8 --heads 2 --context 4 --steps 15 --eval-every 5 --batch-size 5 --accumulate 3"
    return ["train", "text", str(path), *options.split(), "--engine", "cpu", "--json"]


@pytest.mark.long
def test_two_ranks_match_one_process_on_text(text, tmp_path, capsys):
    assert main([*text, "--out", str(tmp_path / "one")]) == 0
    alone = json.loads(capsys.readouterr().out)
    together = json.loads(on_two_ranks(*text, cwd=tmp_path).stdout)
    for key in "loss", "initial_validation_loss", "validation_loss":
        assert together[key] == pytest.approx(alone[key], abs=1e-5)


@pytest.fixture(scope="module")
def noisy(text):
    return [*text, "--dropout", "0.1", "--precision", "mixed_f16"]


@pytest.fixture(scope="module")
def unbroken(noisy, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "model"
    done = on_two_ranks(*noisy, "--out", out)
    assert done.returncode == 0, done.stderr
    return weights(out).tobytes(), json.loads(done.stdout)["loss"]


@pytest.mark.long
@pytest.mark.parametrize(("number", "saved_step"), [(signal.SIGKILL, 5), (signal.SIGTERM, 8)], ids=["kill", "term"])
def test_a_job_resumes_to_the_same_bits_after_a_signal_to_one_rank(noisy, unbroken, tmp_path, number, saved_step):
    arguments = [*noisy, "--out", tmp_path / "model"]
    broken = mpiexec(2, "-c", ACCIDENT.format(step=7, action=f"os.kill(os.getpid(), {number:d})"), *arguments)
    assert broken.returncode == 143 if number == signal.SIGTERM else broken.returncode != 0
    resumed = on_two_ranks(*arguments, "--resume")
    assert f"step {saved_step} of 15" in resumed.stderr
    assert (weights(tmp_path / "model").tobytes(), json.loads(resumed.stdout)["loss"]) == unbroken


@pytest.mark.long
def test_the_score_with_batch_norm_is_that_of_the_saved_model(command, tmp_path, cpu):
    result = json.loads(on_two_ranks(*command, "--model", "cnn", "--epochs", "1", cwd=tmp_path).stdout)
    saved = pn.load(tmp_path / result["out"])
    model = pn.models.ImageClassifier.load(tmp_path / result["out"]).eval()
    with np.load(command[2]) as data:
        loss = pn.nn.functional.cross_entropy(model(pn.asarray(data["x_test"])), pn.asarray(data["y_test"]))
    assert saved["training"]["state"]["scores"][-1, 1] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["interrupt", "terminate"])
def test_a_signal_to_the_launcher_saves_a_checkpoint(command, tmp_path, number):
    with started(2, "-m", "portanet", *command, "--epochs", "100000", "--out", tmp_path / "model") as process:
        next(line for line in process.stderr if "Epoch" in line)
        os.kill(process.pid, number)
        done = finish(process)
    step = pn.load(tmp_path / "model", "cpu")["training"]["state"]["step"]
    assert done.stderr.count(f"portanet: stopped at step {step:,} of") == 1, done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "message"),
    [(["--out", "nowhere/model"], "there is no folder"), (["--lr", "1e30"], "training stopped because the loss")],
    ids=["on rank 0", "on both"],
)
def test_a_mistake_gets_one_line(command, tmp_path, options, message):
    done = on_two_ranks(*command, *options, cwd=tmp_path)
    errors = [line for line in done.stderr.splitlines() if not line.startswith(("Device", "Data", "Model"))]
    assert (done.returncode, [message in line for line in errors]) == (2, [True]), done.stderr


@pytest.mark.long
def test_a_checkpoint_that_only_one_host_has_is_refused(command, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    assert main([*command, "--out", str(tmp_path / "0" / "model")]) == 0
    script = "import os, sys, portanet.cli; os.chdir(os.environ['PMI_RANK']); sys.exit(portanet.cli.main())"
    done = mpiexec(2, "-c", script, *command, "--out", "model", "--resume", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("ranks 0 and 1 differ in the checkpoint")) == (2, 1)
