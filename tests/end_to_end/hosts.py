"""Hosts on one machine. Each has its own network, processes and /tmp, and reaches only the other hosts."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.waiting import wait_until

ROOT = Path(__file__).parents[2]


@contextmanager
def network_of(*names, volumes=None):
    """Yields a Host for each name. `volumes` maps a host's name to its folders, by their paths under /srv."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        addresses = {name: f"10.77.0.{index}" for index, name in enumerate(names, 1)}
        lines = ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in addresses.items())]
        (folder / "hosts").write_text("\n".join(lines) + "\n")
        try:
            hub = _hold(stack, "unshare --user --map-root-user --net", "ip link add name hub up type bridge")
            hosts = [
                Host(stack, hub, folder, name, addresses[name], (volumes or {}).get(name, {}))
                for name in names
            ]
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces here: {getattr(error, 'stderr', None) or error}")
        yield hosts


def _hold(stack, launcher, *steps):
    """A shell that keeps its namespaces until its input closes, as it does if the test dies."""
    script = " && ".join([*steps, "echo ready", "cat", "exit"])
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    holder = stack.enter_context(
        subprocess.Popen([*launcher.split(), "sh", "-c", script], text=True, **pipes)
    )
    if not holder.stdout.readline():
        raise OSError(holder.stderr.read().strip())
    return holder


class Host:
    def __init__(self, stack, hub, folder, name, address, volumes):
        self.name, self.address = name, address
        self._stack, self._folder = stack, folder
        self._in_hub = f"nsenter --target {hub.pid} --user --net --preserve-credentials"
        # The code and the tests' files may lie under /tmp, and must stay in sight.
        needed = {ROOT, folder, *(Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))}
        mounts = {f"/srv{path}": path for path in sorted(needed) if path.is_relative_to("/tmp")} | volumes
        steps = ["mount -t tmpfs srv /srv", "mount -t tmpfs shm /dev/shm", "mkdir -m 1777 /srv/tmp"]
        for target, source in mounts.items():
            steps += [
                shlex.join(["mkdir", "-p", target]),
                shlex.join(["mount", "--rbind", str(source), target]),
            ]
        steps += [
            f"mount --bind {folder}/hosts /etc/hosts",
            "mount --rbind /srv/tmp /tmp",
            f"hostname {name}",
        ]
        isolation = "unshare --net --pid --mount --uts --fork --kill-child --mount-proc"
        holder = _hold(stack, f"{self._in_hub} {isolation}", *steps, "ip link set lo up")
        [self._init] = psutil.Process(holder.pid).children()
        self._inside = (
            f"nsenter --target {self._init.pid} --user --net --pid --mount --uts --preserve-credentials"
        )
        far_end = f"peer name eth0 netns {holder.pid}"
        _run(f"{self._in_hub} ip link add name {name} master hub up type veth {far_end}")
        _run(f"{self._inside} ip address add {address}/24 dev eth0")
        _run(f"{self._inside} ip link set eth0 up")

    def start(self, command, environment=None):
        """Returns the process, whose `log` is the file of its output."""
        log = Path(tempfile.mkstemp(dir=self._folder)[1])
        kept = {name: os.environ[name] for name in ("OMP_NUM_THREADS", "PYTHONPATH") if name in os.environ}
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*self._inside.split(), "--wdns=/srv", *map(str, command)],
                env=kept | {"PATH": path, "HOME": "/srv"} | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        process.log = log
        self._stack.callback(lambda: print(self.name, command, log.read_text()))  # Shown if the test fails.
        self._stack.callback(process.wait)
        self._stack.callback(self._power_off)
        return process

    def publish(self, address, port):
        """A gRPC address by which the test reaches what this host reaches."""
        socket = self._folder / f"{self.name}-{address}-{port}"
        self.start([sys.executable, "-I", "-S", Path(__file__).with_name("relay.py"), socket, address, port])
        wait_until(socket.exists)
        return f"unix:{socket}"

    def vanish(self):
        """As in a power cut, the other hosts are told nothing."""
        _run(f"{self._in_hub} ip link set {self.name} down")
        self._power_off()

    def _power_off(self):
        if self._init.is_running():
            self._init.kill()  # The kernel then ends all that it holds.


def terminate(process):
    """Sends SIGTERM to a command that a host started, and returns its status."""
    [command] = psutil.Process(process.pid).children()
    command.terminate()
    return process.wait(120)


def _run(command):
    subprocess.run(command.split(), check=True, capture_output=True, text=True)


def find_compose():
    local = shutil.which("docker-compose") or shutil.which(ROOT / ".conformance/compose/bin/docker-compose")
    if local:
        return [str(local)]
    if (
        shutil.which("docker")
        and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    ):
        return ["docker", "compose"]
    pytest.skip("needs Docker Compose, though no Docker engine")
