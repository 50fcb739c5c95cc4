"""Runs a row against a server, and times it as a client sees it."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from moray.bench.rows import Row
from moray_coordinator.errors import GenerationFailed
from moray_protos import inference_pb2 as pb
from moray_protos.inference_pb2_grpc import InferenceStub

Figures = dict[str, float | None]


@dataclass(frozen=True)
class Timing:
    sent: float
    first_token: float
    last_token: float
    tokens: list[int]
    cached_tokens: int


Requests = list[Callable[[], Awaitable[Timing]]]


async def measure_row(
    stub: InferenceStub, row: Row, vocab_size: int, cache_salt: str | None = None
) -> Figures:
    """Sends all the row's requests at once. Without a salt they skip the prefix cache."""
    options = {"temperature": row.temperature, "top_p": row.top_p, "cache_salt": cache_salt}

    def make_requests(seed: str) -> Requests:
        generator = random.Random(seed)
        prompts = (generator.choices(range(vocab_size), k=row.input_len) for _ in range(row.concurrency))
        return [partial(time_request, stub, request_of(ids, row.output_len, **options)) for ids in prompts]

    return await measure_requests(row, make_requests)


async def measure_requests(row: Row, make_requests: Callable[[str], Requests]) -> Figures:
    """`make_requests` takes a seed for the prompts."""
    if row.repeats == 1:
        return await _run_once(row, make_requests(repr(row)))
    # Each run has its own prompts, so that none is served from the prefix cache.
    seeds = [f"{row} {run}" for run in range(row.repeats + 1)]
    _, *runs = [await _run_once(row, make_requests(seed)) for seed in seeds]
    series = {key: [figure for run in runs if (figure := run[key]) is not None] for key in runs[0]}
    means = {key: round(statistics.mean(figures), 3) if figures else None for key, figures in series.items()}
    return means | {"tok_s_stdev": round(statistics.stdev(series["tok_s"]), 1)}


def request_of(prompt: list[int], tokens: int, **options: Any) -> pb.GenerateRequest:
    """Greedy unless told otherwise. Without a salt it skips the prefix cache."""
    usual = {"temperature": 0, "ignore_eos": True, "skip_prefix_cache": not options.get("cache_salt")}
    return pb.GenerateRequest(tokens={"ids": prompt}, sampling=usual | options | {"max_tokens": tokens})


async def _run_once(row: Row, requests: Requests) -> Figures:
    start = time.perf_counter()
    timings = await asyncio.gather(*(send() for send in requests))
    seconds = max(timing.last_token for timing in timings) - start

    to_first = [timing.first_token - start for timing in timings]
    # A chunk may hold several tokens, so the time between tokens is each request's mean.
    gaps = row.output_len - 1
    between = [(timing.last_token - timing.first_token) / gaps for timing in timings if gaps]
    return {
        "tok_s": round(row.counted_tokens / seconds, 1),
        "seconds": round(seconds, 3),
        "ttft_ms": milliseconds(statistics.median(to_first)),
        "ttft_max_ms": milliseconds(max(to_first)),
        "itl_ms": milliseconds(statistics.median(between)) if between else None,
        "itl_max_ms": milliseconds(max(between)) if between else None,
    }


async def time_request(stub: InferenceStub, request: pb.GenerateRequest) -> Timing:
    tokens: list[int] = []
    sent, first_token, cached_tokens = time.perf_counter(), 0.0, 0
    call = stub.GenerateStream(request)
    while (response := await call.read()) is not grpc.aio.EOF:
        if not tokens:
            first_token = time.perf_counter()
        tokens += response.token_ids
        if response.finish_reason:
            cached_tokens = response.usage.cached_tokens
    if len(tokens) != (wanted := request.sampling.max_tokens):
        raise GenerationFailed(f"a request gave {len(tokens)} tokens instead of {wanted}")
    return Timing(sent, first_token, time.perf_counter(), tokens, cached_tokens)


def milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 3)
