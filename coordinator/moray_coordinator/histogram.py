"""Counts of values by size, for Prometheus."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

# vLLM's bounds, so that the two servers' series can be added up.
TOKEN_BOUNDS = [digit * 10**power for power in range(8) for digit in (1, 2, 5)]  # Up to the context.
SAMPLE_BOUNDS = TOKEN_BOUNDS[:5]
STEP_BOUNDS = [1, *(2**power for power in range(3, 15))]
_MINUTES = [60 * count for count in (1, 2, 4, 8, 16, 32, 128)]
REQUEST_SECONDS = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, *_MINUTES]
_WAITS = [0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
FIRST_TOKEN_SECONDS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, *_WAITS, 160, 640, 2560]
TOKEN_SECONDS = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, *_WAITS]


class Histogram:
    """Unlike prometheus_client's, it takes many equal values in one call, and no lock."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.total += value * times

    def buckets(self, context: int) -> Iterator[tuple[str, int]]:
        so_far = 0
        for bound, count in zip([*map(str, map(float, self._bounds)), "+Inf"], self._counts, strict=True):
            so_far += count
            if self._bounds is not TOKEN_BOUNDS or not context < float(bound) < math.inf:
                yield bound, so_far
