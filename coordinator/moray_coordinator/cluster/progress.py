"""Shows what a start is waiting for: as a bar on a terminal, and as log lines otherwise."""

import sys

import structlog
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

log = structlog.get_logger()


class StartupProgress:
    def __init__(self) -> None:
        self._phase = "starting"
        self._display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=False,
        )
        self._bar = self._display.add_task(self._phase, total=None)

    def __enter__(self) -> "StartupProgress":
        if sys.stderr.isatty():
            self._display.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._display.live.is_started:
            self._display.stop()

    def show(self, phase: str, fraction: float | None) -> None:
        if phase != self._phase:
            self._phase = phase
            self._display.remove_task(self._bar)
            self._bar = self._display.add_task(phase, total=None)
            if not self._display.live.is_started:
                log.info(phase)
        if fraction is not None:
            self._display.update(self._bar, total=1, completed=fraction)
