"""How every kernel figure is taken: the median of CUDA-graph replays, with L2 flushed before each."""

import functools
import statistics
from collections.abc import Callable

import torch

from moray_kernels.cuda.capture import capture


@functools.cache
def _capturing_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def microseconds(
    step: Callable[[], object],
    repeats: int = 30,
    cycle: int = 1,
    advance: Callable[[], object] = lambda: None,
) -> float:
    """With a `cycle`, each sample is the mean of that many replays, for steps whose cost is periodic.

    `advance` is the host's bookkeeping after each step, and is not timed.
    """
    step()
    advance()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capturing_stream()), capture() as graph:
        step()
    flush = torch.zeros(64 << 20, dtype=torch.int32, device="cuda")
    times = []
    for _ in range(repeats * cycle):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.max()  # a read, so that no dirty line is written back inside the timed region
        start.record()
        graph.replay()
        end.record()
        advance()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    samples = [statistics.mean(times[first : first + cycle]) for first in range(0, len(times), cycle)]
    return round(statistics.median(samples), 1)
