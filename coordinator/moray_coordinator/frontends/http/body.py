"""Reads a call's JSON body into the model that its route declares."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ConfigDict, model_validator

from moray_coordinator.coordinator import Coordinator
from moray_coordinator.errors import InvalidRequest, UnknownModel, checked
from moray_coordinator.text.json_values import parse_json

COORDINATOR = web.AppKey("coordinator", Coordinator)
ROOT_PATH = web.AppKey("root_path", str)
MAX_BODY_BYTES = 16 * 2**20
_LARGE_BYTES = 2**16
# Parsing holds the GIL, so more threads would be no faster, and would each take turns from the event loop.
_PARSER = ThreadPoolExecutor(1, "bodies")


class Object(BaseModel):
    """A null counts as absent. Fields that are not declared are kept in `others`."""

    model_config = ConfigDict(strict=True, extra="allow", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @property
    def others(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra


class Frozen(Object):
    """For an object that is a field's default. pydantic would copy any other for every call."""

    model_config = ConfigDict(frozen=True)


class Body(Object):
    model: str = ""
    """One of the served names. It may be left out."""


_Body = TypeVar("_Body", bound=Body)
_Route = Callable[[web.Request, _Body], Awaitable[web.StreamResponse]]


def takes(kind: type[_Body]) -> Callable[[_Route[_Body]], Handler]:
    """Gives a route its body, and /openapi.json the body's schema."""

    def declare(route: _Route[_Body]) -> Handler:
        @functools.wraps(route)
        async def handle(call: web.Request) -> web.StreamResponse:
            data = await _read(call)
            if len(data) > _LARGE_BYTES:
                body = await asyncio.get_running_loop().run_in_executor(_PARSER, _parse, kind, data)
            else:
                body = _parse(kind, data)
            check_model(call, body.model)
            return await route(call, body)

        vars(handle)["body"] = kind
        return handle

    return declare


def check_model(call: web.Request, name: str) -> None:
    names = call.app[COORDINATOR].model.names
    if name and name not in names:
        raise UnknownModel("model", f"{name!r:.200} does not exist; this server has {', '.join(names)}")


async def _read(call: web.Request) -> bytes:
    if (call.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, call.content_length or 0)
    try:
        return await call.read()
    except web.RequestPayloadError as error:
        raise InvalidRequest("body", f"cannot be read: {error}") from None


def _parse(kind: type[_Body], data: bytes) -> _Body:
    try:
        fields = parse_json("body", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise InvalidRequest("body", f"is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("body", "must be a JSON object")
    return checked(kind, fields)
