"""The error that stops a start."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_FULL_BYTES = 2**20


class StartupError(Exception):
    """Moray cannot start. The message is one line that names the cause, shown to the user as it is."""


class TooLittleMemory(StartupError):
    """The start adds to it how the memory was to be divided."""


@contextmanager
def as_startup_error(*kinds: type[Exception], saying: str = "") -> Iterator[None]:
    """Errors of these kinds keep their own words, which follow `saying` and a colon."""
    try:
        yield
    except kinds as error:
        raise StartupError(f"{saying}: {error}" if saying else str(error)) from None


def with_full_disks(cause: str, *folders: str) -> str:
    """On a full disk, other programs fail in ways that do not say so."""
    for folder in (*folders, os.environ.get("TMPDIR", "/tmp"), os.path.expanduser("~")):
        with suppress(OSError):
            disk = shutil.disk_usage(folder)
            if disk.free < _FULL_BYTES < disk.total and os.access(folder, os.W_OK):
                return f"the disk that holds {folder} is full, and {cause}"
    return cause
