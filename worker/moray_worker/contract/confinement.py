"""Runs native code on a client's input in a process of its own, where a crash or a runaway harms no other.

A fork server loads what the work needs, once. Each job is a fork of it that speaks over one socket, within
limits on its CPU time and memory, and that ends when the socket is closed.
"""

import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HEADER = struct.Struct("<BQI")  # A frame's kind, its subject, and the length of its payload.
TOO_DEAR = "it is too deep, or takes too much time or memory"  # Said of an input whose job died.

_HANDOVER_SECONDS = 5


class Frame(NamedTuple):
    kind: int
    subject: int = 0
    payload: bytes = b""

    def encode(self) -> bytes:
        return HEADER.pack(self.kind, self.subject, len(self.payload)) + self.payload


class ForkServer:
    """Runs `python -m module`, which calls `serve_forks`. It ends with this object, or with this process."""

    def __init__(self, module: str, setup: bytes = b"") -> None:
        """The module finds `setup` on its standard input."""
        self._module = module
        self._setup = setup
        self._start()

    def fork(self) -> socket.socket:
        """The socket of a new job. It reads as closed once the job has died."""
        if self._process.poll() is not None:
            self._stop()
            self._start()
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        ours.setblocking(False)
        return ours

    @property
    def is_serving(self) -> bool:
        """It has started, and lives. Only then can a job's death be the fault of its input."""
        poller = select.poll()
        poller.register(self._control, select.POLLIN)
        return [events for _, events in poller.poll(0)] == [select.POLLIN]

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        self._control.settimeout(_HANDOVER_SECONDS)
        with theirs, tempfile.TemporaryFile() as setup:
            setup.write(self._setup)
            setup.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module, str(theirs.fileno())],
                stdin=setup,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
                start_new_session=True,  # Ctrl-C starts a drain, during which jobs must go on.
            )
        self._stop = weakref.finalize(self, _stop, self._control, self._process)


def _stop(control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    control.close()
    process.kill()
    process.wait()


class Job:
    """A fork's own side. Passing either limit ends the process."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        # Native code cannot be asked to stop, so another thread waits for the caller to leave.
        threading.Thread(target=self._exit_on_hangup, daemon=True).start()
        self._memory_at_start = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # A panic would quote the client's text.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # A host short of memory ends jobs first.

    def limit_seconds(self, seconds: float) -> None:
        """Of CPU time from now on, so that a busy machine refuses nothing that an idle one takes."""
        signal.setitimer(signal.ITIMER_PROF, seconds)

    def limit_memory(self, more_bytes: int) -> None:
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        with suppress(ValueError):  # The host's own limit is lower.
            resource.setrlimit(resource.RLIMIT_DATA, (self._memory_at_start + more_bytes, ceiling))

    def frames(self) -> Iterator[Frame]:
        stream = self._connection.makefile("rb")
        while header := stream.read(HEADER.size):
            kind, subject, length = HEADER.unpack(header)
            yield Frame(kind, subject, stream.read(length))

    def send(self, frame: Frame) -> None:
        self._connection.sendall(frame.encode())

    def _exit_on_hangup(self) -> None:
        poller = select.poll()
        poller.register(self._connection, select.POLLHUP)
        poller.poll()
        os._exit(0)


def serve_forks(work: Callable[[Job], None]) -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    signal.signal(signal.SIGCHLD, _reap)
    control.shutdown(socket.SHUT_WR)  # `is_serving` sees this as readable, and a death as a hang-up.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    work(Job(connection))
                finally:
                    os._exit(0)


def _reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
