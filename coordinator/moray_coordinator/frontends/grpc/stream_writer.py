"""Writes a call's chunks to its gRPC stream, without waking the call's task for each.

A task would be resumed twice for every message, through all of grpc.aio's coroutines: once for the tokens,
and once when the write is over. Here one turn from the pacer starts a write, and the next collects it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from moray_coordinator.generation.reply import Replies, Reply
from moray_coordinator.generation.request import Chunk

MakeMessage = Callable[[int, Chunk, Reply], Any]
Write = Callable[[Any], Awaitable[None]]

_MANY_LOGPROBS = 1024


def has_many_logprobs(*chunks: Chunk) -> bool:
    """So many that other streams would pause while their message is made."""
    return sum(len(chunk.logprobs) + len(chunk.prompt_logprobs) for chunk in chunks) > _MANY_LOGPROBS


async def made(make_message: MakeMessage, index: int, chunk: Chunk, replies: Replies) -> Any:
    about = index, chunk, replies.all[index]
    return await asyncio.to_thread(make_message, *about) if has_many_logprobs(chunk) else make_message(*about)


async def send_stream(replies: Replies, make_message: MakeMessage, write: Write) -> None:
    """Returns when the last chunk is written. `write` may await futures, but may run in no task."""
    for reply in replies.all:
        reply.generation.streams_over_grpc = True
    if replies.sampling.prompt_logprobs is None:
        return await _StreamWriter(replies, make_message, write).run()
    async for index, chunk in replies:
        await write(await made(make_message, index, chunk, replies))


class _StreamWriter:
    def __init__(self, replies: Replies, make_message: MakeMessage, write: Write) -> None:
        self._replies = replies
        self._make_message = make_message
        self._write = write
        self._loop = asyncio.get_running_loop()
        self._is_over = False
        self._steps = self._write_all()
        self._open_write: asyncio.Future[None] | None = None
        self._outcome: asyncio.Future[None] = self._loop.create_future()

    async def run(self) -> None:
        self._replies.listener = self._advance
        try:
            self._advance()
            await self._outcome
        finally:
            self._is_over = True
            self._advance()  # gRPC frees a message only when its write is collected.

    def _write_all(self) -> Generator[asyncio.Future[None] | None, None, None]:
        """Yields the future that a write waits for, and None at any other pause."""
        while self._replies.unfinished and not self._is_over:
            if (taken := self._replies.take()) is None:
                yield None
                continue
            message = self._make_message(*taken, self._replies.all[taken[0]])
            # The streams of one burst all make their messages before any writes, because this
            # code is much slower when a system call comes between each run of it and the next.
            self._loop.call_soon(self._advance)
            yield None
            if self._outcome.cancelled():
                return
            yield from self._write(message).__await__()

    def _advance(self, _: object = None) -> None:
        """Safe to call at any time."""
        if self._open_write is None or self._open_write.done():
            try:
                self._open_write = next(self._steps)
            except Exception as error:
                self._end(error)
                return
        if self._open_write and (self._replies.with_news or self._is_over or not self._replies.unfinished):
            self._open_write.remove_done_callback(self._advance)
            self._open_write.add_done_callback(self._advance)

    def _end(self, error: Exception) -> None:
        if self._outcome.done():
            return
        if isinstance(error, StopIteration):
            self._outcome.set_result(None)
        else:
            self._outcome.set_exception(error)
