"""What every `train` command does around its trainer: all the printing, and all the saving."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

import click

import portanet as pn
from portanet.cli.destination import require_empty, require_writable, unused_path
from portanet.cli.engine import default_device, engine_option, running_on, title
from portanet.cli.options import PATH, positive_option
from portanet.cli.output import say, say_json
from portanet.cli.plot import require_plottable, save_plot
from portanet.cli.progress import progress_bar
from portanet.cli.stopping import stop_requests
from portanet.core.precision import PRESETS
from portanet.errors import FileAccessError
from portanet.training import checkpoints
from portanet.training.trainer import DivergedError, Trainer

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = [
    click.option("--seed", type=int, default=0, metavar="N", help="Decides the initial weights and the data's order."),
    click.option("--precision", type=click.Choice(list(PRESETS)), default="f32", help="The float types."),
    engine_option,
    click.option(
        "--out",
        type=PATH,
        metavar="FILE",
        help="Where to save, as training goes and when it is stopped.  [default: a free name, and only at the end]",
    ),
    click.option("--resume", is_flag=True, help="Go on from the checkpoint at --out, if there is one."),
    positive_option("--save-every", default=60, metavar="SECONDS", help="Save this often, and after each report."),
    click.option("--plot", type=PATH, metavar="FILE", help="Draw the training curves, as PNG, JPEG, SVG or PDF."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and all else to standard error."),
]


def run_options(command: F) -> F:
    """Give a command the options that make a `Run`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass
