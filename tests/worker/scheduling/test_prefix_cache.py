"""The prefix cache over the simulated device, which checks what every row's slot and pages hold."""

import itertools
import random
import sys
from collections import Counter
from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from moray_worker.contract.request import Request, Samples
from moray_worker.contract.sampling import Sampling
from moray_worker.contract.settings import EngineSettings
from moray_worker.scheduling.capacity import graph_capacities
from moray_worker.scheduling.moves import MoveKind
from moray_worker.scheduling.plan import PREFILL_WORDS
from moray_worker.scheduling.pools import CacheSizes, Limits
from moray_worker.scheduling.scheduler import Scheduler
from moray_worker.startup.sizing import GPU_DEFAULTS, add_prefix_cache, size_pools, wanted_limits
from tests.worker.scheduling.simulator import VOCAB, expected_output
from tests.worker.scheduling.test_scheduler import Loop

HYBRID = CacheSizes(slot_bytes=20_000, page_bytes=1000)
PAGES_ONLY = CacheSizes(slot_bytes=0, page_bytes=1000)


def text(length, name=""):
    return random.Random(f"{length}{name}").choices(range(VOCAB - 1), k=length)


class Server(Loop):
    def __init__(self, sizes=HYBRID, **limits):
        usual = {"slots": 16, "pages": 400, "max_model_len": 1000, "step_tokens": 512}
        super().__init__(Limits(**usual | limits, prefix_cache=sizes))
        self.ids, self.requests = itertools.count(), {}

    def send(self, prompt, max_tokens=4, **fields):
        options = {
            name: fields.pop(name) for name in ("seed", "cache_salt", "skip_prefix_cache") if name in fields
        }
        request = Request(next(self.ids), prompt, max_tokens, Sampling.model_construct(**options), **fields)
        assert self.scheduler.submit(request) is None
        self.requests[request.id] = request
        return request.id

    def ask(self, prompt, max_tokens=4, **fields):
        """The tokens found in the cache, and the conversation so far."""
        request_id = self.send(prompt, max_tokens, **fields)
        self.finish()
        return self.cached_tokens[request_id], prompt + self.tokens[request_id]

    def finish(self):
        self.drain()
        for request in self.requests.values():
            limits = self.scheduler.limits
            tokens, reason = expected_output(request, limits.max_model_len, limits.batch_invariant)
            got = self.tokens[request.id]
            if self.reasons[request.id] == "cancelled":
                assert got == tokens[: len(got)]
            else:
                assert (got, self.reasons[request.id]) == (tokens, reason)
        self.requests.clear()


def related_request(rng, server, longest):
    """Part of an earlier conversation, and then perhaps something new."""
    earlier = rng.choice([None, *list(server.requests.values())[-6:]])
    prompt = [*earlier.prompt, *server.tokens[earlier.id]] if earlier else []
    if earlier:
        prompt = prompt[: rng.choice([len(earlier.prompt), len(prompt), rng.randint(0, len(prompt))])]
    prompt += rng.choices(range(VOCAB), k=rng.choice([0, 0, 1, 17, 40]) or not prompt)
    prompt = prompt[:longest]
    return {
        "prompt": prompt,
        "max_tokens": rng.choice([1, 3, 20, 50]),
        "seed": rng.randrange(3),
        "stop_token_ids": rng.choice([(), (VOCAB - 1,)]),
        "cache_salt": rng.choice(["", "", "", "other"]),
        "skip_prefix_cache": rng.random() < 0.05,
        "snapshot_positions": rng.choice([(), (max(0, len(prompt) - 3),), (rng.randrange(200),)]),
    }


