"""Starts a private Ray without the four programs that Moray never calls.

They are the dashboard's server and agent, the autoscaler and the runtime-environment agent. Ray has no
setting to leave them out, and waits for them one after another, which takes most of its start. So this
reaches into Ray, and does that only in the releases that it was checked with. Others start in full.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import node, services

_CHECKED_RELEASES = ("2.61.",)
_AGENT_FLAGS = ("--dashboard_agent_command=", "--runtime_env_agent_command=")
# The raylet needs a command for each agent, and exits when one does.
_IDLE_AGENT = subprocess.list2cmdline([sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"])
_NO_PORT = -1
_REGISTRATION_SECONDS = 10
_POLL_SECONDS = 0.01


@contextmanager
def without_unused_programs() -> Iterator[None]:
    """Call `ray.init` inside this block."""
    asks_for_runtime_environment = {"RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK"} & os.environ.keys()
    if asks_for_runtime_environment or not ray.__version__.startswith(_CHECKED_RELEASES):
        yield
        return
    full_node, start_process = node.Node, services.start_ray_process

    def start_with_idle_agents(command: list[str], *arguments: Any, **options: Any) -> Any:
        return start_process([_with_idle_agent(word) for word in command], *arguments, **options)

    node.Node, services.start_ray_process = _LeanNode, start_with_idle_agents
    try:
        yield
    finally:
        node.Node, services.start_ray_process = full_node, start_process


def _with_idle_agent(word: str) -> str:
    return next((flag + _IDLE_AGENT for flag in _AGENT_FLAGS if word.startswith(flag)), word)


class _LeanNode(node.Node):
    def start_monitor(self) -> None:
        pass

    def start_api_server(self, **options: Any) -> None:
        self._webui_url = ""

    def start_ray_processes(self) -> None:
        for service in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT"):
            name = getattr(ray._raylet, f"{service}_PORT_NAME")
            ray._raylet.persist_port(self._session_dir, self._node_id, name, _NO_PORT)
        super().start_ray_processes()
        # Ray itself looks for the raylet only once a second.
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while not self.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
