"""Turns the arrivals of streamed replies into rates and percentiles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from moray.bench.load import Figures, milliseconds

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Reply:
    sent: float
    arrivals: dict[float, int]
    """When each chunk came, in order, and its size: in tokens if the server names them, else in text."""
    tokens: int
    cached_tokens: int | None = None
    token_ids: Sequence[int] = ()

    @property
    def first(self) -> float:
        return next(iter(self.arrivals))

    @property
    def last(self) -> float:
        return next(reversed(self.arrivals))

    def tokens_between(self, start: float, end: float) -> float:
        inside = sum(size for time, size in self.arrivals.items() if start <= time <= end)
        return self.tokens * inside / sum(self.arrivals.values())


def summarize(replies: Sequence[Reply], start: float, end: float) -> Figures:
    """The rate counts what arrived from `start` to `end`, and the rest is of the requests sent then."""
    timed = [reply for reply in replies if start <= reply.sent <= end]
    series = {
        "ttft": [reply.first - reply.sent for reply in timed],
        "tpot": [(reply.last - reply.first) / (reply.tokens - 1) for reply in timed if reply.tokens > 1],
        "gap": [
            b - a for reply in replies for a, b in itertools.pairwise(reply.arrivals) if start <= b <= end
        ],
    }
    cached = [reply.cached_tokens for reply in timed if reply.cached_tokens is not None]
    figures: Figures = {
        "requests": len(timed),
        "seconds": round(end - start, 3),
        "tok_s": round(sum(reply.tokens_between(start, end) for reply in replies) / (end - start), 1),
        "cached_tokens": round(sum(cached) / len(cached)) if cached else None,
    }
    for name, seconds in series.items():
        seconds.sort()
        figures |= {f"{name}_p{percent}_ms": _percentile(seconds, percent) for percent in PERCENTILES}
    return figures


def _percentile(ordered: list[float], percent: int) -> float | None:
    """By nearest rank, so it is always a time that was seen."""
    return milliseconds(ordered[math.ceil(percent * len(ordered) / 100) - 1]) if ordered else None
