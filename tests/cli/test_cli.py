"""The command as a whole, `devices` and `conform`."""

import os
import re
import subprocess
import sys

import pytest

import portanet as pn
from portanet.cli import main
from portanet.engines.cpu import CpuEngine


def portanet(*arguments, env=None, cwd=None):
    command = [sys.executable, "-m", "portanet", *arguments]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, check=False)


@pytest.fixture
def no_driver(tmp_path):
    """Variables under which no OpenCL driver is found. An empty package hides the `cpu-driver` extra's."""
    (tmp_path / "vendors").mkdir()
    decoy = tmp_path / "packages" / "intel_opencl_rt-0.dist-info"
    decoy.mkdir(parents=True)
    (decoy / "METADATA").write_text("Name: intel-opencl-rt\nVersion: 0\n")
    env = {name: value for name, value in os.environ.items() if name not in ("OCL_ICD_FILENAMES", "PORTANET_ENGINE")}
    return env | {"OCL_ICD_VENDORS": str(tmp_path / "vendors"), "PYTHONPATH": str(decoy.parent)}


needs_a_loader = pytest.mark.skipif(sys.platform != "linux", reason="only on Linux can the drivers be hidden")


def test_help_loads_no_driver_and_nothing_slow():
    script = "import sys; from portanet.cli import main; main(['--help']); print(*sys.modules)"
    *text, modules = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert [line.split()[0] for line in text[text.index("Commands:") + 1 :]] == [
        "bench", "chat", "check", "conform", "devices", "export", "generate", "predict", "train", "tune",
    ]  # fmt: skip
    assert {"gguf", "ml_dtypes", "pyopencl", "rich", "PIL", "pooch", "pytest"}.isdisjoint(modules.split())


def test_piped_output_is_utf_8_whatever_the_systems_encoding():
    command, western = (
        [sys.executable, "-m", "portanet", "bench", "--list"],
        os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert "ᵀ" in subprocess.check_output(command, env=western).decode()
    assert "'мороз'" in subprocess.run([*command, "мороз"], env=western, capture_output=True).stderr.decode()


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"portanet {pn.__version__}\n"


@pytest.mark.parametrize(("arguments", "offered"), [([], "devices"), (["train"], "mnist")])
def test_without_a_command_the_commands_are_listed(capsys, arguments, offered):
    assert main(arguments) == 2
    assert re.search(rf"^Commands:.*^  {offered} ", capsys.readouterr().err, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fly", "No such command 'fly'.*`portanet --help`"),
        ("devices --all", "No such option.*--all.*`portanet devices --help`"),
        ("predict model.safetensors", "Missing argument 'IMAGE...'"),
        ("conform", "Missing argument 'ENGINE'"),
        ("conform cuda", "no engine named 'cuda'; choose from cpu, opencl"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert re.fullmatch(rf"portanet: error: .*{message}.*\n", err)
    assert not out


def test_devices_lists_each_device_and_marks_the_default(engine, capsys):
    device = pn.asarray(0).device
    assert main(["devices"]) == 0
    rows = [line.split(maxsplit=3) for line in capsys.readouterr().out.splitlines()[1:] if re.match(r"\S+  ", line)]
    assert [name for name, *_ in rows] == [report.name for report in pn.engines.survey()]
    ((name, _, kind, title),) = [row for row in rows if row[1] == "default"]
    assert (name, kind) == (str(device), device.info.kind)
    assert device.info.name in title


def test_devices_explains_a_broken_device_in_one_line(cpu, capsys, monkeypatch):
    broken = pn.engines.DeviceReport("opencl:0", pn.engines.DeviceInfo(name="Old GPU"), "the build failed:\n  no LLVM")
    monkeypatch.setattr(pn.engines, "survey", lambda: [broken])
    assert main(["devices"]) == 0
    assert re.search(r"^opencl:0 +unusable .*Old GPU: the build failed: no LLVM$", capsys.readouterr().out, re.M)


def test_devices_shows_features_and_advice(cpu, capsys, monkeypatch):
    monkeypatch.setattr(CpuEngine, "features", lambda self: {"matrix units": "none", "subgroups": "of 32"})
    monkeypatch.setattr(sys.modules["portanet.cli.devices"], "advice", lambda listed: [f"Not {listed[0].kind}."])
    assert main(["devices"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^cpu:0 .*\n +matrix units: none\n +subgroups: of 32\n", out, re.MULTILINE)
    assert out.endswith("\n\nNot host.\n")


def test_devices_still_lists_when_the_chosen_engine_is_unknown(capsys, monkeypatch):
    monkeypatch.setenv("PORTANET_ENGINE", "cuda")
    assert main(["devices"]) == 2
    out, err = capsys.readouterr()
    assert re.search(r"^cpu:0 +works", out, re.MULTILINE)
    assert "PORTANET_ENGINE=cuda" in err


@needs_a_loader
def test_devices_without_a_driver(no_driver):
    result = portanet("devices", env=no_driver)
    assert result.returncode == 0
    assert re.search(r"^cpu:0 +default", result.stdout, re.MULTILINE)
    assert re.search(r"^opencl +unusable .*no OpenCL driver.*pocl-opencl-icd", result.stdout, re.MULTILINE)


@needs_a_loader
def test_training_on_opencl_without_a_driver(no_driver, tmp_path):
    result = portanet("train", "mnist", "--engine", "opencl", env=no_driver, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"portanet: error: .*no OpenCL driver.*pocl-opencl-icd.*\n", result.stderr)


def test_conform_names_the_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    assert main(["conform", "cpu"]) == 2
    assert re.fullmatch(r"portanet: error: .* needs hypothesis; .*`conformance` extra.*\n", capsys.readouterr().err)


def test_conform_passes_options_to_pytest_and_returns_its_status(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(["conform", "cpu", "-q", "-k", "no_test_has_this_name"]) == pytest.ExitCode.NO_TESTS_COLLECTED
    out, err = capfd.readouterr()
    assert re.search(r"[1-9]\d* deselected", out)
    assert "Checking cpu:0" in err
