"""Runs a live Moray, and the outside clients that `install.sh` has set up."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / ".conformance" / "results"
NAME = "conformance"

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "OPENAI_API_KEY": "empty"}


class Server(NamedTuple):
    url: str
    grpc_address: str


@contextmanager
def background(name: str, command: Sequence[object], **environment: str) -> Iterator[subprocess.Popen[bytes]]:
    """Its output goes to `log_of(name)`, and it is stopped on the way out."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    with log_of(name).open("w") as log:
        words, variables = list(map(str, command)), os.environ | _QUIET | environment
        process = subprocess.Popen(words, stdout=log, stderr=log, env=variables)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def log_of(name: str) -> Path:
    return RESULTS / f"{name}.log"


def client_python(client: str) -> Path:
    subprocess.run([ROOT / "conformance/install.sh", client], check=True)
    return ROOT / ".conformance" / client / "bin/python"


def run_client(client: str, name: str, *arguments: object, **environment: str) -> str:
    """Runs the client's Python to its end, and returns what it printed."""
    with background(name, [client_python(client), *arguments], **environment) as process:
        if process.wait():
            sys.exit(f"{name} failed; see {log_of(name)}")
    return log_of(name).read_text()


@contextmanager
def moray(name: str, model: object, *flags: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "moray", "serve", model, "--served-model-name", NAME]
    with background(name, [*command, "--port", 0, "--grpc-port", 0, *flags]) as process:
        while process.poll() is None:
            for line in log_of(name).read_text().splitlines():
                if (
                    line.startswith("{")
                    and line.endswith("}")
                    and (event := json.loads(line))["event"] == "serving"
                ):
                    yield Server(event["http"], event["grpc"])
                    return
            time.sleep(0.5)
        sys.exit(f"Moray did not start; see {log_of(name)}")
