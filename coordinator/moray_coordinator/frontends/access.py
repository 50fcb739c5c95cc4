"""Who may call: the keys and the certificate, which HTTP and gRPC share, and the rules for browsers."""

import hmac
import re
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import structlog
from pydantic import SecretStr

from moray_coordinator.activity import CallLog
from moray_coordinator.caller import caller
from moray_coordinator.frontends.browsers import BrowserRules
from moray_coordinator.settings import ServerSettings, flag_of
from moray_worker.contract.errors import StartupError

log = structlog.get_logger()

_OPEN_SERVICE = "/grpc.health.v1.Health/"  # Probes carry no key.
KEY_REFUSAL = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"


@dataclass(frozen=True)
class Tls:
    for_http: ssl.SSLContext
    for_grpc: grpc.ServerCredentials


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)  # It opens all that the API key does, too.
    tls: Tls | None = None
    browsers: BrowserRules = field(default_factory=BrowserRules)

    @classmethod
    def from_settings(cls, settings: ServerSettings) -> "Access":
        api_keys = tuple(dict.fromkeys(_key(each, "api_key") for each in settings.api_key))
        admin_key = None if settings.admin_key is None else _key(settings.admin_key, "admin_key")
        if admin_key in api_keys:
            raise StartupError("--admin-key must differ from --api-key")
        if not api_keys and not settings.is_on_loopback:
            log.warning("listening beyond loopback with no --api-key", host=settings.host)
        tls = _load_tls(settings.ssl_certfile, settings.ssl_keyfile)
        return cls(api_keys, admin_key, tls, BrowserRules.from_settings(settings))

    def admit(self, authorization: str) -> bool:
        """Whether the call may go on. If so, it is marked as its key's from here on."""
        for number, key in enumerate(filter(None, (*self.api_keys, self.admin_key))):
            if _bears(authorization, key):
                caller.set(str(number) if len(self.api_keys) > 1 else "")
                return True
        return not self.api_keys

    def is_admin(self, authorization: str) -> bool:
        return self.admin_key is not None and _bears(authorization, self.admin_key)

    def grpc_guards(self, calls: CallLog) -> list[grpc.aio.ServerInterceptor]:
        return [_GrpcGuard(self, calls)] if self.api_keys else []


OPEN = Access()


def authorization_in(metadata: Any) -> str:
    return next((value for name, value in metadata or () if name == "authorization"), "")


class _GrpcGuard(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access, calls: CallLog) -> None:
        self._access = access
        self._calls = calls

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], call: Any) -> Any:
        if call.method.startswith(_OPEN_SERVICE) or self._access.admit(
            authorization_in(call.invocation_metadata)
        ):
            return await continuation(call)
        self._calls.note("grpc", "UNAUTHENTICATED", KEY_REFUSAL)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # This kind reads no message first.


async def _refuse(messages: object, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, KEY_REFUSAL)


def _bears(authorization: str, key: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    return scheme.lower() == "bearer" and given.isascii() and hmac.compare_digest(given.strip(), key)


def _key(secret: SecretStr, name: str) -> str:
    key = secret.get_secret_value().strip()  # A key from a file often ends in a newline.
    if not re.fullmatch(r"[!-~]{1,1024}", key):
        raise StartupError(f"{flag_of(name)} must be 1 to 1,024 ASCII characters, with no spaces")
    if re.fullmatch(r"\$\{.*\}|\$\(.*\)", key):  # Anyone could guess it.
        raise StartupError(f"{flag_of(name)} is a variable that nothing has expanded; write the key itself")
    return key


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
