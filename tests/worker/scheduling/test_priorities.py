import random

import pytest

from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from moray_worker.scheduling.pools import Limits
from tests.worker.scheduling.simulator import expected_output
from tests.worker.scheduling.test_scheduler import Loop


def loop_of(slots, pages=64):
    return Loop(Limits(max_model_len=64, step_tokens=32, slots=slots, pages=pages))


def ask(loop, number, priority, tokens=2, generated=()):
    request = Request(number, [1, 2, 3], tokens, Sampling(priority=priority), generated=generated)
    assert loop.scheduler.submit(request) is None
    return request


def test_lower_goes_first_then_earlier_but_a_reply_that_has_begun_before_all():
    loop = loop_of(slots=1)
    for number, priority in enumerate([5, 0, -1, 0, 2**62]):
        ask(loop, number, priority)
    ask(loop, 9, 99, generated=[4])
    while loop.busy:
        loop.step()
    assert list(loop.reasons) == [9, 2, 1, 3, 0, 4]


def test_an_endless_run_of_urgent_requests_leaves_every_eighth_turn_to_the_oldest():
    loop = loop_of(slots=1)
    for number in range(3):
        ask(loop, number, 2**62)
    for number in range(100, 300):
        ask(loop, number, -number)
        loop.step()
    assert [list(loop.reasons).index(number) for number in range(3)] == [7, 15, 23]


@pytest.mark.parametrize("seed", range(20))
def test_priorities_change_no_reply_through_preemptions_and_cancellations(seed):
    rng, loop, requests = random.Random(seed), loop_of(slots=4, pages=6), {}
    for number in range(60):
        requests[number] = ask(loop, number, rng.randint(-2, 2), rng.randint(1, 50))
        if rng.random() < 0.2:
            loop.cancel(rng.randrange(number + 1))
        for _ in range(rng.randint(0, 6)):
            loop.step()
    while loop.busy:
        loop.step()
    assert loop.scheduler.preemptions and loop.reasons.keys() == requests.keys()
    for number, request in requests.items():
        if loop.reasons[number] != "cancelled":
            assert (loop.tokens[number], loop.reasons[number]) == expected_output(request, 64)
