"""Sends a row's requests as streamed chat completions."""

import itertools
import json
import random
import string
import time
from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp

from moray.bench.load import Timing
from moray.bench.rows import Row
from moray_coordinator.errors import GenerationFailed

_WORDS = ["".join(pair) for pair in itertools.product(string.ascii_lowercase, repeat=2)]


def open_session(url: str, api_key: str | None) -> aiohttp.ClientSession:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return aiohttp.ClientSession(
        url, headers=headers, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    )


def chat_requests(
    session: aiohttp.ClientSession, row: Row, seed: str
) -> list[Callable[[], Awaitable[Timing]]]:
    """A word is at least one token, and the server cuts each prompt to the row's length."""
    generator = random.Random(seed)
    settings = {
        "max_completion_tokens": row.output_len,
        "truncate_prompt_tokens": row.input_len,
        "temperature": row.temperature,
        "top_p": row.top_p,
        "ignore_eos": True,
        "skip_prefix_cache": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    texts = (" ".join(generator.choices(_WORDS, k=row.input_len)) for _ in range(row.concurrency))
    bodies = (json.dumps(settings | {"messages": [{"role": "user", "content": text}]}) for text in texts)
    return [partial(_time_request, session, body, row) for body in bodies]


async def _time_request(session: aiohttp.ClientSession, body: str, row: Row) -> Timing:
    sent, first_token, tail = time.perf_counter(), 0.0, b""
    try:
        async with session.post("/v1/chat/completions", data=body) as response:
            if response.status != 200:
                raise GenerationFailed(f"a request was refused: {await response.text():.500}")
            # Only the closing events are parsed, so that this one process can keep up with any server.
            async for data in response.content.iter_any():
                first_token = first_token or time.perf_counter()
                tail = (tail + data)[-4096:]
    except aiohttp.ClientError as error:
        raise GenerationFailed(f"a request failed: {error}") from None
    last_token = time.perf_counter()
    closing = json.loads(tail.split(b"\n\n")[-3].removeprefix(b"data: "))
    usage = closing.get("usage", {})
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (row.input_len, row.output_len):
        raise GenerationFailed(
            f"a request of {row.input_len} and {row.output_len} tokens ended with {closing}"
        )
    return Timing(sent, first_token, last_token, [], usage["prompt_tokens_details"]["cached_tokens"])
