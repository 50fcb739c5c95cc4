import asyncio
import functools

import pytest

from moray_coordinator.replicas.pacer import Pacer
from moray_coordinator.replicas.watchdog import Watchdog
from moray_protos.replica_pb2 import Heartbeat


def hold_times(streams, steps, step_seconds):
    """For each wake, how long it was held, on a clock that only reading it advances."""
    now, held, waiting = 0.0, [], set()

    def clock():
        nonlocal now
        now += 0.00005
        return now

    def wake(stream, since):
        waiting.remove(stream)
        held.append(now - since)

    async def run():
        nonlocal now
        pacer = Pacer(clock)
        for step in range(1, steps + 1):
            while waiting and now < step * step_seconds:
                await asyncio.sleep(0)
            now = max(now, step * step_seconds)
            for stream in set(range(streams)) - waiting:
                waiting.add(stream)
                pacer.schedule(functools.partial(wake, stream, now))

    asyncio.run(run())
    return held


def test_a_lone_stream_is_woken_for_every_token_at_once():
    held = hold_times(streams=1, steps=101, step_seconds=0.001)
    assert len(held) >= 100
    assert max(held) < 0.001


def test_many_streams_get_several_tokens_a_wake_and_none_waits_50_ms():
    held = hold_times(streams=512, steps=20, step_seconds=0.01)
    assert 512 * 3 < len(held) < 512 * 20 / 3
    assert max(held) < 0.05


@pytest.mark.parametrize(
    ("heartbeat", "seconds", "problem"),
    [
        (lambda n: Heartbeat(planned_steps=5, finished_steps=[5, 5]), None, None),
        (lambda n: Heartbeat(planned_steps=n + 2, finished_steps=[n + 1, n]), None, None),
        (lambda n: None, 9, "rank 0 has been silent for 8 s"),
        (lambda n: Heartbeat(silent_seconds=[0, n]), 9, "rank 1 has been silent for 8 s"),
        (lambda n: Heartbeat(planned_steps=2, finished_steps=[2, 1]), 31, "a step has not finished in 30 s"),
    ],
    ids=["idle", "busy", "mute", "frozen rank", "stuck step"],
)
def test_the_watchdog_tells_dead_from_busy(heartbeat, seconds, problem):
    watchdog = Watchdog(rank_timeout_seconds=8, step_timeout_seconds=30)
    for second in range(1, 100):
        if (heard := heartbeat(second)) is not None:
            watchdog.hear(heard)
        assert watchdog.check_after(1) == (problem if second == seconds else None)
        if second == seconds:
            break
