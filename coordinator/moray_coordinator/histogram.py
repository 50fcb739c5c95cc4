"""Counts of values by size, for Prometheus."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

TOKEN_BOUNDS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]


class Histogram:
    """Unlike prometheus_client's, it takes many equal values in one call, and no lock."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.total += value * times

    def buckets(self) -> Iterator[tuple[str, int]]:
        so_far = 0
        for bound, count in zip([*map(float, self._bounds), "+Inf"], self._counts, strict=True):
            so_far += count
            yield str(bound), so_far
