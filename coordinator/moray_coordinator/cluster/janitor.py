"""A small program that outlives the coordinator, to remove what its private Ray leaves behind.

When the coordinator is killed, the kernel kills Ray's main processes. But Ray's agents, and workers
that are still starting, would retry for a minute, and a rank's compilers would run on. All of them
inherited one variable, which names the private folder, and that is how they are found.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

MARK = "MORAY_PRIVATE_RAY_FOLDER"
_PATIENCE_SECONDS = 10


def _kill_marked(folder: str) -> bool:
    """Whether there were any."""
    mark, found = os.fsencode(f"{MARK}={folder}"), False
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended, or is another user's.
            if mark in (process / "environ").read_bytes().split(b"\0"):
                os.kill(int(process.name), signal.SIGKILL)
                found = True
    return found


def main(folder: str) -> None:
    sys.stdin.read()  # Returns when the coordinator closes the pipe, or dies.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _kill_marked(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
