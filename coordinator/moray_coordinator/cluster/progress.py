"""Shows what a start is waiting for: as a bar on a terminal, and as log lines otherwise."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import structlog
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

log = structlog.get_logger()


@contextmanager
def startup_progress() -> Iterator[Callable[[str, float | None], None]]:
    """Yields a function that takes the phase, and how much of it is done if that is known."""
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
    )
    display.add_task("starting", total=None)

    def show(phase: str, fraction: float | None) -> None:
        if phase != display.tasks[0].description:
            display.remove_task(display.task_ids[0])
            display.add_task(phase, total=None)
            if not display.live.is_started:
                log.info(phase)
        if fraction is not None:
            display.update(display.task_ids[0], total=1, completed=fraction)

    with display if sys.stderr.isatty() else nullcontext():
        yield show
