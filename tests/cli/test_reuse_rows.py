"""The prefix cache's rows at their full size, on the real scheduler with no model behind it."""

import json

import pytest

from moray_worker.contract.request import Output, Samples
from moray_worker.scheduling.pools import CacheSizes, Limits
from moray_worker.scheduling.scheduler import Scheduler
from moray_worker.service.messages import request_from, update_from
from tests.cli.running import run_moray
from tests.coordinator.fake_replica import FakeReplica
from tests.coordinator.harness import Harness
from tests.support.checkpoints import write_checkpoint

FALCON_H1_7B = CacheSizes(slot_bytes=139_400_000, page_bytes=45_056 * 16)


class SchedulingReplica(FakeReplica):
    def __init__(self, limits):
        super().__init__(step_seconds=0)
        self.scheduler = Scheduler(limits, vocab_size=323)

    async def _read(self, stream):
        async for commands in stream:
            for submission in commands.submissions:
                self.scheduler.submit(request_from(submission, grammars=(), vocab_size=323))

    def step(self):
        step = self.scheduler.plan()
        self.running = dict(self.scheduler.running)
        output = self.scheduler.record(step, Samples([9] * len(step.sampling))) if step else Output()
        update = update_from(output)
        update.heartbeat.running = len(self.running)
        return update


def bench(folder, rows):
    """With only 4 spare slots, so that snapshots have to compete."""
    limits = Limits(36, 12_000, 16_384, 8192, most_running=32, prefix_cache=FALCON_H1_7B)
    with Harness(write_checkpoint(folder, "llama"), SchedulingReplica(limits)) as server:
        lines = run_moray("bench", "--server", server.address, "--json", "--rows", rows).stdout.splitlines()
    return [json.loads(line) for line in lines]


def test_chat_and_few_shot_reuse_what_an_ideal_cache_would(tmp_path):
    few_shot, chat = bench(tmp_path, "few-shot,chat")
    assert few_shot["ideal_tokens"] == 255 * 900
    assert chat["ideal_tokens"] == 31 * 1000 + 32 * sum(1000 + 400 * turn for turn in range(1, 8))
    for row in (few_shot, chat):
        assert 0.95 < row["cached_tokens"] / row["ideal_tokens"] < 1.001


def test_the_rows_that_compare_with_no_cache(tmp_path):
    next_turn, no_reuse = bench(tmp_path, "next-turn,no-reuse")
    assert next_turn["cached_tokens"] == 15_999
    assert next_turn["times_sooner"] == round(next_turn["uncached_ttft_ms"] / next_turn["ttft_ms"], 2)
    assert no_reuse["tok_s"] == pytest.approx(
        no_reuse["uncached_tok_s"] * (1 - no_reuse["cost_percent"] / 100), 1e-3
    )
