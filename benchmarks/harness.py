"""Times rivals side by side.

Each runs in a process of its own, so that no one's idle threads spin on another's cores.
"""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from rich.console import Console
from rich.table import Table

import portanet as pn

# Makes a workload, and checks its result. Calling the workload does the work once and waits for it.
Setup = Callable[[], Callable[[], Any]]

ROUNDS = 41
SECONDS_A_ROUND = 0.15
PAUSE = 0.2  # long enough for the last rival's threads to fall asleep


def opencl_devices() -> dict[str, str]:
    """Each working OpenCL device that is not a simulator, by a label for tables."""
    return {
        f"portanet, {report.info.platform}": report.name
        for report in pn.engines.survey()
        if report.name.startswith("opencl:") and report.info and not report.problem and report.info.kind != "simulator"
    }


def race(rivals: Mapping[str, Setup]) -> dict[str, list[float]]:
    """Each rival's median seconds a call, for each round. They take turns, so a slow moment falls on all of them."""
    for handicap in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(handicap, None)
    context = multiprocessing.get_context("spawn")
    pipes, workers = {}, []
    for name, setup in rivals.items():
        pipes[name], theirs = context.Pipe()
        workers.append(context.Process(target=_serve, args=(setup, theirs), daemon=True))
        workers[-1].start()
        theirs.close()
        pipes[name].recv()
    rounds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(ROUNDS):
        for name, pipe in pipes.items():
            time.sleep(PAUSE)
            pipe.send(True)
            rounds[name].append(pipe.recv())
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(False)
        worker.join()
    return rounds


def report(title: str, rounds: Mapping[str, list[float]], operations: float | None = None) -> None:
    """Print medians, their quartiles over the rounds, and speed as a multiple of the first rival's.

    The speed is the median of each round's own ratio, since a shared machine drifts more than the rivals differ.
    """
    table = Table("", "ms", "quartiles", *(["GFLOP/s"] if operations else []), "speed", title=title)
    baseline = next(iter(rounds.values()))
    for name, times in rounds.items():
        low, median, high = statistics.quantiles(times)
        speed = statistics.median(theirs / ours for theirs, ours in zip(baseline, times, strict=True))
        rate = [f"{operations / median / 1e9:.0f}"] if operations else []
        spread = f"{1e3 * low:.2f}–{1e3 * high:.2f}"
        table.add_row(name, f"{1e3 * median:.2f}", spread, *rate, f"{speed:.2f}×")
    Console(width=120).print(table)


def _serve(setup: Setup, pipe: Connection) -> None:
    work = setup()
    pipe.send(_median_seconds(work))  # a warm-up
    while pipe.recv():
        pipe.send(_median_seconds(work))


def _median_seconds(work: Callable[[], Any]) -> float:
    times: list[float] = []
    while sum(times) < SECONDS_A_ROUND or len(times) < 3:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
