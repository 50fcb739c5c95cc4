import asyncio
import functools
import selectors
import weakref
from contextlib import closing

import pytest

from moray_coordinator.replicas.pacer import Pacer
from moray_coordinator.replicas.pool import ReplicaPool
from moray_coordinator.replicas.watchdog import Watchdog
from moray_protos.replica_pb2 import Heartbeat
from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from tests.coordinator.harness import run


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Its clock moves only when it would sleep, and by a microsecond a turn."""

    def __init__(self):
        self.now = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self._sleep
        super().__init__(selector)

    def time(self):
        return self.now

    def _sleep(self, seconds):
        self.now += seconds + 1e-6
        return []


def hold_times(streams, steps, step_seconds, wake_seconds=0.00005):
    """For each wake, how long it was held. The replica falls silent after its last step."""
    loop, held, waiting = SimulatedLoop(), [], set()

    def wake(stream, since):
        waiting.remove(stream)
        held.append(loop.now - since)
        loop.now += wake_seconds

    async def run():
        pacer = Pacer(loop.time, cpu_clock=lambda: len(held) * wake_seconds)
        for step in range(1, steps + 1):
            await asyncio.sleep(step * step_seconds - loop.now)
            for stream in set(range(streams)) - waiting:
                waiting.add(stream)
                pacer.schedule(functools.partial(wake, stream, loop.now), writes_grpc=True)
        await asyncio.sleep(1)

    with closing(loop):
        loop.run_until_complete(run())
    assert not waiting
    return held


@pytest.mark.parametrize(("streams", "step_seconds"), [(1, 0.001), (16, 0.005)])
def test_a_few_streams_are_woken_for_every_token_at_once(streams, step_seconds):
    held = hold_times(streams, 100, step_seconds)
    assert len(held) == streams * 100
    assert max(held) < 0.001


def test_a_loop_with_time_to_spare_wakes_every_stream_for_every_token():
    held = hold_times(streams=256, steps=60, step_seconds=0.013, wake_seconds=0.00002)
    assert max(held[-256 * 40 :]) < 0.013


@pytest.mark.parametrize("wake_seconds", [0.00005, 0.00006, 0.00007])
def test_tokens_gather_only_enough_to_leave_the_loop_time_for_other_work(wake_seconds):
    held = hold_times(streams=256, steps=200, step_seconds=0.013, wake_seconds=wake_seconds)
    assert 0.75 < len(held) * wake_seconds / (200 * 0.013) < 0.85


def test_many_streams_get_several_tokens_a_wake_and_none_waits_50_ms():
    held = hold_times(streams=512, steps=20, step_seconds=0.01)
    assert 512 * 3 < len(held) < 512 * 20 / 3
    assert max(held) < 0.05


@pytest.mark.parametrize("step_seconds", [0.002, 0.007, 0.013, 0.019, 0.024, 0.033, 0.039, 0.1])
@pytest.mark.parametrize("streams", [100, 512])
def test_no_length_of_step_makes_a_stream_wait_50_ms(streams, step_seconds):
    assert max(hold_times(streams, 30, step_seconds)) < 0.05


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


def test_a_released_request_is_not_kept_waiting_for_its_turn():
    async def is_kept():
        pool = ReplicaPool(max_open_requests=1, failover_seconds=1)
        generation = pool.submit(Request(0, [7], 2, Sampling()))
        for token in (8, 9):
            generation.add_token(token)
        pool.release(generation)
        reference, generation = weakref.ref(generation), None
        return reference() is not None

    assert not run(is_kept())
