"""Keeps web pages from calling the server through their visitors' browsers, unless they are allowed to.

Any page can send a POST, which names the page in `Origin`. A page can also point its own name at this
machine, and is then no stranger to the browser; that name shows in `Host`.
"""

import ipaddress
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from aiohttp import web

from moray_coordinator.settings import ServerSettings
from moray_worker.contract.errors import StartupError

_PREFLIGHT_SECONDS = 600


@dataclass(frozen=True)
class BrowserRules:
    origins: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("*",)
    headers: tuple[str, ...] = ("*",)
    credentials: bool = False
    hosts: tuple[str, ...] = ()
    refuses_other_hosts: bool = True
    has_key: bool = False
    in_container: bool = False

    @classmethod
    def from_settings(cls, settings: ServerSettings) -> "BrowserRules":
        origins = tuple(origin.lower().removesuffix("/") for origin in settings.allowed_origins)
        for origin in origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
                raise StartupError(
                    f"--allowed-origins has {origin!r}: write it like https://chat.example.com"
                )
        if bad := [host for host in settings.allowed_hosts if "/" in host or not _name_in(host)]:
            raise StartupError(f"--allowed-hosts has {bad[0]!r}: write it like moray.example.com")
        has_key = bool(settings.api_key)
        return cls(
            origins=origins,
            methods=tuple(method.upper() for method in settings.allowed_methods),
            headers=tuple(settings.allowed_headers),
            credentials=settings.allow_credentials,
            hosts=tuple(map(_name_in, settings.allowed_hosts)),
            refuses_other_hosts=bool(settings.allowed_hosts) or (settings.is_on_loopback and not has_key),
            has_key=has_key,
            in_container=settings.published_host is not None,
        )

    def refusal_of(self, request: web.Request) -> str | None:
        host, origin = request.headers.get("Host"), request.headers.get("Origin")
        is_own_name = host is None or self._is_own(_name_in(host))
        if self.refuses_other_hosts and not is_own_name:
            return f"the host {host!a:.200} is not allowed; add it to the server's --allowed-hosts"
        if origin is None or self._allows(origin):
            return None
        if origin.partition("://")[2] == host and (is_own_name or self.has_key):
            return None  # A page that the same proxy serves.
        return f"the origin {origin!a:.200} is not allowed; add it to the server's --allowed-origins"

    def preflight_answer(self, request: web.Request) -> web.Response | None:
        """To a browser that asks what it may send. That question never carries the key."""
        method = request.headers.get("Access-Control-Request-Method")
        if request.method != "OPTIONS" or method is None:
            return None
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": _granted(self.methods, method),
            "Access-Control-Allow-Headers": _granted((*self.headers, "content-type"), asked),
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self.origins:
            response.headers.add("Vary", "Origin")
        if (origin := request.headers.get("Origin")) and self._allows(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id"
            if self.credentials:
                response.headers["Access-Control-Allow-Credentials"] = "true"

    def _allows(self, origin: str) -> bool:
        return origin.isascii() and ("*" in self.origins or origin.lower() in self.origins)

    def _is_own(self, name: str) -> bool:
        if name == "localhost" or name.endswith(".localhost"):
            return True
        if self.in_container and re.fullmatch(r"[\w-]+", name):  # How the other containers call this one.
            return True
        try:
            ipaddress.ip_address(name)  # No page can make an address mean another machine.
        except ValueError:
            return any(fnmatchcase(name, pattern) for pattern in self.hosts)
        return True


def _name_in(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _granted(allowed: tuple[str, ...], asked: str) -> str:
    """To a browser, `*` never covers Authorization, so what it asked for is named."""
    return asked if "*" in allowed and asked.isascii() else ", ".join(allowed)
