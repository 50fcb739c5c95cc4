"""Chooses among kernels by timing them on this card, and remembers the answers."""

import contextlib
import functools
import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence

import torch

from moray_kernels.cuda.build import cache_folder
from moray_kernels.cuda.capture import capture
from moray_kernels.cuda.card import Card

LONGEST_TIMED = 1024
"""Tokens. Past it the best guess is good, and timing is slow."""

_log = logging.getLogger(__name__)
_REPEATS = 5


def bucket(tokens: int) -> int:
    """Sizes that share a choice: 1, 2, 4, 8, 16, 24, 32, 48, 64, and then four in each doubling."""
    if tokens > LONGEST_TIMED:
        return math.ceil(tokens / 64) * 64
    power = 1 << (tokens - 1).bit_length()
    step = power if power <= 16 else power // 4 if power <= 64 else power // 8
    return math.ceil(tokens / step) * step


def _captured(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """As a graph, so that the host's share of a launch, which differs between candidates, is not timed."""
    call()  # compiles, and makes workspaces
    with capture() as graph:
        call()
    return graph


def _timed(graph: torch.cuda.CUDAGraph, ballast: torch.Tensor) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    ballast.sum()
    start.record()
    graph.replay()
    end.record()
    return start, end


class Tuner:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._file = (
            cache_folder() / "tuning" / f"{hashlib.sha256(card.fingerprint.encode()).hexdigest()[:16]}.json"
        )
        self._times = self._read()

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._card.device)  # the default stream cannot be captured

    def times(
        self, key: str, names: Sequence[str], prepare: Callable[[], Mapping[str, Callable[[], object]]]
    ) -> dict[str, float]:
        """Microseconds for each name. Unless they are known, `prepare` makes a call to time for each.

        They are logged, fastest first.
        """
        if set(self._times.get(key, ())) != set(names):
            self._times[key] = self._measure(prepare())
            self._write()
        _log.debug("%s: %s", key, sorted(self._times[key].items(), key=lambda each: each[1]))
        return self._times[key]

    def knows(self, key: str) -> bool:
        return key in self._times

    def _measure(self, calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        # Reading this empties L2, as a real step would, and keeps the GPU busy while the host launches.
        ballast = torch.empty(self._card.l2_bytes, dtype=torch.float32, device=self._card.device)
        torch.cuda.synchronize(self._card.device)
        with torch.cuda.stream(self._stream):
            graphs = {name: _captured(call) for name, call in calls.items()}
            events = {
                name: [_timed(graph, ballast) for _ in range(_REPEATS)] for name, graph in graphs.items()
            }
        torch.cuda.synchronize(self._card.device)
        return {
            name: round(1000 * min(start.elapsed_time(end) for start, end in pairs), 2)
            for name, pairs in events.items()
        }

    def _read(self) -> dict[str, dict[str, float]]:
        try:
            stored = json.loads(self._file.read_text("utf-8"))
            return {key: times for key, times in stored.items() if all(0 < t < 1e9 for t in times.values())}
        except (OSError, ValueError, TypeError, AttributeError, RecursionError):
            return {}  # missing or damaged: measure again

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # a read-only cache only costs the next start some time
            self._file.parent.mkdir(parents=True, exist_ok=True)
            draft = self._file.with_suffix(f".{os.getpid()}.{id(self)}")
            draft.write_text(json.dumps(self._read() | self._times, indent=1))
            draft.replace(self._file)
