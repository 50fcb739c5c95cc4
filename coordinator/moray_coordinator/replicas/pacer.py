"""Decides when a stream with new tokens is woken.

A message costs far more than a token. So streams have turns at an even rate, and gather tokens while they
wait. The rate is the most that leaves the event loop time for new calls, but always enough to bring each
stream its turn within HOLD_SECONDS; a few streams never wait at all.

Nothing gathers between two steps, so the turns that fall before the next step are all taken after this one.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

HOLD_SECONDS = 0.045
LEAST_WAKES_PER_SECOND = 4000
_BUSY_SHARE = 0.8  # Of the loop's time. Past it, new calls and replicas' updates begin to queue.
_LOAD_WINDOW_SECONDS = 0.1
_TICK_SECONDS = 0.001
_BURST = 16
# grpc.aio needs one pass of the event loop for each finished operation. The spare passes are for new calls
# and replicas' updates, which would otherwise queue behind all streams.
_PASSES_PER_WRITE = 1.25

Clock = Callable[[], float]


class _Allowance:
    """How many wakes a second would keep the loop busy for _BUSY_SHARE of its time.

    All its work is charged to the wakes. That guesses low on an idle loop, and is right at the aim.
    """

    def __init__(self, now: float, cpu_clock: Clock) -> None:
        self.wakes_per_second = 0.0
        self.wakes = 0  # In this window.
        self._cpu_clock = cpu_clock
        self._began, self._cpu_began = now, cpu_clock()

    def update(self, now: float) -> None:
        if now - self._began >= _LOAD_WINDOW_SECONDS:
            cpu = self._cpu_clock()
            self.wakes_per_second = _BUSY_SHARE * self.wakes / max(cpu - self._cpu_began, _TICK_SECONDS)
            self.wakes, self._began, self._cpu_began = 0, now, cpu


class Pacer:
    def __init__(self, clock: Clock = time.monotonic, cpu_clock: Clock = time.thread_time) -> None:
        self._clock = clock
        self._allowance = _Allowance(clock(), cpu_clock)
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
        self._allowance.update(now)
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
        needed = max(LEAST_WAKES_PER_SECOND, self._longest_line / HOLD_SECONDS)
        interval = 1 / max(needed, self._allowance.wakes_per_second)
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
            self._allowance.wakes += 1
            writes += writes_grpc
            wake()
        self._is_waking = True
        loop.call_soon(self._wake_burst, loop, writes * _PASSES_PER_WRITE)
