import random
import subprocess
import sys
from collections import defaultdict

import pytest

from moray_worker.contract.request import Reason, Request, Samples
from moray_worker.contract.sampling import Sampling
from moray_worker.scheduling.capacity import graph_capacities
from moray_worker.scheduling.pools import Limits
from moray_worker.scheduling.scheduler import Scheduler
from tests.worker.scheduling.simulator import VOCAB, Device, expected_output


class Loop:
    """The engine's loop, with two steps in flight, over the simulated device."""

    def __init__(self, limits):
        self.scheduler, self.device = Scheduler(limits, VOCAB), Device(limits)
        self.tokens, self.reasons, self.in_flight = defaultdict(list), {}, None
        self.cached_tokens = defaultdict(int)

    def step(self):
        step = self.scheduler.plan()
        assert step or self.in_flight or not self.busy, "stuck"
        if self.in_flight:
            output = self.scheduler.record(*self.in_flight)
            self.cached_tokens.update(output.cached_tokens)
            for request_id, token in zip(output.ids, output.tokens, strict=True):
                assert request_id not in self.reasons
                self.tokens[request_id].append(token)
            for ending in output.endings:
                assert ending.id not in self.reasons
                self.reasons[ending.id] = ending.reason
        self.in_flight = step and (step, self.device.run(step.plan.words))
        self.check_pools()

    def cancel(self, request_id):
        self.scheduler.cancel(request_id)
        self.reasons.setdefault(request_id, "cancelled")

    @property
    def busy(self):
        return self.in_flight or self.scheduler.running or self.scheduler.waiting

    def drain(self):
        while self.busy:
            self.step()

    def check_pools(self):
        scheduler = self.scheduler
        sequences = [*scheduler.running.values(), *scheduler.waiting.values()]
        slots = [sequence.slot for sequence in sequences if sequence.slot]
        pages = {page for sequence in sequences for page in sequence.pages}
        snapshots = scheduler.cache.store.on_device
        cached_slots = [snapshot.slot for snapshot in snapshots if snapshot.slot]
        cached_pages = {page for snapshot in snapshots for page in snapshot.pages} - pages
        for pool, owned, cached in (
            (scheduler.slots, slots, cached_slots),
            (scheduler.pages, pages, cached_pages),
        ):
            assert sorted([*pool.free_numbers, *owned, *cached]) == list(range(1, pool.size + 1))
            assert pool.available == pool.size - len(owned)


def random_request(rng, request_id, limits):
    def tokens(count):
        return [rng.randrange(VOCAB - 1) for _ in range(count)]

    longest = limits.max_model_len - 1
    prompt = tokens(min(longest, rng.choice([1, 2, 15, 16, 17, rng.randint(1, longest)])))
    generated = tokens(rng.choice([0, 0, 0, min(3, longest - len(prompt))]))
    stops = rng.choice([(), (VOCAB - 1,)])
    sampling = Sampling(seed=rng.randrange(256))
    return Request(request_id, prompt, len(generated) + rng.randint(1, 60), sampling, stops, generated)


def test_any_traffic_gives_each_request_its_own_tokens():
    preemptions = 0
    for seed in range(120):
        rng = random.Random(seed)
        pages = rng.choice([1, 3, 6, 12, 40])
        limits = Limits(
            slots=rng.choice([1, 2, 5, 8]),
            pages=pages,
            max_model_len=rng.randint(8, min(pages * 16, 100)),
            step_tokens=rng.choice([1, 2, 3, 7, 64, 1000]),
            capacities=rng.choice([(), graph_capacities(8, 64)]),
        )
        loop, requests = Loop(limits), []
        while len(requests) < 20:
            action = rng.random()
            if action < 0.15:
                requests.append(random_request(rng, len(requests), limits))
                assert loop.scheduler.submit(requests[-1]) is None
            elif action < 0.19 and requests:
                loop.cancel(rng.choice(requests).id)
            else:
                loop.step()
        loop.drain()
        for request in requests:
            tokens, reason = expected_output(request, limits.max_model_len)
            if loop.reasons[request.id] == "cancelled":
                assert loop.tokens[request.id] == tokens[: len(loop.tokens[request.id])], seed
            else:
                assert (loop.tokens[request.id], loop.reasons[request.id]) == (tokens, reason), seed
        assert (loop.scheduler.slots.free, loop.scheduler.pages.free) == (limits.slots, limits.pages)
        preemptions += loop.scheduler.preemptions
    assert preemptions > 20


def test_200_cancelled_requests_leave_both_slots_usable():
    loop, rng, phases = (
        Loop(Limits(slots=2, pages=20, max_model_len=100, step_tokens=8)),
        random.Random(0),
        set(),
    )
    for first in range(0, 200, 4):
        for request_id in range(first, first + 4):
            loop.scheduler.submit(Request(request_id, [1] * 20, 50))
        for _ in range(rng.randrange(8)):
            loop.step()
        for request_id in range(first, first + 4):
            queued = request_id in loop.scheduler.waiting
            phases.add("queued" if queued else "decode" if loop.tokens[request_id] else "prefill")
            loop.cancel(request_id)
            loop.cancel(request_id)
    assert phases == {"queued", "prefill", "decode"}
    assert (loop.scheduler.slots.free, loop.scheduler.pages.free) == (2, 20)
    for request_id in (200, 201):
        loop.scheduler.submit(Request(request_id, [1, 2], 5))
    loop.step()
    assert list(loop.scheduler.running) == [200, 201]


