"""Passes an agent's requests on to Moray, adding the sampling fields of the puppet's next line."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import requests

from conformance.agents.puppet import Line, Puppet

ADDRESS = ("127.0.0.1", 8000)  # As in the docs. The network namespace is ours alone.
ASIDE = "A small edit"  # For requests without tools, such as for a title.

_GENERATING = ("/v1/responses", "/v1/messages", "/v1/chat/completions")
_ASKS_FOR_WHOLE_HISTORY = "thread_unsupported_request"


class Usage(NamedTuple):
    prompt: int
    cached: int
    reply: int


class Prompter(ThreadingHTTPServer):
    def __init__(self, url: str, puppet: Puppet, lines: Sequence[Line]) -> None:
        super().__init__(ADDRESS, _Relay)
        self.url, self.puppet, self.lines = url, puppet, lines
        self.usages: list[Usage] = []
        self.refusals: list[str] = []


@contextmanager
def prompting(url: str, puppet: Puppet, lines: Sequence[Line]) -> Iterator[Prompter]:
    with Prompter(url, puppet, lines) as prompter:
        threading.Thread(target=prompter.serve_forever, daemon=True).start()
        try:
            yield prompter
        finally:
            prompter.shutdown()


class _Relay(BaseHTTPRequestHandler):
    server: Prompter

    def do_POST(self) -> None:
        prompter, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        generates = self.path.partition("?")[0] in _GENERATING
        is_scripted = generates and bool(body.get("tools"))
        if generates:
            body |= prompter.puppet.sampling_for(
                prompter.lines[len(prompter.usages)] if is_scripted else ASIDE
            )
        reply = self._forward(json.dumps(body))
        if is_scripted and reply.ok:
            prompter.usages.append(_usage_in(reply.content.decode()))
        self._answer(reply)

    def do_GET(self) -> None:
        self._answer(self._forward(None))

    def log_message(self, *arguments: Any) -> None:
        pass

    def _forward(self, body: str | None) -> requests.Response:
        headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
        reply = requests.request(self.command, self.server.url + self.path, data=body, headers=headers)
        if not reply.ok and _ASKS_FOR_WHOLE_HISTORY not in reply.text:
            self.server.refusals.append(f"{self.command} {self.path}: {reply.text}")
        return reply

    def _answer(self, reply: requests.Response) -> None:
        self.send_response(reply.status_code)
        self.send_header("Content-Type", reply.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(reply.content)


def _usage_in(reply: str) -> Usage:
    usage = json.JSONDecoder().raw_decode(reply.rpartition('"usage":')[2])[0]
    if "prompt_tokens" in usage:
        return Usage(
            usage["prompt_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
            usage["completion_tokens"],
        )
    if cached := usage.get("cache_read_input_tokens"):
        return Usage(usage["input_tokens"] + cached, cached, usage["output_tokens"])
    cached = usage.get("input_tokens_details", {}).get("cached_tokens", 0)
    return Usage(usage["input_tokens"], cached, usage["output_tokens"])
