"""How Moray starts Ray's processes: they contact nothing unasked, and are gone when Moray is."""

import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moray_coordinator.cluster import janitor

OBJECT_STORE_BYTES = 80 * 2**20  # About the least that Ray accepts. Moray stores nothing there.
REAL_HOME = "MORAY_RANKS_HOME_FOLDER"

# A Unix socket's path may have 107 bytes, and Moray and Ray add about 85 to the temporary folder's.
_LONGEST_TEMPORARY_FOLDER = 20

DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none:",
    # Ranks' log lines arrive as they were written.
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_SCHEDULER_EVENTS": "0",  # Moray says itself what it waits for.
}
_NODE_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "SPT_NOENV": "1",  # Ray's process titles would overwrite the environment, which the janitor reads.
    # Ray would otherwise kill a rank when another program fills the host's memory.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",  # At Ray's 15, any other program would keep a rank from feeding its GPU.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}


@contextmanager
def private_folder() -> Iterator[Path]:
    """Afterwards it is removed, and so is every process that was started meanwhile."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_TEMPORARY_FOLDER:
        parent = "/tmp"
    folder = tempfile.mkdtemp(prefix="moray-ray-", dir=parent)
    # In a session of its own, the janitor is spared the signals that are sent to the whole server.
    command = [sys.executable, "-I", "-S", janitor.__file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        os.environ[janitor.MARK] = folder
        yield Path(folder)


@contextmanager
def starting_quietly(folder: Path, token: str) -> Iterator[None]:
    """Start Ray inside this block."""
    os.environ.update(DRIVER_ENVIRONMENT | _NODE_ENVIRONMENT, RAY_AUTH_TOKEN=token)
    # Unless it finds this file at home, Ray asks cloud metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    real_home = os.environ[REAL_HOME] = str(Path.home())
    # Packages from `pip install --user` must stay importable.
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(folder))
    try:
        yield
    finally:
        os.environ["HOME"] = real_home
