"""Chooses among kernels by timing them on this card, and remembers the answers."""

import contextlib
import functools
import hashlib
import json
import logging
import math
import statistics
from collections.abc import Callable, Collection, Mapping

import torch

from moray_kernels.cuda.build import cache_folder
from moray_kernels.cuda.capture import capture
from moray_kernels.cuda.card import Card

LONGEST_TIMED = 1024
"""Tokens. Past it the best guess is good, and timing is slow."""

_log = logging.getLogger(__name__)
_REPEATS, _FINALISTS, _FINAL_REPEATS = 3, 4, 9


def bucket(tokens: int) -> int:
    """Sizes that share a choice: 1, 2, 4, 8, then steps of 16 up to 512, and of 32 beyond."""
    if tokens <= 8:
        return 1 << (tokens - 1).bit_length()
    step = 16 if tokens <= 512 else 32
    return math.ceil(tokens / step) * step


def coarse_bucket(tokens: int) -> int:
    """For experts, whose tiles shrink to their tokens: 1, 2, 4, 8, 16, and then two in each doubling."""
    power = 1 << (tokens - 1).bit_length()
    return power * 3 // 4 if 16 < tokens <= power * 3 // 4 else power


def tuned_sizes(most: int) -> list[int]:
    """A size from each bucket of either kind that is timed, or that experts keep a choice for."""
    sizes = {bucket(tokens) for tokens in range(1, min(most, LONGEST_TIMED) + 1)}
    sizes |= {coarse_bucket(tokens) for tokens in range(1, most + 1)}
    return sorted({min(size, most) for size in sizes})


def _captured(call: Callable[[], object], pool: object) -> torch.cuda.CUDAGraph:
    """As a graph, so that the host's share of a launch, which differs between candidates, is not timed."""
    call()  # compiles, and makes workspaces
    with capture(pool) as graph:
        call()
    return graph


def _timed(graph: torch.cuda.CUDAGraph, ballast: torch.Tensor) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    ballast.sum()
    start.record()
    graph.replay()
    end.record()
    return start, end


def _median_times(
    graphs: Mapping[str, torch.cuda.CUDAGraph], ballast: torch.Tensor, repeats: int
) -> dict[str, float]:
    """The graphs take turns, so that a change in the card's clock favours none."""
    turns = [{name: _timed(graph, ballast) for name, graph in graphs.items()} for _ in range(repeats)]
    torch.cuda.current_stream().synchronize()
    return {
        name: round(1000 * statistics.median(turn[name][0].elapsed_time(turn[name][1]) for turn in turns), 2)
        for name in graphs
    }


class Tuner:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._file = (
            cache_folder() / "tuning" / f"{hashlib.sha256(card.fingerprint.encode()).hexdigest()[:16]}.jsonl"
        )
        self._times = self._read()
        self.stopped = False
        """Set once requests are served, since timing would stall them all."""

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._card.device)  # the default stream cannot be captured

    def times(
        self, key: str, names: Collection[str], prepare: Callable[[], Mapping[str, Callable[[], object]]]
    ) -> dict[str, float]:
        """Microseconds for each name. Unless they are known, `prepare` makes a call to time for each.

        They are logged, fastest first.
        """
        if not self.knows(key, names):
            assert not self.stopped, f"{key} would have to be timed"
            self._times[key] = self._measure(prepare())
            self._append(key)
        _log.debug("%s: %s", key, sorted(self._times[key].items(), key=lambda each: each[1]))
        return self._times[key]

    def knows(self, key: str, names: Collection[str]) -> bool:
        return set(self._times.get(key, ())) == set(names)

    def _measure(self, calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        # Reading this empties L2, as a real step would, and keeps the GPU busy while the host launches.
        ballast = torch.empty(self._card.l2_bytes, dtype=torch.float32, device=self._card.device)
        torch.cuda.synchronize(self._card.device)
        with torch.cuda.stream(self._stream):
            pool = torch.cuda.graph_pool_handle()  # They take turns, so can share what they allocate.
            graphs = {name: _captured(call, pool) for name, call in calls.items()}
            times = _median_times(graphs, ballast, _REPEATS)
            finalists = {name: graphs[name] for name in sorted(times, key=times.__getitem__)[:_FINALISTS]}
            return times | _median_times(finalists, ballast, _FINAL_REPEATS)

    def _read(self) -> dict[str, dict[str, float]]:
        """What is missing or damaged is measured again."""
        known: dict[str, dict[str, float]] = {}
        with contextlib.suppress(OSError), self._file.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
                    stored = json.loads(line).items()
                    known |= {key: times for key, times in stored if all(0 < t < 1e9 for t in times.values())}
        return known

    def _append(self, key: str) -> None:
        """All models share the file, so it is never rewritten. The line break ends any torn line before."""
        with contextlib.suppress(OSError):  # a read-only cache only costs the next start some time
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps({key: self._times[key]}))
