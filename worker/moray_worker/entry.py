"""A rank's entry point: the plain class that the coordinator wraps as a Ray actor.

    ranks = [Rank(settings, index) for index in range(settings.tensor_parallel_size)]  # a process each
    # Poll status() until each has a card. A download may take any time, and a join may not.
    rendezvous = ranks[0].open_rendezvous()
    for rank in ranks:
        rank.start(rendezvous)
    # Poll status() until all are ready or one has an error, then connect to rank 0's address.

Every method returns at once. Importing this module loads no torch.
"""

import ctypes
import gc
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import structlog

from moray_worker.contract.errors import StartupError, with_full_disks
from moray_worker.contract.logs import configure_logging
from moray_worker.contract.settings import EngineSettings
from moray_worker.contract.status import Listeners, RankStatus, Rendezvous, Reporter

log = structlog.get_logger()


class Rank:
    def __init__(
        self,
        settings: EngineSettings,
        index: int,
        *,
        host: str = "127.0.0.1",
        fingerprint: str | None = None,
        log_level: str = "info",
        readable_logs: bool | None = None,
    ) -> None:
        """`host` is the address to listen on. The model's files must have the `fingerprint`, if given.

        A rank uses the first GPU that its process can see.
        """
        configure_logging(log_level, readable_logs)
        self._host = host
        self._meeting: Future[tuple[Rendezvous, Listeners | None]] = Future()
        self._listeners: Listeners | None = None
        self._reporter = Reporter()
        self._error: Exception | None = None
        threading.Thread(target=_die_with_parent, args=(os.getppid(),), name="parent", daemon=True).start()
        arguments = settings, index, fingerprint
        threading.Thread(target=self._run, args=arguments, name="engine", daemon=True).start()

    def open_rendezvous(self, secret: str = "", store_file: str | None = None) -> Rendezvous:
        """Binds rank 0's ports and keeps them, so that no other process can take them meanwhile."""
        store, plans = (socket.create_server((self._host, 0)) for _ in range(2))
        self._listeners = store, plans
        return Rendezvous(self._host, store.getsockname()[1], plans.getsockname()[1], secret, store_file)

    def start(self, rendezvous: Rendezvous) -> None:
        self._meeting.set_result((rendezvous, self._listeners))

    def status(self) -> RankStatus:
        return self._reporter.status

    def _run(self, settings: EngineSettings, index: int, fingerprint: str | None) -> None:
        structlog.contextvars.bind_contextvars(rank=index)
        # Read when torch loads. By default its CPU threads spin for milliseconds while they wait for each
        # other, which makes a step many times slower once other processes want the same cores.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
        if settings.device == "cuda":
            threading.Thread(target=_open_gpu, name="driver", daemon=True).start()
        try:
            with _kept_from_collection():
                from moray_worker.service.rank import run_rank

            run_rank(settings, index, self._host, fingerprint, self._meeting, self._reporter)
        except Exception as error:
            # Holding the error keeps this rank's connections open. Otherwise the other ranks would fail
            # too, and their "connection closed" could be reported instead of the cause.
            self._error = error
            cause = str(error)
            if not isinstance(error, StartupError):
                log.exception("rank failed")
                cause = f"rank {index} failed: {type(error).__name__}: {cause}"
            self._reporter.fail(with_full_disks(cause))


def _open_gpu() -> None:
    """Starts the driver and makes its context while torch is imported. Torch reports any fault later."""
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


@contextmanager
def _kept_from_collection() -> Iterator[None]:
    """Torch's modules are never garbage, and every collection during a start would walk them all."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _die_with_parent(parent: int) -> None:
    # Polled, because the kernel's parent-death signal also fires when the spawning *thread* exits.
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)
