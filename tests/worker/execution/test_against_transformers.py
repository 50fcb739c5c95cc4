"""A result depends on its own request alone: not on batching, chunking, preemption or stale memory."""

import pytest
import torch

from tests.worker.execution.driving import (
    assert_greedy_like,
    forced_logits,
    generate,
    greedy_requests,
    random_prompt,
    with_limits,
)

AROUND_A_SCAN_CHUNK = (5, 127, 129, 300)


def test_alone(family):
    requests = greedy_requests(AROUND_A_SCAN_CHUNK, 6)
    replies = [generate(family.engine, [request])[0] for request in requests]
    assert_greedy_like(family.oracle, requests, replies)


@pytest.mark.parametrize("budget", [1, 2, 3, 64, 1024])
def test_together_under_any_token_budget(family, budget):
    requests = greedy_requests(AROUND_A_SCAN_CHUNK, 6)
    engine = with_limits(family.engine, step_tokens=budget, padded=True)
    assert_greedy_like(family.oracle, requests, generate(engine, requests))


def test_after_preemption(family):
    requests = greedy_requests((14, 15, 30), 40)
    engine = with_limits(family.engine, pages=7, max_model_len=80, step_tokens=24)
    replies = generate(engine, requests)
    assert engine.scheduler.preemptions >= 2
    assert_greedy_like(family.oracle, requests, replies)


def test_one_slot_forgets_its_last_owner(family):
    requests = greedy_requests((1, 200, 1), 4)
    assert_greedy_like(family.oracle, requests, generate(with_limits(family.engine, slots=1), requests))


def test_a_newcomer_left_one_token_starts_from_no_state(family):
    engine = with_limits(family.engine, slots=2, step_tokens=2)
    requests = greedy_requests((1, 9, 7, 1), 12)
    assert_greedy_like(family.oracle, requests, generate(engine, requests))


@pytest.mark.parametrize("budget", [7, 1024])
def test_nan_in_free_memory_is_never_read(family, budget):
    engine = with_limits(family.engine, pages=12, max_model_len=64, step_tokens=budget, padded=True)
    caches, scheduler = engine.runner.caches, engine.scheduler

    def poison():
        for tensors, pool in ((caches.slot_tensors, scheduler.slots), (caches.page_tensors, scheduler.pages)):
            for tensor in tensors:
                if tensor.is_floating_point():
                    tensor[[0, *pool.free_numbers]] = torch.nan

    requests = greedy_requests((1, 15, 17), 5)
    assert_greedy_like(family.oracle, requests, generate(engine, requests, before_step=poison))


def test_forced_tokens_give_every_logit(family):
    prompts, outputs = [random_prompt(40), random_prompt(3)], [random_prompt(5), random_prompt(7)]
    engine = with_limits(family.engine, step_tokens=16, padded=True)
    for prompt, output, logits in zip(prompts, outputs, forced_logits(engine, prompts, outputs), strict=True):
        expected = family.oracle.logprobs(prompt + output)[len(prompt) - 1 : -1]
        torch.testing.assert_close(logits.log_softmax(-1), expected, atol=1e-4, rtol=0)
