"""Who may call: the keys and the certificate, which HTTP and gRPC share."""

import hmac
import ipaddress
import re
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from moray_coordinator.frontends.openai.wire import error_object, json_response
from moray_coordinator.settings import ServerSettings, flag_of
from moray_worker.contract.errors import StartupError

log = structlog.get_logger()

# Probes and scrapers carry no key.
_OPEN_PATHS = ("/health", "/live", "/metrics")
_OPEN_SERVICE = "/grpc.health.v1.Health/"
_REFUSAL = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"


@dataclass(frozen=True)
class Tls:
    for_http: ssl.SSLContext
    for_grpc: grpc.ServerCredentials


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)  # It opens all that the API key does, too.
    tls: Tls | None = None

    @classmethod
    def from_settings(cls, settings: ServerSettings) -> "Access":
        api_key, admin_key = _key(settings, "api_key"), _key(settings, "admin_key")
        if api_key and api_key == admin_key:
            raise StartupError("--admin-key must differ from --api-key")
        if not api_key and not _is_loopback(settings.host):
            log.warning("listening beyond loopback with no --api-key", host=settings.host)
        return cls(api_key, admin_key, _load_tls(settings.ssl_certfile, settings.ssl_keyfile))

    def admits(self, authorization: str) -> bool:
        return not self.api_key or _bears(authorization, self.api_key) or self.is_admin(authorization)

    def is_admin(self, authorization: str) -> bool:
        return self.admin_key is not None and _bears(authorization, self.admin_key)

    def http_guards(self) -> list[Middleware]:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if request.path in _OPEN_PATHS or self.admits(request.headers.get("Authorization", "")):
                return await handler(request)
            refusal = json_response(error_object(401, _REFUSAL), 401)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal

        return [guard] if self.api_key else []

    def grpc_guards(self) -> list[grpc.aio.ServerInterceptor]:
        return [_GrpcGuard(self)] if self.api_key else []


OPEN = Access()


def authorization_in(metadata: Any) -> str:
    return next((value for name, value in metadata or () if name == "authorization"), "")


class _GrpcGuard(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], call: Any) -> Any:
        if call.method.startswith(_OPEN_SERVICE) or self._access.admits(
            authorization_in(call.invocation_metadata)
        ):
            return await continuation(call)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # This kind reads no message first.


async def _refuse(messages: object, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)


def _bears(authorization: str, key: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    return scheme.lower() == "bearer" and given.isascii() and hmac.compare_digest(given.strip(), key)


def _key(settings: ServerSettings, name: str) -> str | None:
    if (secret := getattr(settings, name)) is None:
        return None
    key: str = secret.get_secret_value().strip()  # A key from a file often ends in a newline.
    if not re.fullmatch(r"[!-~]{1,1024}", key):
        raise StartupError(f"{flag_of(name)} must be 1 to 1,024 ASCII characters, with no spaces")
    return key


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _load_tls(certfile: Path | None, keyfile: Path | None) -> Tls | None:
    if certfile is None:
        if keyfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")
        return None
    keyfile = keyfile or certfile
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        pair = keyfile.read_bytes(), certfile.read_bytes()
        context.load_cert_chain(certfile, keyfile, password="")  # With none, OpenSSL would ask for one.
    except ssl.SSLError as error:
        raise StartupError(
            f"{certfile} and {keyfile} must be a PEM certificate and its unencrypted key: "
            f"{error.reason or 'they cannot be parsed'}"
        ) from None
    except OSError as error:
        raise StartupError(f"cannot read {error.filename}: {error.strerror}") from None
    return Tls(context, grpc.ssl_server_credentials([pair]))
