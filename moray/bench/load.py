"""Runs a row against a server over gRPC, and times it as a client sees it."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass

import grpc

from moray._messages import moray_errors
from moray.bench.rows import Row
from moray_coordinator.errors import GenerationFailed
from moray_protos import inference_pb2 as pb
from moray_protos.inference_pb2_grpc import InferenceStub


@dataclass(frozen=True)
class _Timing:
    first_token: float
    last_token: float


async def measure_row(channel: grpc.aio.Channel, row: Row, vocab_size: int) -> dict[str, float | None]:
    stub = InferenceStub(channel)
    sampling = pb.Sampling(max_tokens=row.output_len, temperature=0, ignore_eos=True)
    generator = random.Random(repr(row))
    prompts = (generator.choices(range(vocab_size), k=row.input_len) for _ in range(row.concurrency))
    requests = [pb.GenerateRequest(tokens=pb.TokenIds(ids=ids), sampling=sampling) for ids in prompts]

    start = time.perf_counter()
    with moray_errors():
        timings = await asyncio.gather(*(_time_request(stub, request) for request in requests))
    seconds = max(timing.last_token for timing in timings) - start

    to_first = [timing.first_token - start for timing in timings]
    # A chunk may hold several tokens, so the time between tokens is each request's mean.
    gaps = row.output_len - 1
    between = [(timing.last_token - timing.first_token) / gaps for timing in timings if gaps]
    return {
        "tok_s": round(row.counted_tokens / seconds, 1),
        "seconds": round(seconds, 3),
        "ttft_ms": _milliseconds(statistics.median(to_first)),
        "ttft_max_ms": _milliseconds(max(to_first)),
        "itl_ms": _milliseconds(statistics.median(between)) if between else None,
        "itl_max_ms": _milliseconds(max(between)) if between else None,
    }


async def _time_request(stub: InferenceStub, request: pb.GenerateRequest) -> _Timing:
    tokens, first_token = 0, 0.0
    call = stub.GenerateStream(request)
    while (response := await call.read()) is not grpc.aio.EOF:
        if not tokens:
            first_token = time.perf_counter()
        tokens += len(response.token_ids)
    if tokens != request.sampling.max_tokens:
        raise GenerationFailed(f"a request gave {tokens} tokens instead of {request.sampling.max_tokens}")
    return _Timing(first_token, time.perf_counter())


def _milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 3)