def test_a_long_prompt_is_chunked_behind_the_decode_rows():
    loop = Loop(Limits(slots=4, pages=50, max_model_len=400, step_tokens=64))
    loop.scheduler.submit(Request(0, [1, 2, 3], 50))
    loop.step()
    loop.scheduler.submit(Request(1, [4] * 150, 5))
    chunks = []
    for _ in range(3):
        loop.step()
        step = loop.in_flight[0]
        chunks.append((step.plan.sections().prefill_rows.tolist(), [each.id for each in step.sampling]))
    assert chunks == [([2, 1, 63, 0, 0], [0]), ([2, 1, 63, 63, 1], [0]), ([2, 1, 24, 126, 1], [0, 1])]


def test_a_decode_plan_carries_only_new_pages():
    loop = Loop(Limits(slots=1, pages=50, max_model_len=400, step_tokens=400))
    loop.scheduler.submit(Request(0, [1] * 318, 10))
    counts = []
    for _ in range(5):
        loop.step()
        counts.append(loop.in_flight[0].plan.lengths.pages)
    assert counts == [20, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Request(1, [1] * 300, 5), "300 tokens"),
        (Request(1, [], 5), "0 tokens"),
        (Request(1, [-1], 5), "prompt"),
        (Request(1, [VOCAB], 5), "prompt"),
        (Request(1, [1], 5, generated=[VOCAB]), "generated"),
    ],
)
def test_a_request_that_cannot_run_is_refused_at_once(bad, cause):
    loop = Loop(Limits(slots=2, pages=16, max_model_len=256, step_tokens=64))
    ending = loop.scheduler.submit(bad)
    assert ending.reason is Reason.REFUSED and cause in ending.message
    loop.scheduler.submit(Request(2, [1] * 5, 3))
    loop.drain()
    assert loop.reasons == {2: Reason.LENGTH}


def test_a_resumed_request_that_was_complete_ends_at_once():
    scheduler = Scheduler(Limits(slots=1, pages=4, max_model_len=64, step_tokens=8), VOCAB)
    assert scheduler.submit(Request(0, [1], 2, generated=[3, 4])).reason is Reason.LENGTH
    assert scheduler.submit(Request(1, [1], 9, stop_token_ids=[4], generated=[3, 4])).reason is Reason.STOP
    assert scheduler.plan() is None


def test_a_failed_draw_ends_that_request_alone():
    scheduler = Scheduler(Limits(slots=2, pages=8, max_model_len=64, step_tokens=8), VOCAB)
    for request_id in range(2):
        scheduler.submit(Request(request_id, [1], 9))
    first, second = scheduler.plan(), scheduler.plan()
    output = scheduler.record(first, Samples([-1, 7]))
    assert (output.ids, [ending[:2] for ending in output.endings]) == ([1], [(0, Reason.FAILED)])
    output = scheduler.record(second, Samples([-1, 8]))
    assert (output.tokens, output.endings) == ([8], [])


def test_the_scheduler_and_entry_point_load_no_torch():
    code = (
        "import sys, moray_worker.scheduling.scheduler, moray_worker.entry; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_long_prompt_is_read_in_smaller_steps_only_while_another_request_decodes():
    loop = Loop(Limits(slots=2, pages=40, max_model_len=320, step_tokens=64, prompt_tokens_beside_decodes=20))
    loop.scheduler.submit(Request(0, [1] * 4, 4))
    loop.scheduler.submit(Request(1, [2] * 300, 1))
    sizes = []
    while loop.busy:
        loop.step()
        sizes += [loop.in_flight[0].output.step_tokens] if loop.in_flight else []
    assert sizes == [64, 21, 21, 21, 64, 64, 52]


def test_requests_from_a_lost_replica_queue_in_order_ahead_of_new_ones():
    scheduler = Scheduler(Limits(slots=1, pages=20, max_model_len=100, step_tokens=8), VOCAB)
    for request_id, generated in enumerate([(), (3,), (), (4, 5)]):
        scheduler.submit(Request(request_id, [1, 2], 10, generated=generated))
    assert list(scheduler.waiting) == [1, 3, 0, 2]


def test_a_sequence_that_is_preempted_while_it_waits_for_a_mask_goes_on_rightly():
    loop = Loop(Limits(slots=2, pages=3, max_model_len=48, step_tokens=64))
    requests = [Request(0, [1] * 10, 30, Sampling(seed=1)), Request(1, [2] * 10, 20, Sampling(seed=2))]
    for request in requests:
        loop.scheduler.submit(request)
    loop.step()
    slow = loop.scheduler.running[1]
    slow.held = True
    while 0 not in loop.reasons:
        loop.step()
    assert loop.scheduler.preemptions == 1
    assert loop.scheduler.plan() is None
    slow.held = False
    loop.drain()
    assert loop.tokens[1] == expected_output(requests[1], 48)[0]
