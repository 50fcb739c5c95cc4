"""Finds the head of a Ray cluster."""

import asyncio
import itertools
import re
import time

import structlog

from moray_worker.contract.errors import StartupError

log = structlog.get_logger()

_DEFAULT_PORT = 6379
_PATIENCE_SECONDS = 600
_TRY_SECONDS = 5


def split_address(address: str, source: str) -> tuple[str, int]:
    match = re.fullmatch(r"([A-Za-z0-9_][\w.-]*)(?::([0-9]{1,5}))?", address, re.ASCII)
    if not match or not 0 < (port := int(match[2] or _DEFAULT_PORT)) < 2**16:
        raise StartupError(f"{source} is {address!r}: it should be the Ray head's HOST:PORT")
    return match[1], port


async def wait_for_head(host: str, port: int) -> str:
    """Returns the address by which the head sees this host. Nodes may be started in any order."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for attempt in itertools.count():
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), _TRY_SECONDS)
            break
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "no answer"
            if time.monotonic() > deadline:
                raise StartupError(f"cannot reach Ray's head at {host}:{port}: {cause}") from None
            if not attempt:
                log.info("waiting for Ray's head", address=f"{host}:{port}", cause=cause)
            await asyncio.sleep(0.25)
    own_address: str = writer.get_extra_info("sockname")[0]
    writer.close()
    return own_address
