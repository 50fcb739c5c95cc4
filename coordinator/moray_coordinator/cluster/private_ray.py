"""A Ray of Moray's own, which talks to loopback only and is gone when Moray is."""

import asyncio
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from moray_coordinator.cluster import janitor
from moray_worker.errors import StartupError

# A Unix socket's path may have 107 bytes, and Moray and Ray add about 85 to the temporary folder's.
_LONGEST_TEMPORARY_FOLDER = 20
_OBJECT_STORE_BYTES = 80 * 2**20  # About the least that Ray accepts. Moray stores nothing there.

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this makes the node's address loopback.
    "RAY_AUTH_MODE": "token",
    "SPT_NOENV": "1",  # Ray's process titles would overwrite the environment, which the janitor reads.
    # Ranks' log lines arrive as they were written.
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    # Ray would otherwise kill a rank when another program fills the host's memory.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}


@asynccontextmanager
async def private_ray(ranks: int) -> AsyncIterator[None]:
    """Ray reads its environment when it is imported, so import it only inside this block."""
    loop = asyncio.get_running_loop()
    # The kernel kills Ray's processes when the *thread* that started them ends, so this one stays.
    with _private_folder() as folder, ThreadPoolExecutor(1, "ray") as thread:
        try:
            await loop.run_in_executor(thread, _start, folder, ranks)
            yield
        finally:
            await loop.run_in_executor(thread, _stop)


def _start(folder: Path, ranks: int) -> None:
    os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Unless it finds this file at home, Ray asks cloud metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with _home_at(folder):
        import ray

        try:
            ray.init(
                address="local",
                num_cpus=ranks,  # Ray starts a process for each at once, and each becomes a rank.
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                _temp_dir=str(folder),
            )
        except Exception as error:
            raise StartupError(f"cannot start Ray: {' '.join(str(error).split())}") from None


def _stop() -> None:
    import ray

    ray.shutdown()


@contextmanager
def _home_at(folder: Path) -> Iterator[None]:
    real_home = str(Path.home())
    # Packages from `pip install --user` must stay importable.
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(folder))
    try:
        yield
    finally:
        os.environ["HOME"] = real_home


@contextmanager
def _private_folder() -> Iterator[Path]:
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_TEMPORARY_FOLDER:
        parent = "/tmp"
    folder = tempfile.mkdtemp(prefix="moray-ray-", dir=parent)
    # In a session of its own, the janitor is spared the signals that are sent to the whole server.
    command = [sys.executable, "-I", "-S", janitor.__file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        os.environ[janitor.MARK] = folder
        yield Path(folder)
