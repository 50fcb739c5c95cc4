"""The replies to one call: several prompts, or several samples of one."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import Any, NamedTuple

from moray_coordinator.generation.reply import JoinedChunks, Reply
from moray_coordinator.generation.request import Chunk


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


class Replies:
    """Entering it submits all of them or none, and leaving it frees them. One's failure fails the call."""

    def __init__(self, replies: list[Reply]) -> None:
        self.all = replies

    def __enter__(self) -> "Replies":
        with ExitStack() as stack:
            for reply in self.all:
                stack.enter_context(reply)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def usage(self) -> Usage:
        """So far. The samples of a prompt count it once."""
        first_samples = self.all[:: self.all[0].request.n]
        return Usage(
            sum(len(reply.request.prompt) for reply in first_samples),
            sum(reply.completion_tokens for reply in self.all),
            sum(reply.cached_tokens for reply in first_samples),
            sum(reply.reasoning_tokens for reply in self.all),
        )

    async def chunks(self) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Each chunk as it comes, with the index of its reply."""
        if len(self.all) == 1:
            async for chunk in self.all[0]:
                yield 0, chunk
            return
        arrivals: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue(1)

        async def forward(index: int, reply: Reply) -> None:
            try:
                async for chunk in reply:
                    await arrivals.put((index, chunk))
            except Exception as error:
                await arrivals.put((index, error))

        tasks = [asyncio.create_task(forward(*each)) for each in enumerate(self.all)]
        self._stack.callback(lambda: [task.cancel() for task in tasks])
        unfinished = len(tasks)
        while unfinished:
            index, arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            unfinished -= bool(arrival.finish_reason)
            yield index, arrival

    async def wholes(self) -> list[Chunk]:
        joined = [JoinedChunks() for _ in self.all]
        async with aclosing(self.chunks()) as chunks:
            async for index, chunk in chunks:
                joined[index].add(chunk)
        return [each.whole() for each in joined]
