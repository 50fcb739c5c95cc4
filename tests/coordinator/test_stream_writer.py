"""The writer against a stream whose writes end when the test says so."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from moray_coordinator.errors import GenerationFailed
from moray_coordinator.frontends.grpc.stream_writer import send_stream
from moray_coordinator.generation.pipeline import OutputPipeline
from moray_coordinator.generation.reply import Replies, Reply
from moray_coordinator.generation.request import ValidRequest
from moray_coordinator.metrics import Metrics
from moray_coordinator.replicas.pool import ReplicaPool
from moray_worker.contract.sampling import Sampling

REQUEST = ValidRequest(0, [1], 99)


class Stream:
    def __init__(self):
        self.messages = []
        self.open_write = None

    async def write(self, message):
        assert self.open_write is None, "gRPC allows one write at a time"
        self.messages.append(message)
        self.open_write = asyncio.get_running_loop().create_future()
        try:
            await self.open_write
        finally:
            self.open_write = None

    async def end_write(self):
        self.open_write.set_result(None)
        await settle()


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@asynccontextmanager
async def call(n=1):
    pool, stream = ReplicaPool(n, failover_seconds=60), Stream()
    replies = [
        Reply(REQUEST, pool, OutputPipeline(None, Sampling(), set()), Metrics("m", pool)) for _ in range(n)
    ]
    with Replies(replies) as entered:
        sending = send_stream(
            entered, lambda i, chunk, _: (i, chunk.token_ids, chunk.finish_reason), stream.write
        )
        yield asyncio.create_task(sending), stream, *pool.held


async def add(generation, *tokens):
    for token in tokens:
        generation.add_token(token)
        await settle()


def test_tokens_gather_behind_an_open_write_and_the_call_ends_after_the_last_write():
    async def check():
        async with call() as (running, stream, generation):
            await add(generation, 1, 2, 3)
            assert stream.messages == [(0, [1], None)]
            await stream.end_write()
            await stream.end_write()
            generation.add_token(4)
            generation.end("length")
            await settle()
            assert stream.messages == [(0, [1], None), (0, [2, 3], None), (0, [4], "length")]
            assert not running.done()
            await stream.end_write()
            assert running.result() is None

    asyncio.run(check())


def test_replies_take_turns_and_a_failure_follows_its_tokens():
    async def check():
        async with call(n=2) as (running, stream, first, second):
            await add(first, 1)
            await add(second, 7)
            await add(first, 2)
            first.end(GenerationFailed("not finite"))
            for _ in range(3):
                await stream.end_write()
            assert stream.messages == [(0, [1], None), (1, [7], None), (0, [2], None)]
            with pytest.raises(GenerationFailed, match="not finite"):
                running.result()

    asyncio.run(check())


def test_a_failed_write_fails_the_call():
    async def check():
        async with call() as (running, stream, generation):
            await add(generation, 1)
            stream.open_write.set_exception(ConnectionError())
            await add(generation, 2)
            assert isinstance(running.exception(), ConnectionError)

    asyncio.run(check())


@pytest.mark.parametrize("write_is_over", [False, True])
def test_a_cancelled_call_collects_its_write_and_starts_no_other(write_is_over):
    # grpc.aio leaks a message that is not collected, and has freed the call when its handler has ended.
    async def check():
        async with call() as (running, stream, generation):
            await add(generation, 1)
            if write_is_over:
                await stream.end_write()
            generation.add_token(2)
            running.cancel()
            await settle()
            if not write_is_over:
                await stream.end_write()
            await add(generation, 3)
            assert running.cancelled()
            assert stream.open_write is None
            assert stream.messages == [(0, [1], None)]

    asyncio.run(check())
