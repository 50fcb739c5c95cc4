"""JSON bodies, errors and server-sent events, as OpenAI's clients expect them."""

import json
import math
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing
from typing import Any

from aiohttp import web

from moray_coordinator.coordinator import Coordinator
from moray_coordinator.errors import (
    GenerationFailed,
    InvalidRequest,
    Overloaded,
    RequestError,
    Unavailable,
    UnknownModel,
)
from moray_coordinator.text.json_values import check_nesting

COORDINATOR = web.AppKey("coordinator", Coordinator)
MAX_BODY_BYTES = 16 * 2**20
DONE = "data: [DONE]\n\n"

_STATUSES = {InvalidRequest: 400, UnknownModel: 404, Overloaded: 429, GenerationFailed: 500, Unavailable: 503}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
# Proxies would otherwise gather the events, and pass them on late.
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}

# ASCII only, since some clients end a line at U+2028 or U+0085 as well.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
to_json = _ENCODER.encode


async def read_body(call: web.Request, keep_null: Collection[str] = ()) -> dict[str, Any]:
    """The call's JSON object. A null counts as absent."""
    if (call.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, call.content_length or 0)
    try:
        body = json.loads(await call.read(), parse_constant=_finite, parse_float=_finite)
    except (ValueError, web.RequestPayloadError) as error:
        raise InvalidRequest("body", f"is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequest("body", "is nested too deeply") from None
    if not isinstance(body, dict):
        raise InvalidRequest("body", "must be a JSON object")
    check_nesting("body", body)
    return {name: value for name, value in body.items() if value is not None or name in keep_null}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


def json_response(value: Any, status: int = 200, in_pieces: bool = False) -> web.Response:
    """`in_pieces` is slower, but lets other threads run meanwhile."""
    text = "".join(_ENCODER.iterencode(value)) if in_pieces else to_json(value)
    return web.Response(body=text.encode(), status=status, content_type="application/json")


def error_object(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def describe_error(error: RequestError) -> dict[str, Any]:
    status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    return error_object(status, str(error), getattr(error, "field", None))


def event(value: Any) -> str:
    return f"data: {to_json(value)}\n\n"


async def stream_events(call: web.Request, events: AsyncIterator[str]) -> web.StreamResponse:
    """A failure after the headers have gone becomes the stream's last event."""
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    await response.prepare(call)
    try:
        async with aclosing(events):  # type: ignore[type-var]
            async for text in events:
                await response.write(text.encode())
    except RequestError as error:
        call.app[COORDINATOR].metrics.count_failure(error)
        await response.write((event(describe_error(error)) + DONE).encode())
    return response
