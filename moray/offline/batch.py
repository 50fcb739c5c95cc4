"""Sends the lines of a batch file to the server's own HTTP routes."""

import asyncio
import json
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp

from moray.offline.batch_files import MAX_LINE_CHARACTERS, Line, Results
from moray_worker.contract.errors import StartupError

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


class Batch:
    def __init__(self, results: Results, on_row: Callable[[], object] = lambda: None) -> None:
        self.errors = 0
        self._results = results
        self._on_row = on_row

    async def run(self, lines: Iterator[Line], url: str, key: str, at_once: int) -> None:
        async def work(session: aiohttp.ClientSession) -> None:
            for line in lines:
                if self._results.lacks(line):
                    self._results.add(line, await self._answer(session, line))
                    self._on_row()
                await asyncio.sleep(0)  # The server shares this loop, and a line may need no call.

        async with aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {key}"},
        ) as session:
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(at_once):
                        workers.create_task(work(session))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _answer(self, session: aiohttp.ClientSession, line: Line) -> bytes:
        request: dict[str, Any] = {}
        try:
            request = _parse(line.text)
            route, body = _call_in(request)
        except (ValueError, RecursionError) as error:
            return self._fields(request, b"null", "invalid_line", f"line {line.number}: {error}")
        request_id = f"line-{line.number}"
        async with session.post(route, data=body, headers={"X-Request-Id": request_id}) as reply:
            content = await reply.read()
        response = b'{"status_code":%d,"request_id":"%s","body":%s}' % (
            reply.status,
            request_id.encode(),
            content,
        )
        if reply.ok:
            return self._fields(request, response)
        refusal = json.loads(content)["error"]
        if reply.status in (429, 503):  # The line is not at fault, so it is left for the next run.
            raise StartupError(f"{refusal['message']}; run the same command again to carry on")
        return self._fields(request, response, refusal["type"], refusal["message"])

    def _fields(self, request: dict[str, Any], response: bytes, code: str = "", message: str = "") -> bytes:
        self.errors += bool(code)
        custom_id = request.get("custom_id")
        custom_id = json.dumps(custom_id if isinstance(custom_id, str | int) else None)
        error = json.dumps({"code": code, "message": message} if code else None)
        return b'"custom_id":%s,"response":%s,"error":%s' % (custom_id.encode(), response, error.encode())


def _parse(text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_LINE_CHARACTERS} characters")
    try:
        request = json.loads(text.encode())
    except UnicodeError:
        raise ValueError("it is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON, at column {error.colno}: {error.msg}") from None
    if not isinstance(request, dict):
        raise ValueError("it must be a JSON object")
    return request


def _call_in(request: dict[str, Any]) -> tuple[str, bytes]:
    if not isinstance(request.get("custom_id"), str | int):
        raise ValueError("custom_id must be text")
    if request.get("method", "POST") != "POST":
        raise ValueError("method must be POST")
    if request.get("url") not in ROUTES:
        raise ValueError(f"url must be one of {', '.join(ROUTES)}")
    if not isinstance(body := request.get("body"), dict):
        raise ValueError("body must be a JSON object")
    return request["url"], json.dumps(body | {"stream": False, "stream_options": None}).encode()