def test_any_traffic_keeps_the_pools_whole_and_starves_no_request():
    moves, hits, preemptions = Counter(), 0, 0
    for seed in range(150):
        rng = random.Random(seed)
        pages, running = rng.choice([3, 8, 12, 40]), rng.choice([1, 2, 5])
        sizes = replace(rng.choice([HYBRID, HYBRID, PAGES_ONLY]), host_bytes=rng.choice([0, 30_000, 99_000]))
        server = Server(
            sizes,
            slots=running + rng.choice([0, 1, 6]),
            most_running=running,
            pages=pages,
            max_model_len=min(pages * 16, 128),
            step_tokens=rng.choice([1, 3, 17, 64, 1000]),
            capacities=rng.choice([(), graph_capacities(8, 64)]),
        )
        scheduler, eagerness = server.scheduler, rng.choice([0.03, 0.3])
        while len(server.requests) < 25:
            action = rng.random()
            if action < eagerness:
                server.send(**related_request(rng, server, scheduler.limits.max_model_len - 1))
            elif action < eagerness + 0.02 and server.requests:
                server.cancel(rng.choice(list(server.requests)))
            elif action > 0.998:
                scheduler.cache.store.clear()
            else:
                server.step()
                assert len(scheduler.running) <= running
        server.finish()
        scheduler.cache.store.clear()
        assert (scheduler.slots.free, scheduler.pages.free) == (scheduler.slots.size, pages)
        assert not scheduler.cache.store.tree.roots
        moves += server.device.moves
        hits += len(+Counter(server.cached_tokens))
        preemptions += scheduler.preemptions
    assert min(moves[kind] for kind in set(MoveKind) - {MoveKind.NOISE}) > 100
    assert hits > 500 and preemptions > 20


def test_a_request_is_not_starved_by_an_endless_stream_of_hits():
    server, header = Server(slots=3, pages=20, max_model_len=320), text(64)
    server.send(header + text(20), 30)
    stranger = server.send(text(300))
    for number in range(60):
        server.send(header + text(20, number), 30)
        server.step()
    assert stranger in server.reasons


@pytest.mark.parametrize("sizes", [HYBRID, PAGES_ONLY])
def test_the_next_turn_starts_from_the_end_of_the_reply(sizes):
    server = Server(sizes)
    _, history = server.ask(text(100), 30)
    found, history = server.ask(history + text(40), 30)
    assert found == 129  # A reply's last token was drawn, but never consumed.
    stop = server.ask(history + text(20), 30, skip_prefix_cache=True)[1][-10]
    _, history = server.ask(history + text(20), 30, stop_token_ids=[stop])
    assert server.ask(history + text(20))[0] == len(history)  # A row runs one step past its stop token.


@pytest.mark.parametrize(("sizes", "found"), [(HYBRID, 100), (PAGES_ONLY, 99)])
def test_the_same_prompt_is_computed_once(sizes, found):
    server = Server(sizes)
    assert [server.ask(text(100))[0] for _ in range(3)] == [0, found, found]


def test_a_reply_of_one_token_leaves_its_own_slot_with_no_copy():
    server = Server()
    for name in "ab":
        server.ask(text(100, name), 1)
    assert not server.device.moves
    assert server.ask(text(100, "a"), 1)[0] == 100


@pytest.mark.parametrize(("sizes", "shared", "own"), [(HYBRID, 100, 0), (PAGES_ONLY, 80, 20)])
def test_a_prompt_that_comes_during_the_last_step_of_another_finds_what_they_share(sizes, shared, own):
    server = Server(sizes)
    server.send(text(100), 1)
    server.step()
    assert server.ask(text(100)[:shared] + [VOCAB - 1] * own, 1)[0] == shared


def test_a_rewritten_turn_starts_from_before_its_header():
    server = Server()
    server.ask(text(100), 30, snapshot_positions=[97])
    assert server.ask(text(100)[:98] + text(50))[0] == 97


def test_a_snapshot_is_left_where_two_requests_parted():
    server = Server()
    assert [server.ask([*text(90), first, *text(30)])[0] for first in range(4)] == [0, 0, 90, 90]


@pytest.mark.parametrize(
    "step_tokens, length, found",
    [(1024, 9000, 8192), (16384, 9000, 8192), (16384, 16384, 8192), (12000, 21000, 20192)],
)
def test_a_long_prompt_leaves_snapshots_at_intervals(step_tokens, length, found):
    server = Server(pages=3000, max_model_len=22_000, step_tokens=step_tokens)
    server.ask(text(length), 1)
    assert server.ask(text(length)[:-500] + text(50), 1)[0] == found


