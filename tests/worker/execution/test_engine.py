from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
import torch

from moray_kernels import PAGE_TOKENS
from moray_worker.contract.errors import StartupError
from moray_worker.contract.request import Reason, Request
from moray_worker.contract.sampling import Sampling
from moray_worker.contract.settings import EngineSettings
from moray_worker.execution.timing import TimingError, time_decode
from moray_worker.scheduling import pools
from moray_worker.scheduling.capacity import Capacity
from moray_worker.scheduling.plan import PlanBuilder, Row
from moray_worker.startup.start import start_engine
from tests.support.checkpoints import REAL_CONFIGS
from tests.worker.execution.driving import (
    assert_greedy_like,
    generate,
    greedy_requests,
    random_prompt,
    with_limits,
)


def test_scheduler_and_kernels_agree_on_the_page_size():
    assert pools.PAGE_TOKENS == PAGE_TOKENS


@pytest.mark.parametrize(
    "samplings, shortlisted",
    [
        ([{}], 3),
        ([{"top_k": 5, "top_p": 0.5}], 3),
        ([{}, {}], 0),
        ([{"temperature": 0.1}], 0),
        ([{"logprobs": 0}], 0),
        ([{"logit_bias": {3: 1.0}}], 0),
        ([{"repetition_penalty": 1.2}], 0),
    ],
)
def test_only_a_lone_row_that_needs_just_its_largest_logit_is_shortlisted(hybrid, samplings, shortlisted):
    requests = [Request(i, random_prompt(5), 3, Sampling(**each)) for i, each in enumerate(samplings)]
    vocabulary = hybrid.engine.runner.model.vocabulary
    with patch.object(vocabulary, "_greedy_head", Mock(wraps=vocabulary.own_logits)) as head:
        generate(with_limits(hybrid.engine), requests)
    assert head.call_count == shortlisted


def test_empty_rows_and_padding_leave_a_paused_request_untouched(family):
    engine = with_limits(family.engine)
    for request in greedy_requests((5, 6, 7, 8), 9):
        engine.scheduler.submit(request)
    engine.step()
    *moving, paused = engine.scheduler.running.values()
    caches = engine.runner.caches

    def held_by(sequence):
        slots = [tensor[sequence.slot].clone() for tensor in caches.slot_tensors]
        return slots + [tensor[sequence.pages] for tensor in caches.page_tensors]

    before = held_by(paused), held_by(moving[0])
    decode = [Row(each.slot, each.planned, [9], True) for each in moving[:2]]
    prefill = [Row(moving[2].slot, moving[2].planned, [9, 9], True)]
    plan = PlanBuilder().build(2, decode, prefill, pad=lambda size: Capacity(16, 8, 4))
    engine.runner.run_alone(plan)
    assert all(map(torch.equal, before[0], held_by(paused)))
    assert not all(map(torch.equal, before[1], held_by(moving[0])))


def test_seeded_output_survives_batching_preemption_and_resuming(hybrid):
    requests = [
        Request(i, random_prompt(14), 30, Sampling(temperature=1.5, top_p=0.95, seed=seed))
        for i, seed in enumerate((1, 2**32 + 1, 2**64 - 1))
    ]
    alone = [generate(hybrid.engine, [request])[0].tokens for request in requests]
    assert len({tuple(tokens) for tokens in alone}) == 3
    crowded = with_limits(hybrid.engine, pages=5, max_model_len=64, step_tokens=9)
    assert [reply.tokens for reply in generate(crowded, requests)] == alone
    assert crowded.scheduler.preemptions
    (resumed,) = generate(hybrid.engine, [replace(requests[0], generated=alone[0][:11])])
    assert resumed.tokens == alone[0][11:]


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_each_filter_reaches_its_own_row(hybrid, narrow):
    hot = Sampling(temperature=50.0, seed=3)
    samplings = Sampling(), hot.model_copy(update=narrow), hot
    requests = [Request(i, [5, 6], 8, sampling) for i, sampling in enumerate(samplings)]
    greedy, filtered, free = (reply.tokens for reply in generate(hybrid.engine, requests))
    assert greedy == filtered != free


