"""llama.cpp's programs, found in the folder that LLAMA_CPP names, or else on the PATH."""

import functools
import json
import os
import subprocess
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.waiting import wait_until

_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _command(program, *arguments):
    return [str(Path(os.environ.get("LLAMA_CPP", ""), program)), *map(str, arguments)]


def run(program, *arguments, text=""):
    result = subprocess.run(
        _command(program, *arguments), input=text.encode(), capture_output=True, timeout=900
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode()


def quantize(source, kind):
    destination = source.with_name(f"{source.stem}-{kind}.gguf")
    run("llama-quantize", "--allow-requantize", source, destination, kind, 2)
    return destination


def tokenize(path, text):
    flags = "--ids", "--stdin", "--no-escape", "--log-disable"
    return json.loads(run("llama-tokenize", "--model", path, *flags, text=text))


@contextmanager
def server(path):
    """Yields a function that posts JSON to a route. The KV cache is float32, as Moray's is on CPU."""
    flags = [
        "--host",
        "127.0.0.1",
        "--port",
        0,
        "--offline",
        "--ctx-size",
        512,
        "--parallel",
        1,
        "--threads",
        1,
    ]
    flags += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--no-warmup"]
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(_command("llama-server", "--model", path, *flags), stdout=log, stderr=log)

        @functools.cache
        def port():
            [port] = {each.laddr.port for each in process.net_connections() if each.status == "LISTEN"}
            return port

        def request(route, body=None):
            content = None if body is None else json.dumps(body).encode()
            with _NO_PROXY.open(f"http://127.0.0.1:{port()}/{route}", content, timeout=600) as response:
                return json.load(response)

        def is_ready():
            log.seek(0)
            assert process.poll() is None, log.read().decode(errors="replace")[-2000:]
            try:
                return request("health")
            except (OSError, ValueError):
                return None

        try:
            wait_until(is_ready, seconds=300)
            yield request
        finally:
            process.kill()
            process.wait()
