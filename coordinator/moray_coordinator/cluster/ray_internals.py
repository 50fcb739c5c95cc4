"""Every use of Ray's private parts. They are made only in the releases that they were checked with."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

import ray
import structlog

log = structlog.get_logger()

_IS_CHECKED = ray.__version__.startswith("2.61.")
_AGENT_FLAGS = ("--dashboard_agent_command=", "--runtime_env_agent_command=")
# The raylet needs a command for each agent, and exits when one does.
_IDLE_AGENT = subprocess.list2cmdline([sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"])
_NO_PORT = -1
_REGISTRATION_SECONDS = 10
_POLL_SECONDS = 0.01


def start_private(folder: Path, **options: Any) -> None:
    """Without the dashboard's server and agent, the autoscaler and the runtime-environment agent.

    Ray has no setting to leave them out, and waits for them one after another, which takes most of its start.
    """
    asks_for_runtime_environment = {"RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK"} & os.environ.keys()
    with _without_unused_programs() if _IS_CHECKED and not asks_for_runtime_environment else nullcontext():
        ray.init(address="local", include_dashboard=False, _temp_dir=str(folder), **options)


def take_back_output() -> None:
    """Ray would print its warnings among the results."""
    if not _IS_CHECKED:
        log.warning("this release of Ray has not been tested with Moray", ray=ray.__version__)
        return

    def report(message: dict[str, Any], ignore_prefix: bool) -> None:
        log.warning("Ray reports a problem", cause=" ".join(message["lines"]))

    ray._private.worker.print_to_stdstream = report
    ray._private.worker.print = _print_whole_line


def _print_whole_line(line: str, file: TextIO) -> None:
    """For a rank's lines. `print` writes the newline apart, and a line of ours could come between."""
    file.write(f"{line}\n")


@contextmanager
def _without_unused_programs() -> Iterator[None]:
    node, services = ray._private.node, ray._private.services
    full_node, start_process = node.Node, services.start_ray_process

    def start_with_idle_agents(command: list[str], *arguments: Any, **options: Any) -> Any:
        return start_process([_with_idle_agent(word) for word in command], *arguments, **options)

    node.Node, services.start_ray_process = type("Node", (_LeanNode, full_node), {}), start_with_idle_agents
    try:
        yield
    finally:
        node.Node, services.start_ray_process = full_node, start_process


def _with_idle_agent(word: str) -> str:
    return next((flag + _IDLE_AGENT for flag in _AGENT_FLAGS if word.startswith(flag)), word)


class _LeanNode:
    """Mixed into Ray's own class."""

    def start_monitor(self) -> None:
        pass

    def start_api_server(self, **options: Any) -> None:
        self._webui_url = ""

    def start_ray_processes(self: Any) -> None:
        for service in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT"):
            name = getattr(ray._raylet, f"{service}_PORT_NAME")
            ray._raylet.persist_port(self._session_dir, self._node_id, name, _NO_PORT)
        super().start_ray_processes()  # type: ignore[misc]
        # Ray itself looks for the raylet only once a second.
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while not self.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