def test_rows_get_as_many_logprobs_as_they_ask_for(hybrid):
    prompt = random_prompt(6)
    requests = [
        Request(i, prompt, 1, Sampling(temperature=0.7, logprobs=n)) for i, n in enumerate((None, 20, 0, 3))
    ]
    silent, *asking = generate(hybrid.engine, requests)
    assert silent.logprobs == []
    expected = hybrid.oracle.logprobs(prompt)[-1]
    for reply, count in zip(asking, (20, 0, 3), strict=True):
        values, tokens = expected.topk(count)
        assert list(reply.top[0]) == tokens.tolist()
        assert list(reply.top[0].values()) == pytest.approx(values.tolist(), abs=1e-4)
        assert reply.logprobs == pytest.approx([expected[reply.tokens[0]].item()], abs=1e-4)


def test_a_stop_token_is_the_last_one_sent(hybrid):
    request = Request(0, [5, 6], 10, Sampling(temperature=50.0))
    tokens = generate(hybrid.engine, [request])[0].tokens
    (reply,) = generate(hybrid.engine, [replace(request, stop_token_ids=[tokens[4]])])
    assert (reply.tokens, reply.ending.reason) == (tokens[: tokens.index(tokens[4]) + 1], Reason.STOP)


def test_logits_that_are_not_finite_fail_one_request(hybrid):
    engine = with_limits(hybrid.engine, slots=2)

    def corrupt():
        if engine.scheduler.steps == 3:
            for tensor in engine.runner.caches.page_tensors:
                tensor[engine.scheduler.running[0].pages] = torch.nan

    requests = greedy_requests((5, 6, 7), 8)
    failed, *others = generate(engine, requests, before_step=corrupt)
    assert (len(failed.tokens), failed.ending.reason) == (3, Reason.FAILED)
    assert_greedy_like(hybrid.oracle, requests[1:], others)


def test_timing_runs_decode_steps_only_and_leaves_the_engine_usable(family, monkeypatch):
    engine, positions = with_limits(family.engine), []
    begin_step = engine.runner.operations.begin_step

    def noting(token_ids, batch, *cursors):
        begin_step(token_ids, batch, *cursors)
        positions.append([row.position for row in batch.all_rows()])

    monkeypatch.setattr(engine.runner.operations, "begin_step", noting)
    assert time_decode(engine, rows=3, context=200, steps=5) > 0
    assert positions == [[position] * 3 for position in range(200, 209)]
    with pytest.raises(TimingError, match="--max-model-len"):
        time_decode(engine, rows=3, context=318, steps=5)
    requests = greedy_requests((20,), 4)
    assert_greedy_like(family.oracle, requests, generate(engine, requests))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"kv_cache_tokens": 2**34}, "too little memory.*--kv-cache-tokens"),
        ({"enable_mamba_cache_stochastic_rounding": True}, "16-bit"),
        ({"kv_cache_dtype": "bfloat16"}, "--dtype bfloat16"),
        ({"quantization": "mxfp4"}, "--quantization"),
    ],
)
def test_a_start_that_cannot_work_says_why(hybrid, flags, cause):
    with pytest.raises(StartupError, match=cause):
        start_engine(hybrid.settings.model_copy(update=flags))


def test_weights_that_cannot_fit_are_refused_before_loading(monkeypatch):
    monkeypatch.setattr("moray_worker.startup.memory._available_host_bytes", lambda: 8 * 2**30)
    settings = EngineSettings(model=str(REAL_CONFIGS / "gpt-oss-20b"), load_format="dummy", device="cpu")
    with pytest.raises(StartupError, match=r"weights need .* 8\.0 GiB of host memory"):
        start_engine(settings)