class Run:
    """A command enters `started`, builds a trainer, and hands it to `train`. Only rank 0 prints and saves."""

    seed: int
    precision: str
    engine: str | None
    out: Path | None
    resume: bool
    save_every: float
    plot: Path | None
    as_json: bool
    job: pn.distributed.Job = field(default_factory=pn.distributed.init)
    _command: str = field(default_factory=lambda: str(click.get_current_context().command.name))
    _settings: checkpoints.Settings = field(default_factory=dict)
    _saved_step: int | None = None
    _saved_at: float = 0.0

    @contextmanager
    def started(self, *inputs: Path | str | None) -> Iterator[None]:
        """Find what mistakes can be found before any work, then choose the engine and seed the random streams.

        `inputs` are what the command reads, which it must not write over.
        """
        if self.job.rank == 0:
            self._check_files([each for each in inputs if each])
        self.job.gather(None)  # a barrier: the other ranks wait for rank 0's checks
        with running_on(self.engine) as device:
            if self.precision == "f64" and not device.info.float64:
                raise click.ClickException(f"{device}, {title(device.info)}, has no float64; use --precision f32")
            pn.manual_seed(self.seed)
            yield

    def train(self, trainer: Trainer, settings: checkpoints.Settings, *, data: str, model: str) -> dict[str, Any]:
        """Train to the end and save. Returns the part of the result that all commands share.

        `settings` are the command's options that a resumed run must repeat. `data` and `model` are for the report.
        """
        self._settings = {"command": self._kind, **settings, "--seed": self.seed, "--precision": self.precision}
        if self.resume and self.out and self.out.exists():
            checkpoints.resume(trainer, self._settings, self.out)
            self._saved_step = trainer.step
        self._require_same_start(trainer)
        device = default_device()
        for rank, each in enumerate(self.job.gather(f"{device}, {title(device.info)}")):
            self._say(f"Device: {each}" + (f", for rank {rank}" if self.job.size > 1 else ""))
        self._say(f"Data:   {data}")
        self._say(f"Model:  {model}, {_parameters(trainer)}, {self.precision}")
        if self.resume:
            found = _step_of(trainer.step, trainer.steps) if self._saved_step is not None else "no file yet"
            self._say(f"Resume: {self.out}, {found}")

        started = self._saved_at = perf_counter()
        try:
            self._train_rounds(trainer)
        except (DivergedError, FileAccessError) as error:
            if self._saved_step is None:
                raise
            raise type(error)(f"{error}. {self.out} keeps the checkpoint of step {self._saved_step:,}") from None
        seconds = perf_counter() - started
        assert self.out
        self._say(f"Saved the model as {self.out}")
        if self.plot and self.job.rank == 0:
            save_plot(trainer, f"{model}, {self.precision}", self.plot)
            self._say(f"Saved the plot as {self.plot}")
        return {
            "engine": str(device).partition(":")[0],
            "device": device.info.name,
            "ranks": self.job.size,
            "train_examples": trainer.loader.examples,
            "loss": trainer.round_loss(),
            "accuracy": trainer.scores[-1].accuracy,
            "seconds": round(seconds, 3),
            "out": str(self.out),
        }

    def print_result(self, result: Mapping[str, Any]) -> None:
        if self.as_json and self.job.rank == 0:
            say_json(result)

    @property
    def _kind(self) -> str:
        """The commands that may resume or replace one another's files."""
        return "train mnist or train images" if self._command in ("mnist", "images") else f"train {self._command}"

    def _check_files(self, inputs: list[Path | str]) -> None:
        if self.resume and not self.out:
            raise click.UsageError("--resume needs --out, to name the checkpoint.")
        require_writable(self.out or unused_path(self._command), "the model", "--out")
        if self.plot:
            if self.out and os.path.realpath(self.out) == os.path.realpath(self.plot):
                raise click.UsageError("Give --out and --plot different files.")
            require_plottable(self.plot)
        if self.out and self.out.exists():
            self._require_replaceable(self.out, inputs)

    def _require_replaceable(self, out: Path, inputs: list[Path | str]) -> None:
        progress = checkpoints.progress(out)
        target = Path(os.path.realpath(out))
        folders = {*target.parents, *Path(os.path.realpath(out.parent), out.name).parents}  # it may be a link
        for each in inputs:
            read = Path(os.path.realpath(each))
            if read == target:
                raise click.UsageError(f"--out would replace {each}, which this run reads; name another file.")
            if read in folders and not progress:  # an earlier run's file is no part of a dataset or a base model
                raise click.UsageError(
                    f"--out would replace {out}, and this run reads the folder {each}; name another file."
                )
        if self.resume:  # resuming refuses any file but this run's checkpoint
            return
        if progress is None or progress.command != self._kind:
            holder = f"holds a model from {progress.command}" if progress else "no `portanet train` command saved"
            require_empty(out, holder, "--out")
        elif progress.step < progress.steps:
            raise click.ClickException(
                f"{out} holds a run that stopped at {_step_of(progress.step, progress.steps)}; add --resume to go on, "
                "or delete it to start again"
            )

    def _require_same_start(self, trainer: Trainer) -> None:
        """Each rank read the files for itself, and another host may have different ones."""
        first, *others = self.job.gather({**self._settings, "the checkpoint": (trainer.step, self.out is None)})
        for rank, other in enumerate(others, 1):
            if names := [name for name in first | other if first.get(name) != other.get(name)]:
                raise click.ClickException(
                    f"ranks 0 and {rank} differ in {' and '.join(names)}; give every host the same command and files"
                )

    def _train_rounds(self, trainer: Trainer) -> None:
        with stop_requests(enabled=self.out is not None or self.job.size > 1) as signals:
            if not trainer.counts_epochs and not trainer.scores:
                self._say(f"{_label(trainer, 0)}  validation loss {trainer.score().loss:.4f}")
            while trainer.step < trainer.steps:
                self._train_round(trainer, signals)
                if trainer.step == trainer.steps:
                    # A name is chosen only now, as another run may have taken one meanwhile.
                    self.out = self.out or unused_path(self._command)
                    self._save(trainer)
                else:
                    self._pause(trainer, signals, is_scored=True)

    def _train_round(self, trainer: Trainer, signals: list[int]) -> None:
        start, end, started = trainer.step - trainer.step % trainer.round_length, trainer.round_end(), perf_counter()
        label = _label(trainer, end)
        with progress_bar(label, end - start, hidden=self.job.rank != 0) as show:

            def between_steps() -> None:
                show(trainer.step - start, trainer.readings[-1].loss if trainer.readings else None)
                self._pause(trainer, signals, is_scored=False)

            score = trainer.train_round(between_steps)
            show(end - start, trainer.round_loss())
        held_out = (
            f"test accuracy {score.accuracy:.2%}" if trainer.counts_epochs else f"validation loss {score.loss:.4f}"
        )
        self._say(f"{label}  loss {trainer.round_loss():.4f}  {held_out}  {perf_counter() - started:.1f} s")

    def _pause(self, trainer: Trainer, signals: list[int], *, is_scored: bool) -> None:
        """Between two steps: save a checkpoint if one is due, and stop if a signal asked for that."""
        request = signals[0] if signals else 0, perf_counter() - self._saved_at >= self.save_every
        stop, is_due = map(max, zip(*self.job.gather(request), strict=True))  # a signal may reach one rank only
        if self.out and (stop or is_due or is_scored):
            if not is_scored:
                trainer.require_sound()
            self._save(trainer)
        if stop:
            outcome = f" and saved {self.out}; add --resume to go on" if self.out else ""
            self._say(f"portanet: stopped at {_step_of(trainer.step, trainer.steps)}{outcome}", err=True)
            raise click.exceptions.Exit(128 + stop)  # as shells report a signal

    def _save(self, trainer: Trainer) -> None:
        assert self.out
        if self.job.rank == 0:
            checkpoints.save(trainer, self._settings, self.out)
        self._saved_step, self._saved_at = trainer.step, perf_counter()

    def _say(self, line: str, *, err: bool = False) -> None:
        if self.job.rank == 0:
            say(line, err=err or self.as_json)


def _step_of(step: int, steps: int) -> str:
    return f"step {step:,} of {steps:,}"


def _label(trainer: Trainer, step: int) -> str:
    unit, length = ("Epoch", trainer.round_length) if trainer.counts_epochs else ("Step", 1)
    last = trainer.steps // length
    return f"{unit} {step // length:>{len(str(last))}}/{last}"


def _parameters(trainer: Trainer) -> str:
    parameters = list(trainer.model.parameters())
    total, trained = sum(each.size for each in parameters), sum(each.size for each in parameters if each.requires_grad)
    total += sum(prod(each.shape) for each in trainer.model.modules() if isinstance(each, pn.nn.QuantizedWeight))
    return f"{total:,} parameters" + (f" ({trained:,} trained)" if trained < total else "")
