"""`moray serve` as a real process, with Ray and real ranks."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

import moray
from tests.cli.running import moray_command
from tests.end_to_end.watching import wait_for_event


class LiveServer:
    def __init__(self, model, *flags, environment=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = moray_command("serve", model, "--port", 0, "--grpc-port", 0, *flags)
        with self._log.open("w") as log:
            # A group of its own, as a shell gives it, so that Ctrl-C can be sent as a terminal sends it.
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | (environment or {}), process_group=0
            )
        self._descendants = set()
        self.client = None

    def log(self):
        return self._log.read_text()

    def wait_for_event(self, name):
        return wait_for_event(self.process, self._log, name)

    def wait_until_serving(self, api_key=None):
        serving = self.wait_for_event("serving")
        self.address, self.url = serving["grpc"], serving["http"]
        self.client = moray.Client(self.address, timeout=300, api_key=api_key)
        return self.client

    def descendants(self):
        """Those alive among all that were ever seen, since orphans leave the tree."""
        if self.process.poll() is None:
            self._descendants.update(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._descendants if _is_alive(process)]

    def ranks(self):
        ranks = []
        for process in self.descendants():
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith("ray::RankActor"):
                    ranks.append(process)
        return ranks

    def interrupt(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.client:
            self.client.close()
        self.descendants()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        self.process.kill()
        for process in self.descendants():
            with suppress(psutil.Error):
                process.kill()
        print(self.log())  # Shown if the test fails.
        self._folder.cleanup()


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
