"""Decides when a stream with new tokens is woken.

A message costs far more than a token. So streams have turns at an even rate, and gather tokens while they
wait. The rate is the least that brings each its turn within HOLD_SECONDS; a few streams never wait at all.
Nothing gathers between two steps, so the turns that fall before the next step are all taken after this one.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

HOLD_SECONDS = 0.045
LEAST_WAKES_PER_SECOND = 4000
_TICK_SECONDS = 0.001
_BURST = 16
# grpc.aio needs one pass of the event loop for each finished operation. The spare passes are for new calls
# and replicas' updates, which would otherwise queue behind all streams.
_PASSES_PER_WRITE = 1.25


class Pacer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._waiting: OrderedDict[Callable[[], None], bool] = OrderedDict()
        self._longest_line = 0  # Since the line was last empty.
        self._next_turn_at = self._last_step_at = self._next_step_at = clock()
        self._has_new_step = self._is_waking = False
        self._alarm: asyncio.TimerHandle | None = None

    def schedule(self, wake: Callable[[], None], writes_grpc: bool = False) -> None:
        self._waiting[wake] = writes_grpc
        if not self._has_new_step:
            self._has_new_step = True
            asyncio.get_running_loop().call_soon(self._note_step)

    def cancel(self, wake: Callable[[], None]) -> None:
        """On a busy loop, short replies can end faster than turns come, and would fill the line."""
        self._waiting.pop(wake, None)

    def _note_step(self) -> None:
        self._has_new_step = False
        self._longest_line = max(self._longest_line, len(self._waiting))
        now = self._clock()
        self._next_step_at, self._last_step_at = now + min(now - self._last_step_at, HOLD_SECONDS), now
        # Unused turns are kept for a while. Those taken early, for a wrong guess, must delay no one.
        self._next_turn_at = min(max(self._next_turn_at, now - HOLD_SECONDS), now + _TICK_SECONDS)
        if self._alarm:
            self._alarm.cancel()
        if not self._is_waking:
            self._wake_burst(asyncio.get_running_loop())

    def _wake_burst(self, loop: asyncio.AbstractEventLoop, after_passes: float = 0) -> None:
        if after_passes > 0:
            loop.call_soon(self._wake_burst, loop, after_passes - 1)
            return
        self._is_waking, now, writes = False, self._clock(), 0
        horizon = max(now, self._next_step_at)
        interval = 1 / max(LEAST_WAKES_PER_SECOND, self._longest_line / HOLD_SECONDS)
        for _ in range(_BURST):
            if not self._waiting:
                self._longest_line = 0
                return
            if self._next_turn_at > horizon:
                self._alarm = loop.call_later(
                    self._next_turn_at - now + _TICK_SECONDS, self._wake_burst, loop
                )
                return
            wake, writes_grpc = self._waiting.popitem(last=False)
            self._next_turn_at += interval
            writes += writes_grpc
            wake()
        self._is_waking = True
        loop.call_soon(self._wake_burst, loop, writes * _PASSES_PER_WRITE)
