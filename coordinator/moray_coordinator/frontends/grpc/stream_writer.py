"""Writes a call's chunks to its gRPC stream, without waking the call's task for each.

A task would be resumed twice for every message, through all of grpc.aio's coroutines: once for the tokens,
and once when the write is over. Here one turn from the pacer starts a write, and the next collects it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
from typing import Any

from moray_coordinator.generation.reply import Reply
from moray_coordinator.generation.request import Chunk


class StreamWriter:
    def __init__(
        self,
        replies: Sequence[Reply],
        make_message: Callable[[int, Chunk, Reply], Any],
        write: Callable[[Any], Awaitable[None]],
    ) -> None:
        """`write` may await futures, but runs in no task."""
        self._replies = replies
        self._make_message = make_message
        self._write = write
        self._loop = asyncio.get_running_loop()
        self._unfinished = len(replies)
        self._with_news = dict.fromkeys(range(len(replies)))  # Indices, in the order of their news.
        self._steps = self._write_all()
        self._open_write: asyncio.Future[None] | None = None
        self._outcome: asyncio.Future[None] = self._loop.create_future()

    async def run(self) -> None:
        """Returns when the last chunk is written. One reply's failure fails the call."""
        for index, reply in enumerate(self._replies):
            reply.pace_for_grpc(partial(self._hear, index))
        try:
            self._advance()
            await self._outcome
        finally:
            self._unfinished = 0
            self._advance()  # gRPC frees a message only when its write is collected.

    def _write_all(self) -> Generator[asyncio.Future[None] | None, None, None]:
        """Yields the future that a write waits for, and None at any other pause."""
        while self._unfinished:
            if not self._with_news:
                yield None
                continue
            index = next(iter(self._with_news))
            del self._with_news[index]
            reply = self._replies[index]
            if chunk := reply.take_chunk():
                if chunk.finish_reason:
                    self._unfinished -= 1
                elif reply.has_ended:  # It failed after these tokens.
                    self._with_news[index] = None
                message = self._make_message(index, chunk, reply)
                # The streams of one burst all make their messages before any writes, because this
                # code is much slower when a system call comes between each run of it and the next.
                self._loop.call_soon(self._advance)
                yield None
                reply.count_as_sent(chunk)
                if self._outcome.cancelled():
                    return
                yield from self._write(message).__await__()

    def _hear(self, index: int) -> None:
        self._with_news[index] = None
        self._advance()

    def _advance(self, _: object = None) -> None:
        """Safe to call at any time."""
        if self._open_write is None or self._open_write.done():
            try:
                self._open_write = next(self._steps)
            except Exception as error:
                self._end(error)
                return
        if self._open_write and (self._with_news or not self._unfinished):
            self._open_write.remove_done_callback(self._advance)
            self._open_write.add_done_callback(self._advance)

    def _end(self, error: Exception) -> None:
        if self._outcome.done():
            return
        if isinstance(error, StopIteration):
            self._outcome.set_result(None)
        else:
            self._outcome.set_exception(error)
