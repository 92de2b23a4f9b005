"""What is particular to this engine. `portanet conform c` checks every op on it."""

import ast
import gc
import json
import os
import shlex
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import portanet as pn
import portanet_c
from portanet_c.engine import CEngine
from portanet_c.product import Tiling
from portanet_c.schedule import CSchedule
from portanet_c.toolchain import Toolchain

CC = os.environ.get("CC") or "cc"
# Large enough to be shared between threads.
WORK = """
    import portanet as pn

    def work():
        x = pn.ones((300, 300))
        assert (x @ x).sum().item() == 300**3

    work()
    print(pn.ones(1).device.info.name)
"""


@pytest.fixture(autouse=True)
def on_c():
    with pn.use_engine("c"):
        yield


def python(*arguments, **variables):
    environment = os.environ | {"PORTANET_ENGINE": "c"} | {name: str(value) for name, value in variables.items()}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)


def output_of(script, **variables):
    done = python("-c", textwrap.dedent(script), **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compiler_that(folder, first_does):
    (script := folder / "compiler.sh").write_text(f'{first_does}\nexec {CC} "$@"\n')
    return shlex.join(["sh", str(script)])


def integers(*shape):
    """Their products and sums are exact."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def test_use_engine_selects_it():
    x = pn.arange(4) * 2
    assert (str(x.device), x.tolist()) == ("c:0", [0, 2, 4, 6])


def test_it_trains_mnist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["-m", "portanet", "train", "mnist", "--engine", "c", "--epochs", "2", "--json"]
    done = python(*command, PORTANET_ENGINE="cpu", PORTANET_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["engine"] == "c"
    assert result["accuracy"] > 0.88


def test_it_imports_only_public_names():
    sources = [ast.parse(path.read_text()) for path in Path(portanet_c.__file__).parent.glob("*.py")]
    imports = [node for source in sources for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    used = {(each.module, name.name) for each in imports for name in each.names if each.module.startswith("portanet.")}
    assert {module for module, _ in used} == {"portanet.engines", "portanet.engines.codegen", "portanet.errors"}
    assert [name for module, name in used if name not in import_module(module).__all__] == []


@pytest.mark.parametrize("macro", ["__AVX512F__", "__AVX__", "__aarch64__", "another"])
def test_every_processors_tiling_multiplies(macro, monkeypatch):
    """The compiler makes vectors of any width, so all can be run here. Three threads make the blocks ragged."""
    tiling = Tiling.for_processor({macro: "1"})
    monkeypatch.setattr(Tiling, "for_processor", lambda macros: tiling)
    monkeypatch.setattr("portanet_c.engine.CSchedule", lambda _, tiling: CSchedule(3, tiling))
    pn.engines.register(name := f"c-{macro}", CEngine)
    for rows, depth, columns in [(2, 1, 2), (13, 257, 33), (300, 530, 290), (2, 600, 1500)]:
        a, b = integers(2, rows, depth), integers(depth, columns)
        for flip in (False, True):
            x, y = (
                pn.asarray(each.mT.copy(), device=name).mT if flip else pn.asarray(each, device=name) for each in (a, b)
            )
            assert_array_equal((x @ y).numpy(), a @ b)


def test_a_product_and_its_epilogue_are_one_kernel():
    a, b, bias = integers(300, 70), integers(70, 530), integers(530)
    layer, operands = pn.jit(lambda a, b, bias: pn.maximum(a @ b + bias, 0)), list(map(pn.asarray, (a, b, bias)))
    with pn.profile() as profile:
        result = layer(*operands)
    assert [kernel.name for kernel in profile.kernels] == ["matmul_add_maximum"]
    assert_array_equal(result.numpy(), np.maximum(a @ b + bias, 0))


@pytest.mark.parametrize("dtype", [pn.float16, pn.bfloat16], ids=str)
def test_every_half_converts_exactly_and_every_tie_rounds_to_even(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = (wide[:-1].astype(np.float64) / 2 + wide[1:] / 2).astype(np.float32)
        given = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        expected = given.astype(dtype.numpy).astype(np.float32)
    assert_array_equal(pn.asarray(halves).astype(pn.float32).numpy(), wide)
    assert_array_equal(pn.asarray(given).astype(dtype).numpy(), expected)


def test_python_threads_each_get_their_own_result():
    def work(number):
        x = pn.full((200, 200), float(number), device="c")
        return {value for _ in range(20) for value in np.unique((x @ x).numpy())}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [{0}, {200}, {800}, {1800}]


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    forking = """
    import os, signal
    if not (child := os.fork()):
        signal.alarm(120)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    """
    output_of(WORK + forking, OMP_NUM_THREADS=2)


def test_a_compiler_without_openmp_gives_one_thread(tmp_path):
    refusing = compiler_that(tmp_path, 'case " $* " in *" -fopenmp "*) exit 1;; esac')
    assert output_of(WORK, CC=refusing, OMP_NUM_THREADS=2).endswith(", 1 thread\n")


def test_libraries_are_cached_and_a_damaged_one_is_built_again(tmp_path, monkeypatch):
    log = tmp_path / "log"
    monkeypatch.setenv("CC", compiler_that(tmp_path, f'echo "$*" >> {shlex.quote(str(log))}'))
    monkeypatch.setenv("PORTANET_CACHE_DIR", str(tmp_path / "cache"))

    def builds_so_far():
        library = Toolchain().library("int answer(void) { return 42; }")
        assert library.answer() == 42
        return log.read_text().count("-shared")

    assert (builds_so_far(), builds_so_far()) == (1, 1)
    (entry,) = (tmp_path / "cache" / "kernels" / "c").iterdir()
    entry.write_bytes(entry.read_bytes()[:500])
    assert (builds_so_far(), builds_so_far()) == (2, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_dropped_library_is_unloaded():
    library = Toolchain().library("int unused;")
    assert library._name in Path("/proc/self/maps").read_text()
    path = library._name
    del library
    gc.collect()
    assert path not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(("compiler", "reason"), [("absent-cc", "cannot be run"), ("false", "does not work")])
def test_without_a_compiler_it_says_how_to_get_one(compiler, reason, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    pn.engines.register(name := f"c-{compiler}", CEngine)
    with pytest.raises(pn.PortanetError, match=f"{compiler} {reason}.*install GCC or Clang"):
        pn.use_engine(name)
