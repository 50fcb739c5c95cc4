"""The workloads. Their lengths are the same in every run, and their tokens never, so none is cached."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, NamedTuple, Protocol

from moray.bench.load import Figures
from moray.bench.rows import STANDARD_LENGTH
from moray.bench.serving.figures import Reply, summarize

_RAMP_SHARE = 0.25
_LONGEST_CHAT_MESSAGE = 2048
_AGENT_HISTORY, _AGENT_MESSAGE, _AGENT_REPLY = 30_000, 300, 150
_FIRST_TOKEN_REPEATS = 20
_LONG_PROMPT_REPLY = 256


class Ask(Protocol):
    async def __call__(self, prompt: list[int], tokens: int, *, with_ids: bool = False) -> Reply: ...


class Load:
    def __init__(self, ask: Ask, vocab_size: int, seconds: float) -> None:
        self._ask, self._seconds = ask, seconds
        self._ids = range(vocab_size // 30, vocab_size)  # The first are often special.

    async def burst(
        self, requests: int, tokens: int = STANDARD_LENGTH, prompt: int = STANDARD_LENGTH
    ) -> Figures:
        prompts = [self._text(prompt) for _ in range(requests)]
        return _whole(await _together(self._ask(each, tokens) for each in prompts))

    async def first(self, length: int) -> Figures:
        replies = [await self._ask(self._text(length), 1) for _ in range(1 + _FIRST_TOKEN_REPEATS)]
        return _whole(replies[1:])

    async def long(self, length: int) -> Figures:
        return await self.burst(1, _LONG_PROMPT_REPLY, length)

    async def chat(self, clients: int) -> Figures:
        lengths = [random.Random(client) for client in range(clients)]

        async def turn(client: int) -> Reply:
            draws = (4 + int(lengths[client].lognormvariate(5.4, 0.9)) for _ in range(2))
            prompt, tokens = (min(_LONGEST_CHAT_MESSAGE, draw) for draw in draws)
            return await self._ask(self._text(prompt), tokens)

        return await self._steadily(clients, turn)

    async def agent(self, clients: int, history: int = _AGENT_HISTORY) -> Figures:
        histories = [self._text(history) for _ in range(clients)]
        # The first replies differ in length, so that the clients do not move in step.
        lengths = [
            itertools.chain([1 + _AGENT_REPLY * client // clients], itertools.repeat(_AGENT_REPLY))
            for client in range(clients)
        ]

        async def turn(client: int) -> Reply:
            histories[client] += self._text(_AGENT_MESSAGE)
            reply = await self._ask(histories[client], next(lengths[client]), with_ids=True)
            histories[client] += reply.token_ids or self._text(reply.tokens)
            return reply

        await _together(self._ask(each, 1) for each in histories)
        return await self._steadily(clients, turn)

    async def _steadily(self, clients: int, turn: Callable[[int], Awaitable[Reply]]) -> Figures:
        """Replies that are open at the end run on, since only their ends say how many tokens they had."""
        start = time.perf_counter() + _RAMP_SHARE * self._seconds
        end, replies = start + self._seconds, []

        async def converse(client: int) -> None:
            while time.perf_counter() < end:
                replies.append(await turn(client))

        await _together(map(converse, range(clients)))
        return summarize(replies, start, end)

    def _text(self, length: int) -> list[int]:
        return random.choices(self._ids, k=length)


async def _together(calls: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """The first failure ends the others, which would otherwise load the server during the next row."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def _whole(replies: list[Reply]) -> Figures:
    return summarize(replies, min(reply.sent for reply in replies), max(reply.last for reply in replies))


class Kind(NamedTuple):
    run: Callable[..., Awaitable[Figures]]
    numbers: tuple[str, ...]
    """What follows its name. All but the first may be left out."""


KINDS = {
    "chat": Kind(Load.chat, ("CLIENTS",)),
    "agent": Kind(Load.agent, ("CLIENTS", "HISTORY")),
    "first": Kind(Load.first, ("IN",)),
    "long": Kind(Load.long, ("IN",)),
    "burst": Kind(Load.burst, ("REQUESTS", "OUT", "IN")),
}
