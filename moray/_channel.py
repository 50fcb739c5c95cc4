"""The connection to a server: its options, its TLS and its key."""

import json
import os
import re
import ssl
import urllib.request
from http.client import HTTPException
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import grpc

from moray._messages import MorayError
from moray_coordinator.keyed_channel import KeyedChannel

_TLS_PREFIX = "grpcs://"
_LOOPBACK = ("127.", "localhost:", "[::1]:")
_ASKING_SECONDS = 10


def open_channel(api: ModuleType, address: str, ca_file: str | Path | None = None) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    if address.startswith(("http://", "https://")):
        address = _grpc_address_of(address, ca_file)
    target = address.removeprefix(_TLS_PREFIX)
    is_local = target.startswith(_LOOPBACK)
    options = [
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", int(not is_local)),
        # Notices a server that has vanished in the middle of a call.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    if target == address and not ca_file:
        return api.insecure_channel(target, options=options)
    authorities = _read_authorities(ca_file or os.environ.get("SSL_CERT_FILE"))
    return api.secure_channel(target, grpc.ssl_channel_credentials(authorities), options=options)


def _grpc_address_of(url: str, ca_file: str | Path | None) -> str:
    """The server's front page names the port."""
    try:
        parts = urlsplit(url)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if parts.netloc.startswith(_LOOPBACK) else None),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca_file)),
        )
        with opener.open(url.rstrip("/").removesuffix("/v1") + "/", timeout=_ASKING_SECONDS) as page:
            port = int(json.load(page)["grpc_port"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise MorayError("UNAVAILABLE", f"no Moray server answers at {url}: {error}") from None
    host = re.sub(r":\d*$", "", parts.netloc)
    return f"{_TLS_PREFIX if parts.scheme == 'https' else ''}{host}:{port}"


def with_key(channel: Any, key: str | None) -> Any:
    return KeyedChannel(channel, chosen_key(key))


def chosen_key(key: str | None) -> str:
    key = (key or os.environ.get("MORAY_API_KEY") or os.environ.get("VLLM_API_KEY", "")).strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise MorayError("INVALID_ARGUMENT", "a key must be ASCII, with no spaces")
    return key


def _read_authorities(file: str | Path | None) -> bytes | None:
    if not file:
        return None
    try:
        ssl.create_default_context(cafile=file)  # gRPC would only say that it cannot connect.
        return Path(file).read_bytes()
    except OSError as error:
        raise MorayError("INVALID_ARGUMENT", f"cannot read certificates from {file}: {error}") from None
