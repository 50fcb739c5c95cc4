"""Sends a row's requests as streamed chat completions."""

import itertools
import json
import random
import re
import string
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import aiohttp
from yarl import URL

from moray._channel import chosen_key
from moray.bench.load import Requests, Timing
from moray.bench.rows import Row
from moray_coordinator.errors import GenerationFailed
from moray_worker.contract.errors import StartupError, as_startup_error

_LONGEST_SILENCE_SECONDS = 1800
_WORDS = ["".join(pair) for pair in itertools.product(string.ascii_lowercase, repeat=2)]


def open_session(url: str, api_key: str | None) -> aiohttp.ClientSession:
    """For relative paths, such as `v1/models`, so that a prefix in `url` is kept."""
    if not re.fullmatch(r"https?://[^/\s?#]+[^\s?#]*", url):
        raise StartupError(f"--url is {url!r}, and must be like http://HOST:PORT")
    key = chosen_key(api_key)
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    with as_startup_error(ValueError, saying=f"--url is {url!r}"):
        base = URL(url.rstrip("/").removesuffix("/v1") + "/")
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_LONGEST_SILENCE_SECONDS)
    return aiohttp.ClientSession(
        base, headers=headers, connector=aiohttp.TCPConnector(limit=0), timeout=timeout
    )


def chat_requests(session: aiohttp.ClientSession, row: Row, seed: str) -> Requests:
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
    with failures():
        async with session.post("v1/chat/completions", data=body) as response:
            await require_success(response)
            # Only the closing events are parsed, so that this one process can keep up with any server.
            async for data in response.content.iter_any():
                first_token = first_token or time.perf_counter()
                tail = (tail + data)[-4096:]
        last_token = time.perf_counter()
        closing = json.loads(tail.split(b"\n\n")[-3].removeprefix(b"data: "))
    usage = closing.get("usage", {})
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (row.input_len, row.output_len):
        raise GenerationFailed(
            f"a request of {row.input_len} and {row.output_len} tokens ended with {closing}"
        )
    return Timing(sent, first_token, last_token, [], usage["prompt_tokens_details"]["cached_tokens"])


async def require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = " ".join((await response.text(errors="replace")).split())
        raise GenerationFailed(f"{response.url.path} answered {response.status}: {text:.500}")


@contextmanager
def failures() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientError as error:
        raise GenerationFailed(f"a request failed: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise GenerationFailed(f"the answer is not in OpenAI's format ({error!r})") from None
