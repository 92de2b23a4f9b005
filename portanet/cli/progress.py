"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, total: int, *, hidden: bool = False) -> Iterator[Callable[[int, float | None], None]]:
    """Show a bar if standard error is a terminal, and yield a function that takes the count so far and the loss."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        TextColumn("{task.fields[note]}"),
        console=console,
        disable=hidden or not console.is_terminal,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,  # drawing takes the interpreter away from the thread that feeds the device
    ) as progress:
        task = progress.add_task(label, total=total, note="")
        yield lambda done, loss: progress.update(task, completed=done, note="" if loss is None else f"loss {loss:.4f}")


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Yield a function that says what is going on, if standard error is a terminal. No thread draws it meanwhile."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda doing: None
        return
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as line:
        yield lambda doing: line.update(Text(doing), refresh=True)