@pytest.mark.parametrize("sizes", [HYBRID, PAGES_ONLY])
@pytest.mark.parametrize("budget", [64, 512])
def test_requests_that_arrive_together_compute_their_prefix_once(sizes, budget):
    server = Server(sizes, step_tokens=budget, most_running=8)
    questions = [server.send([*text(200), first, *text(30)], 1) for first in range(20)]
    samples = [server.send(text(150), 1, seed=seed) for seed in range(5)]
    server.finish()
    assert [server.cached_tokens[each] for each in questions] == [0] + [200] * 19
    assert all(server.cached_tokens[each] >= 149 for each in samples[1:])
    assert server.device.computed_tokens <= 200 + 20 * 31 + 150 + 4


def test_salts_keep_tenants_apart():
    server = Server()
    salts = ["a", "b", "", "a", "b", ""]
    assert [server.ask(text(100), cache_salt=salt)[0] for salt in salts] == [0, 0, 0, 100, 100, 100]


def test_a_request_that_skips_the_cache_neither_reads_nor_fills_it():
    server = Server()
    skips = [True, False, True, False]
    assert [server.ask(text(100), skip_prefix_cache=skip)[0] for skip in skips] == [0, 0, 0, 100]
    assert (server.scheduler.cache.queried_tokens, server.scheduler.cache.found_tokens) == (200, 100)


def test_with_nothing_to_reuse_the_steps_are_those_of_no_cache():
    def steps(sizes):
        server, rows = Server(sizes, most_running=8, step_tokens=256), []
        for number in range(40):
            server.send(text(100 + 7 * number), 1 + number % 9)
        while server.busy:
            server.step()
            if server.in_flight:
                plan = server.in_flight[0].plan
                lengths_and_positions = plan.sections().prefill_rows.reshape(-1, PREFILL_WORDS)[:, 2:4]
                rows.append((plan.capacity, lengths_and_positions.tolist()))
        return rows

    assert steps(HYBRID) == steps(None)


def test_a_cut_chunk_leaves_the_budget_to_others_and_never_stalls_their_decoding():
    server = Server(step_tokens=64)
    server.send(text(500), snapshot_positions=[20])
    short = server.send(text(44), 50)
    for _ in range(6):
        server.step()
        assert server.in_flight[0].plan.lengths.token_ids == 64
    assert len(server.tokens[short]) == 5


@pytest.mark.parametrize("host_bytes", [0, 10**6])
def test_a_preempted_request_resumes_from_its_snapshot(host_bytes):
    server = Server(replace(HYBRID, host_bytes=host_bytes), pages=20, max_model_len=320)
    server.send(text(40), 100)
    server.send(text(140), 100)
    server.finish()
    again = server.device.computed_tokens - (139 + 239)
    assert server.scheduler.preemptions == 1 and not any(server.cached_tokens.values())
    assert again == 0 if host_bytes else 0 < again < 100


def test_conversations_keep_their_history_with_no_spare_slot():
    server, histories = Server(slots=6, pages=300), [text(200) + text(40, each) for each in range(6)]
    for turn in range(4):
        ids = [server.send(history + text(40, turn), 40) for history in histories]
        server.finish()
        if turn:
            assert [server.cached_tokens[each] for each in ids] == [len(each) - 1 for each in histories]
        histories = [histories[n] + text(40, turn) + server.tokens[each] for n, each in enumerate(ids)]


def test_rewritten_turns_give_up_their_own_snapshots_before_those_of_others():
    server, idle, history = Server(slots=8, most_running=1), text(30), text(300)
    idle = server.ask(idle)[1]
    for turn in range(6):
        found, _ = server.ask([*history, 1, 2, 3], 20, snapshot_positions=[len(history)])
        assert found == (len(history) - 60 if turn else 0)
        history += [4, *text(59, turn)]
    assert server.ask(idle + text(20))[0] == len(idle) - 1


