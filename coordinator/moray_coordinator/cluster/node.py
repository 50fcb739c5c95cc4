"""Runs one node of a Ray cluster, in the quiet way."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import structlog

from moray_coordinator.cluster import quiet_ray
from moray_coordinator.cluster.head import split_address, wait_for_head
from moray_worker.contract.errors import StartupError

log = structlog.get_logger()

_STOP_SECONDS = 5


async def run_node(address: str, *, is_head: bool, cpus: int | None, gpus: int | None) -> NoReturn:
    """Runs until it is cancelled, or Ray stops."""
    host, port = split_address(address, "the address")
    if is_head:
        own_address = _own_address(host, port)
        flags = ["--head", f"--port={port}", "--include-dashboard=false"]
    else:
        own_address = await wait_for_head(host, port)
        flags = [f"--address={host}:{port}"]
    flags += [f"--node-ip-address={own_address}", f"--object-store-memory={quiet_ray.OBJECT_STORE_BYTES}"]
    flags += [
        f"--num-{kind}={count}" for kind, count in (("cpus", cpus), ("gpus", gpus)) if count is not None
    ]
    token = _token(create=is_head)

    with quiet_ray.private_folder() as folder, (folder / "output").open("w+", errors="replace") as output:
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--temp-dir={folder}"]
        with quiet_ray.starting_quietly(folder, token):
            ray = await asyncio.create_subprocess_exec(
                *command,
                *flags,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        log.info("running a Ray node", address=own_address, head=f"{host}:{port}")
        try:
            await ray.wait()
        finally:
            with suppress(ProcessLookupError, TimeoutError):  # The janitor removes what is left.
                ray.terminate()
                await asyncio.wait_for(ray.wait(), _STOP_SECONDS)
        output.seek(0)
        lines = [line.strip() for line in output if line[:1].strip()]  # A traceback's frames are indented.
        raise StartupError(f"Ray stopped: {' '.join(lines[-3:])}")


def _own_address(host: str, port: int) -> str:
    try:
        with socket.socket() as probe:  # It does not listen, or a waiting node would take it for the head.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
            address: str = probe.getsockname()[0]
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise StartupError(f"cannot listen on {host}:{port}: {cause}") from None
    if address == "0.0.0.0":
        raise StartupError("name the address by which the other nodes reach this one, not 0.0.0.0")
    if address.startswith("127."):  # Ray would otherwise swap it for the host's outer address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return address


def _token(create: bool) -> str:
    """From where Ray itself looks, so that `moray serve` and Ray's tools find the same one."""
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    try:
        if create and not file.exists():
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            file.touch(0o600)
            file.write_text(secrets.token_hex(32))
            log.info("made the cluster's token; every node needs a copy", file=str(file))
        token = file.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"no Ray token: set RAY_AUTH_TOKEN, or copy the head's file ({error})") from None
    if not token:
        raise StartupError(f"no Ray token: {file} is empty")
    return token
