"""Plugins as pip leaves them: working, broken, and with known failures. `make test-plugins` tests those in plugins/."""

import os
import re
import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import portanet as pn
from portanet.cli.devices import devices
from portanet.engines import MatmulSpec, host_view, plugins, registry
from portanet.engines.cpu import CpuEngine
from portanet.engines.cpu.kernels import build
from portanet.errors import EngineError


def offering(engines, definitions=""):
    head = "import portanet as pn\nfrom portanet.engines.cpu import CpuEngine\n"
    return f"{head}{textwrap.dedent(definitions)}\n@pn.hookimpl\ndef portanet_engines():\n    return {{{engines}}}\n"


@pytest.fixture
def install(fresh, tmp_path, monkeypatch):
    """Installs the distributions plugin-0, plugin-1 and so on, each with one entry point, and hides any real plugin."""
    modules, found = [], plugins._entry_points
    monkeypatch.setattr(
        plugins, "_entry_points", lambda: [each for each in found() if re.fullmatch(r"portanet|plugin.\d+", each[0])]
    )

    def install_plugin(name, source, entry="[portanet]\n{name} = {module}\n"):
        modules.append(module := f"plugin_{len(modules)}")
        (tmp_path / f"{module}.py").write_text(source)
        (info := tmp_path / f"{module}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(entry.format(name=name, module=module))
        monkeypatch.syspath_prepend(tmp_path)  # again and again, so each is found several times

    yield install_plugin
    for module in modules:
        sys.modules.pop(module, None)


def listing():
    """The rest of each row of `portanet devices`, by name. Trying OpenCL's devices would only take time."""
    del registry._factories()["opencl"]
    result = CliRunner().invoke(devices)
    assert result.exit_code == 0
    return dict(line.split(maxsplit=1) for line in result.output.splitlines()[1:])


def test_a_plugin_is_used_by_name_and_its_other_factories_wait(install, capsys):
    install("mine", offering("'Mine': CpuEngine, 'other': lambda: print('called')"))
    x = pn.ones(2, device="mine") * 2
    assert (str(x.device), x.tolist()) == ("mine:0", [2, 2])
    assert capsys.readouterr().out == ""


LACKING = "class Bad(pn.engines.ComputeEngine):\n    describe = allocate = upload = download = compile = None\n"
SUBCLASS = "class Bad(CpuEngine):\n    "
BROKEN = {
    "import": ("import a_missing_driver", "plugin-0 did not load: No module named 'a_missing_driver'.*pip uninstall"),
    "syntax": ("def broken(", "did not load: .* never closed"),
    "exit": ("raise SystemExit('no licence')", "no licence"),
    "no hook": ("", "has no @hookimpl portanet_engines"),
    "unmarked hook": (offering("").replace("@pn.hookimpl", ""), "has no @hookimpl portanet_engines"),
    "misspelt hook": (offering("").replace("_engines", "_engine"), "'portanet_engine': the hook is named"),
    "failing hook": (offering("'bad': Absent"), "name 'Absent' is not defined"),
    "taken name": (offering("'CPU': CpuEngine"), "'CPU' is already taken"),
    "impossible name": (offering("'bad:0': CpuEngine"), "'bad:0' cannot name an engine"),
    "no factory": (offering("'bad': CpuEngine()"), "is a CpuEngine, not a class or a function"),
    "failing factory": (offering("'bad': lambda: 1 / 0"), "division by zero"),
    "exiting factory": (offering("'bad': lambda: sys.exit('no card')", "import sys"), "no card"),
    "no engine": (offering("'bad': object"), "gave 'object', not a pn.engines.ComputeEngine"),
    "missing method": (offering("'bad': Bad", LACKING), "Bad lacks synchronize"),
    "missing method, made by a function": (offering("'bad': lambda: Bad()", LACKING), "abstract.*synchronize"),
    "no description": (offering("'bad': Bad", SUBCLASS + "def describe(self): pass"), "must return a .*DeviceInfo"),
    "version": (offering("'bad': lambda: [Bad()]", SUBCLASS + "interface_version = 99"), "version 99 of the engine"),
    "version with other methods": (offering("'bad': Bad", LACKING + "    interface_version = 2"), "version 2 of the"),
    "no kernels": (offering("'bad': Bad", SUBCLASS + "def compile(self, specs): raise OSError('hot')"), "hot"),
}


@pytest.mark.parametrize(("source", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_breaks_only_itself(install, source, reason):
    install("bad", source)
    install("good", offering("'good': CpuEngine"))
    with pytest.raises(EngineError, match=reason):
        pn.use_engine("bad")
    rows = listing()
    assert re.match(f"unusable.*{reason}", rows.get("bad") or rows["bad:0"])
    assert pn.engines.available() == ["cpu", "cpu:0", "good", "good:0"]
    assert [pn.asarray(1, device=name).item() for name in ("cpu", "good")] == [1, 1]


@pytest.mark.parametrize(
    ("entry", "name"), [("[portanet]\nbad = not a module!\n", "bad"), ("[portanet]\nbad\n", "plugin-0")]
)
def test_a_malformed_entry_point_breaks_only_itself(install, entry, name):
    install("bad", "", entry)
    install("stranger", "", "[console_scripts]\nmalformed too\n")
    rows = listing()
    assert list(rows) == ["cpu:0", name]
    assert re.match("unusable.*the plugin plugin-0 did not load", rows[name])


def test_a_broken_plugin_does_not_take_a_working_engines_name(install):
    install("fast", "raise ImportError('first')")
    install("fast", "raise ImportError('second')")
    install("cpu", offering("'cpu': lambda: 1 / 0"))
    install("newer", offering("'fast': CpuEngine"))
    assert [pn.asarray(1, device=name).item() for name in ("cpu", "fast")] == [1, 1]
    rows = listing()
    assert "first" in rows["fast-broken"]
    assert "second" in rows["fast-broken-2"]
    assert "'cpu' is already taken" in rows["cpu-broken"]


def test_a_script_registers_an_engine(fresh):
    pn.engines.register("Mine", CpuEngine)
    assert str((pn.ones(1, device="mine") + 1).device) == "mine:0"
    for name, factory, message in [("cpu", CpuEngine, "already taken"), ("other", CpuEngine(), "not a class")]:
        with pytest.raises(EngineError, match=f"register: .*{message}"):
            pn.engines.register(name, factory)


def test_a_plain_product_gets_its_epilogue(fresh, run):
    class Blas(CpuEngine):
        def compile(self, specs):
            return [self.product(spec) if isinstance(spec, MatmulSpec) else build(spec) for spec in specs]

        def product(self, spec):
            def multiply(a, b, out):
                a = host_view(replace(spec.a, slot=0), (1, 2, 1), [a])
                b = host_view(replace(spec.b, slot=0), (1, 1, 2), [b])
                out[0].view(np.float32)[:4] = (a.astype(np.float32) @ b).ravel()

            return pn.engines.with_epilogue(self, spec, multiply)

    pn.engines.register("blas", Blas)
    x = pn.asarray([[9], [1], [2]], dtype=pn.float16, device="blas")[1:]
    assert run(lambda x: x @ x.T - x)(x).tolist() == [[0, 1], [0, 2]]


# Known failures

NO_CUBE_ROOT = """
    class Flawed(CpuEngine):
        def compile(self, specs):
            if any("cbrt" in spec.name for spec in specs):
                raise NotImplementedError
            return super().compile(specs)

        def known_failures(self):
            return self.listed

    def listing(listed):
        return type("Listing", (Flawed,), {"listed": listed})
"""
LISTS = {
    "true-list": {"test_values[cb*]": "no cube root yet"},
    "empty": {},
    "mended": {"test_values[cbrt]": "no cube root yet", "test_values[sqrt]": "no square root yet"},
    "stale": {"test_values[cbrt]": "no cube root yet", "test_values[cube_root]": "a misspelling"},
    "silent": {"test_values[cbrt]": ""},
}


@pytest.mark.long
def test_known_failures_are_strict(install, tmp_path):
    install("flawed", offering(", ".join(f"{name!r}: listing({each})" for name, each in LISTS.items()), NO_CUBE_ROOT))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    def conform(*engines):
        chosen = "test_values and (cbrt or sqrt and not rsqrt) or test_each_has_a_reason"
        command = [sys.executable, "-m", "pytest", "--pyargs", "portanet.conformance", "-k", chosen, "--tb=line"]
        command += [f"--engine={name}" for name in engines]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    excused = conform("true-list")
    assert excused.returncode == 0, excused.stdout
    assert re.search(r"skipped +known\n(.*\n)+all +2 +0 +0 +1\n1 known to fail: no cube root yet\n", excused.stdout)

    refused = conform("empty", "mended", "stale", "silent")
    assert refused.returncode == 1
    assert set(re.findall(r"^FAILED \S*::(\S+)", refused.stdout, re.MULTILINE)) == {
        "test_values[empty-cbrt]",
        "test_values[mended-sqrt]",
        "test_each_has_a_reason_and_names_a_test[stale]",
        "test_each_has_a_reason_and_names_a_test[silent]",
    }
    assert "1 passed, so must leave known_failures(): no square root yet" in refused.stdout