def test_eviction_keeps_the_snapshot_that_saves_most_for_its_bytes():
    server = Server(slots=3, most_running=1)
    for prompt in (text(600), *(text(20, number) for number in range(4))):
        server.ask(prompt, 1)
    assert server.ask(text(600), 1)[0] == 600
    for number in range(200):
        server.ask(text(100, number), 1)
    assert server.ask(text(600), 1)[0] == 0  # Unused, it does not stay for ever.


def test_the_host_keeps_what_the_device_gives_up_until_it_is_full():
    server = Server(replace(HYBRID, host_bytes=3 * 28_672), slots=1)
    for number in range(5):
        server.ask(text(100, number), 1)
    assert [server.ask(text(100, number), 1)[0] for number in (2, 0)] == [100, 0]


def test_a_failed_request_leaves_nothing_cached():
    scheduler = Server().scheduler
    scheduler.submit(Request(0, text(100), 9))
    first, _ = scheduler.plan(), scheduler.plan()
    assert scheduler.cache.store.on_device
    scheduler.record(first, Samples([-1]))
    assert not scheduler.cache.store.tree.roots and scheduler.slots.free == 16


def test_a_failed_grammar_leaves_the_prefix_that_others_share():
    server = Server()
    _, history = server.ask(text(100))
    scheduler = server.scheduler
    scheduler.submit(Request(99, [*history, 1, 2], 9))
    step = scheduler.plan()
    step.sampling[0].grammar_error = "too many items"
    with capture_logs() as lines:
        [ending] = scheduler.record(step, Samples([-1])).endings
    assert ending.message == "too many items"
    assert lines and "items" not in str(lines)  # A grammar's error may quote the request.
    scheduler.submit(Request(100, [*history, 3, 4], 9))
    assert scheduler.plan().output.cached_tokens == {100: len(history) - 1}


def test_a_look_up_does_no_more_work_among_ten_times_the_entries():
    def lines_run(entries):
        scheduler = Scheduler(
            Limits(entries + 2, 9 * entries, 100, 512, prefix_cache=HYBRID), VOCAB + entries
        )
        for number in range(entries):
            scheduler.submit(Request(number, [*text(40), VOCAB + number, *text(30)], 1))
            while step := scheduler.plan():
                scheduler.record(step, Samples([1] * len(step.sampling)))
        assert len(scheduler.cache.store.on_device) > entries
        request, lines = Request(entries, [*text(40), VOCAB + 7, *text(30), 1, 2], 1), itertools.count()

        def trace(*_):
            next(lines)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        scheduler.submit(request)
        step = scheduler.plan()
        sys.settrace(earlier)
        assert step.output.cached_tokens == {entries: 71}
        return next(lines)

    assert lines_run(2000) <= lines_run(200)


def test_spare_slots_come_only_from_memory_that_running_requests_do_not_need():
    rng, with_spares = random.Random(0), 0
    for _ in range(500):
        free, sizes = rng.randint(10**10, 10**11), CacheSizes(rng.choice([0, 139_400_000]), 720_896)
        settings = EngineSettings(
            model="m",
            max_num_seqs=rng.choice([None, 1, 32]),
            max_model_len=rng.choice([None, 4096, 50_000]),
            kv_cache_tokens=rng.choice([None, 65_536]),
        )
        wanted = wanted_limits(settings, GPU_DEFAULTS, 262_144)
        plain = size_pools(settings, wanted, free, sizes.slot_bytes, sizes.page_bytes)
        limits = add_prefix_cache(settings, plain, GPU_DEFAULTS, free, sizes)
        assert (limits.slots + 1) * sizes.slot_bytes + (limits.pages + 1) * sizes.page_bytes <= free
        assert (limits.step_rows, limits.max_model_len) == (plain.step_rows, plain.max_model_len)
        assert limits.pages * 16 >= limits.max_model_len
        assert limits.pages >= min(plain.pages, plain.slots * (settings.max_model_len or 32_768) // 16)
        assert settings.kv_cache_tokens in (None, limits.pages * 16)
        with_spares += limits.slots > plain.slots
    assert with_spares > 100
