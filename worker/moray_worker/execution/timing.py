"""Times decode steps at a chosen context, through the same scheduler and loop that serve requests."""

import random
import time

from moray_kernels.cuda import profiling
from moray_worker.contract.request import Reason, Request
from moray_worker.contract.sampling import Sampling
from moray_worker.execution.engine import Engine
from moray_worker.scheduling.pools import PAGE_TOKENS, pages_for

_GREEDY = Sampling()
_UNTIMED_STEPS = 4
_PROFILED_STEPS = 8  # One write cycle of the deferred SSU.


class TimingError(Exception):
    """Why these steps cannot be timed."""


def time_decode(engine: Engine, rows: int, context: int, steps: int, sampling: Sampling = _GREEDY) -> float:
    """Seconds for `steps` steps of `rows` rows that each start with `context` tokens behind them."""
    max_tokens = _UNTIMED_STEPS + steps
    _check_room(engine, rows, context, context + 1 + max_tokens)
    generator = random.Random(0)
    # Different last tokens, so that the rows choose different experts.
    prompts = ([0] * context + [generator.randrange(engine.runner.model.vocab_size)] for _ in range(rows))
    # Noise must not get into the cache.
    uncached = (sampling.model_copy(update={"seed": row, "skip_prefix_cache": True}) for row in range(rows))
    requests = [
        Request(row, next(prompts), max_tokens, each, label="timing") for row, each in enumerate(uncached)
    ]
    endings, times = engine.scheduler.submit_on_noise(requests), []
    # A call returns when the step before it is done, so the first call marks no step's end.
    endings += engine.step().endings
    while engine.busy:
        endings += engine.step().endings
        times.append(time.perf_counter())
    if failures := [ending.message for ending in endings if ending.reason is not Reason.LENGTH]:
        raise TimingError(failures[0])
    return times[-1] - times[_UNTIMED_STEPS - 1]


def profile_decode(
    engine: Engine, rows: int, context: int, sampling: Sampling = _GREEDY
) -> dict[str, tuple[float, float]]:
    """For each part of such a step, its seconds on rank 0's GPU, and its floor at that card's ceilings."""
    device = engine.runner.operations.device
    if device.type != "cuda":
        raise TimingError("--profile needs a GPU")
    launches = profiling.trace(lambda: time_decode(engine, rows, context, _PROFILED_STEPS, sampling))
    ceilings = profiling.measure_ceilings(device)
    floors = dict.fromkeys(profiling.PARTS, 0.0)
    for cost in engine.runner.model.costs(rows, context, sampling.is_greedy):
        floors[cost.part] += ceilings.least_seconds(cost.moved_bytes, cost.flops)
    seconds = profiling.seconds_by_part(launches, _PROFILED_STEPS)
    return {part: (seconds[part], floors[part]) for part in profiling.PARTS}


def _check_room(engine: Engine, rows: int, context: int, length: int) -> None:
    limits = engine.runner.limits
    if engine.scheduler.running or engine.scheduler.waiting:
        raise TimingError("requests are running")
    if not 1 <= rows <= limits.step_rows:
        raise TimingError(f"rows must be 1 to {limits.step_rows}; see --max-num-seqs")
    if context < 1 or length > limits.max_model_len:
        most = limits.max_model_len - (length - context)
        raise TimingError(f"the context must be 1 to {most} tokens; see --max-model-len")
    # Admission keeps a page in hand for each running row.
    if (pages := rows * max(pages_for(length), pages_for(context + 1) + 1)) > limits.pages:
        raise TimingError(
            f"{rows} rows at that context need a KV cache of {pages * PAGE_TOKENS} tokens, "
            f"and it holds {limits.pages * PAGE_TOKENS}"
        )
    while engine.busy:
        engine.step()
