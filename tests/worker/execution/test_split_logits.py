"""Several ranks draw the tokens that one rank draws, and gather only the logits that need it."""

from queue import SimpleQueue

import pytest
import torch

from moray_worker.contract.request import Reason, Request
from moray_worker.contract.sampling import Sampling
from moray_worker.contract.settings import EngineSettings
from moray_worker.execution.engine import Engine
from moray_worker.startup.start import start_runner
from tests.support.checkpoints import write_checkpoint
from tests.support.ranks import on_ranks
from tests.worker.execution.driving import fresh_runner, generate, random_prompt, with_capacities

# The hot row would soon draw a padding column, if it could.
PLAIN = [Sampling(), Sampling(top_p=0.1), Sampling(temperature=0.7, seed=1), Sampling(temperature=50, seed=2)]
WHOLE = [
    {"sampling": Sampling(temperature=2, top_k=3, seed=3)},
    {"sampling": Sampling(temperature=2, top_p=0.3, seed=4)},
    {"sampling": Sampling(temperature=2, min_p=0.8, seed=5)},
    {"sampling": Sampling(temperature=1, seed=6, logprobs=2)},
    {"sampling": Sampling(logit_bias={20: 2.0}, repetition_penalty=1.5)},
]


def on_engine(folder, size, work, **flags):
    """`work(engine)` on rank 0, and how many rows' logits were gathered."""
    settings = EngineSettings(
        model=str(folder), device="cpu", max_model_len=64, max_num_batched_tokens=60, **flags
    )
    plans = [SimpleQueue() for _ in range(size - 1)]

    def publish(plan):
        for follower in plans:
            follower.put(plan)

    def run(group):
        runner = start_runner(settings, group=group)
        runner = fresh_runner(runner, with_capacities(runner.limits))
        if group.rank:
            for plan in iter(plans[group.rank - 1].get, None):
                runner.run_alone(plan)
            return None
        gathered, all_gather = [], group.all_gather
        group.all_gather = lambda tensor: (gathered.append(len(tensor)), all_gather(tensor))[1]
        try:
            return work(Engine(runner, publish)), sum(gathered)
        finally:
            publish(None)

    return on_ranks(size, run)[0]


@pytest.mark.parametrize(("size", "vocab_size"), [(2, 323), (4, 24)])  # Of 24 tokens, the last rank has none.
def test_ranks_draw_what_one_rank_draws(tmp_path, size, vocab_size):
    folder = write_checkpoint(tmp_path, "falcon-h1", vocab_size=vocab_size)
    plain = [Request(i, random_prompt(1 + 11 * i, vocab_size), 16, each) for i, each in enumerate(PLAIN)]
    whole = [
        Request(10 + i, random_prompt(36 - 7 * i, vocab_size), 4, **each) for i, each in enumerate(WHOLE)
    ]

    def work(engine):
        # The second time, the prompts' logits come from the prefix cache.
        return generate(engine, [*plain[:2], *whole, *plain[2:]]) + generate(engine, whole[:2] + plain[2:])

    (expected, _), (replies, gathered) = on_engine(folder, 1, work), on_engine(folder, size, work)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    assert replies[5].logprobs == pytest.approx(expected[5].logprobs, abs=1e-4) and replies[5].logprobs
    assert (replies[9].cached_tokens, replies[-1].cached_tokens) == (36, 34)
    assert gathered == 4 * (len(whole) + 2)


def test_one_ranks_broken_logits_fail_that_request_alone(tmp_path, monkeypatch):
    def work(engine):
        vocabulary = engine.runner.model.vocabulary
        own_logits = vocabulary.own_logits

        def broken(hidden, out):
            monkeypatch.undo()
            own_logits(hidden, out)[0, 0] = torch.nan
            return out

        monkeypatch.setattr(vocabulary, "own_logits", broken)
        return generate(engine, [Request(i, [5 + i], 4) for i in range(2)])

    (failed, other), _ = on_engine(write_checkpoint(tmp_path, "llama"), 2, work)
    assert (failed.ending.reason, other.ending.reason, len(other.tokens)) == (Reason.FAILED, Reason.LENGTH, 4)
