"""A hit gives what transformers gives for the whole prompt, wherever its snapshot came from."""

from dataclasses import replace

import pytest
import torch

from moray_worker.contract.errors import StartupError
from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from moray_worker.execution.timing import time_decode
from moray_worker.startup.start import start_engine
from tests.worker.execution.driving import assert_greedy_like, generate, random_prompt, with_limits


def greedy(prompt, max_tokens=5, request_id=0, skip_prefix_cache=False, **fields):
    return Request(
        request_id, prompt, max_tokens, Sampling(logprobs=0, skip_prefix_cache=skip_prefix_cache), **fields
    )


def ask(family, engine, *requests):
    """Checks the replies. All memory that nothing holds is NaN whenever a step is planned."""
    caches, scheduler = engine.runner.caches, engine.scheduler

    def poison():
        if scheduler.cache.store.moves:  # They still have to read what was just freed.
            return
        for tensors, pool in ((caches.slot_tensors, scheduler.slots), (caches.page_tensors, scheduler.pages)):
            for tensor in tensors:
                if tensor.is_floating_point():
                    tensor[[0, *pool.free_numbers]] = torch.nan

    replies = generate(engine, requests, before_step=poison)
    assert_greedy_like(family.oracle, requests, replies)
    return replies if len(replies) > 1 else replies[0]


def with_host_memory(engine, **changes):
    return with_limits(
        engine, prefix_cache=replace(engine.runner.limits.prefix_cache, host_bytes=2**24), **changes
    )


@pytest.mark.parametrize("padded", [False, True])
def test_each_turn_starts_from_the_last_reply(family, padded):
    engine, history = with_limits(family.engine, padded=padded), []
    for length in (44, 17, 1, 30):  # Snapshots on a page's edge and inside one, past gpt-oss's window.
        prompt = history + random_prompt(length)
        reply = ask(family, engine, greedy(prompt))
        assert reply.cached_tokens == max(0, len(history) - 1)
        history = prompt + reply.tokens


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("length", [48, 50])
def test_a_whole_prompt_is_reused_alone_and_beside_other_rows(family, length, padded):
    engine, prompt = with_limits(family.engine, padded=padded), random_prompt(length)
    ask(family, engine, greedy(prompt))
    assert ask(family, engine, greedy(prompt)).cached_tokens >= length - 1
    _, again, _ = ask(family, engine, greedy([5]), greedy(prompt, 5, 1), greedy(random_prompt(20), 5, 2))
    assert again.cached_tokens >= length - 1


def test_requests_that_arrive_together_share_their_header(family):
    requests = [greedy([*random_prompt(41), first, *random_prompt(7)], 5, first) for first in range(6)]
    replies = ask(family, with_limits(family.engine), *requests)
    assert [reply.cached_tokens for reply in replies] == [0, 41, 41, 41, 41, 41]


def test_samples_of_one_prompt_draw_what_they_would_alone(family):
    requests = [
        Request(seed, random_prompt(40), 8, Sampling(temperature=1.5, seed=seed)) for seed in range(4)
    ]
    alone = generate(with_limits(family.engine, prefix_cache=None), requests)
    shared = generate(with_limits(family.engine), requests)
    assert [reply.tokens for reply in shared] == [reply.tokens for reply in alone]
    assert [reply.cached_tokens >= 39 for reply in shared] == [False, True, True, True]


def test_after_a_stop_token(family):
    engine, prompt = with_limits(family.engine), random_prompt(40)
    first = family.oracle.greedy(prompt, 1)[0][0]
    generate(engine, [greedy(prompt, stop_token_ids=[first])])
    assert ask(family, engine, greedy([*prompt, first, 7, 8])).cached_tokens == 41
    assert ask(family, engine, greedy([*prompt, first + 1, 8])).cached_tokens == 40


@pytest.mark.parametrize("steps", [2, 9])
def test_after_a_cancel_in_prefill_or_in_decode(family, steps):
    engine, prompt = with_limits(family.engine, step_tokens=17), random_prompt(51)
    engine.scheduler.submit(greedy(prompt, 50))
    tokens = [token for _ in range(steps) for token in engine.step().tokens]
    engine.scheduler.cancel(0)
    found = ask(family, engine, greedy([*prompt, *tokens, 7, 8], 5, 1)).cached_tokens
    assert found == (51 + len(tokens) if tokens else 34)
    # A stop string is a cancel that comes late: the client never saw the last tokens.
    assert ask(family, engine, greedy([*prompt, *tokens[:2], 9, 9], 5, 2)).cached_tokens >= min(found, 51)


@pytest.mark.parametrize("on_host", [False, True])
def test_after_an_eviction(family, on_host):
    make = with_host_memory if on_host else with_limits
    engine, prompt = make(family.engine, slots=2, pages=5, max_model_len=80), random_prompt(40)
    history = prompt + ask(family, engine, greedy(prompt)).tokens
    for _ in range(2):
        ask(family, engine, greedy(random_prompt(70), skip_prefix_cache=True))
        assert ask(family, engine, greedy([*history, 7, 8])).cached_tokens >= 44 * on_host
        assert bool(engine.scheduler.cache.found_tokens) == on_host


def test_a_preempted_request_resumes_from_the_host(family):
    engine = with_host_memory(family.engine, pages=7, max_model_len=96)
    ask(family, engine, greedy(random_prompt(30), 45), greedy(random_prompt(31), 45, 1))
    assert engine.scheduler.preemptions and engine.scheduler.cache.store.host.starts


def test_timing_on_noise_leaves_no_noise_cached(hybrid):
    engine, request = with_limits(hybrid.engine), greedy(random_prompt(40))
    ask(hybrid, engine, request)
    time_decode(engine, rows=2, context=40, steps=2)
    assert ask(hybrid, engine, request).cached_tokens == 0


@pytest.mark.parametrize("flags", [{"enable_prefix_caching": False}, {"mamba_cache_mode": "none"}])
def test_either_flag_turns_it_off(hybrid, flags):
    engine, request = start_engine(hybrid.settings.model_copy(update=flags)), greedy(random_prompt(40))
    assert [ask(hybrid, engine, request).cached_tokens for _ in range(2)] == [0, 0]
    assert engine.runner.limits.slots == hybrid.settings.max_num_seqs


def test_more_host_memory_than_there_is_is_refused(hybrid, monkeypatch):
    monkeypatch.setattr("moray_worker.startup.memory._available_host_bytes", lambda: 8 * 2**30)
    with pytest.raises(StartupError, match=r"--cpu-cache-size .* 8\.0 GiB"):
        start_engine(hybrid.settings.model_copy(update={"cpu_cache_size": 9}))
