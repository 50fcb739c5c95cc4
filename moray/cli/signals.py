"""What Ctrl-C and SIGTERM do to a command."""

import asyncio
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Any, NoReturn

_interruptible: list[asyncio.Task[Any]] = []


async def run_until_signal(command: Coroutine[Any, Any, None]) -> None:
    """The first signal cancels the command, which cleans up. A second one does not wait for that."""
    task = asyncio.create_task(command)
    received: list[int] = []

    def on_signal(number: int) -> None:
        if number == signal.SIGINT and _interruptible:
            _interruptible.pop().cancel()
            return
        if received:
            _exit_now(number)
        received.append(number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    try:
        await task
    except asyncio.CancelledError:
        if not received:
            raise
        _exit_now(received[0])


async def until_ctrl_c(part: Coroutine[Any, Any, None]) -> None:
    """Ctrl-C ends this part alone, and the command goes on."""
    task = asyncio.create_task(part)
    _interruptible.append(task)
    try:
        await task
    except asyncio.CancelledError:
        if _interruptible:  # So it was the command that was cancelled.
            raise
    finally:
        _interruptible.clear()


def _exit_now(signal_number: int) -> NoReturn:
    # A normal exit would wait for threads that cannot be interrupted: a download, or a read of the terminal.
    sys.stdout.flush()
    os._exit(128 + signal_number)
