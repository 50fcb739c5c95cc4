"""Whatever is drafted, a reply is what the engine gives without drafts."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moray_worker.contract.request import Reason, Request
from moray_worker.contract.sampling import Sampling
from moray_worker.contract.speculation import Speculation
from moray_worker.execution.timing import time_decode
from tests.support.checkpoints import FAMILIES, MORE_FAMILIES
from tests.worker.execution.adjusting import PENALISED, STOPS, grammars_for
from tests.worker.execution.drafting.speculating import (
    DRAFTS,
    always,
    assert_same,
    generate_on_poison,
    padded,
    poison_free_memory,
    script_drafts,
    speculative,
    truths_of,
)
from tests.worker.execution.driving import (
    assert_greedy_like,
    generate,
    greedy_requests,
    random_prompt,
    with_limits,
)
from tests.worker.execution.test_split_logits import on_engine

HOT = Sampling(temperature=1.5, seed=1, logprobs=2)


def scripted(with_ngram, tiny, name, requests, right=0.7, grammars=False, **limits):
    """Checks the replies with scripted drafts against those without, and returns the engine and them."""

    def run(engine):
        helper = grammars_for(engine, Path(tiny(name).settings.model)) if grammars else None
        return generate_on_poison(engine, requests, grammars=helper)

    expected, engine = run(with_limits(tiny(name).engine)), padded(with_ngram(name), **limits)
    script_drafts(engine, truths_of(requests, expected), random.Random(0), right)
    assert_same(run(engine), expected)
    assert engine.scheduler.speculator.accepted[-1] > 0
    return engine, expected


@pytest.mark.parametrize("name", [*FAMILIES, *MORE_FAMILIES])
def test_every_family_gives_the_same_replies(with_ngram, tiny, name):
    requests = [
        *greedy_requests((1, 29), 24),
        Request(2, random_prompt(14), 30, HOT),
        Request(
            3, random_prompt(9), 21, Sampling(temperature=2, top_k=9, top_p=0.9, seed=2), generated=[5, 6]
        ),
    ]
    engine, replies = scripted(with_ngram, tiny, name, requests)
    assert_greedy_like(tiny(name).oracle, requests[:2], replies[:2])
    assert sum(engine.scheduler.speculator.accepted) < engine.scheduler.speculator.drafted_tokens


def test_right_drafts_save_steps_up_to_the_last_position(with_ngram, tiny):
    request, engine = (
        Request(0, random_prompt(5), 43, HOT),
        with_limits(with_ngram("falcon-h1"), max_model_len=48),
    )
    expected = generate(tiny("falcon-h1").engine, [request])
    script_drafts(engine, truths_of([request], expected), random.Random(0), right=1)
    del engine.scheduler.speculator._width
    assert_same(generate(engine, [request]), expected)
    assert engine.scheduler.steps <= 43 / (DRAFTS + 1) + 3


def test_penalties_and_barred_tokens_count_the_drafts_before_them(with_ngram, tiny):
    few = PENALISED.model_copy(update={"logit_bias": dict.fromkeys(range(5, 10), 12.0), "min_tokens": 0})
    narrow = Sampling(temperature=5, seed=3, allowed_token_ids=[2, 7, 8, 9], min_tokens=18)
    requests = [
        Request(0, random_prompt(9), 20, PENALISED, STOPS),
        Request(1, random_prompt(6), 30, few),
        Request(2, random_prompt(7), 30, narrow, STOPS, barred=[[7, 8], [9, 9, 9]]),
    ]
    scripted(with_ngram, tiny, "llama", requests, right=0.9)


def test_grammars_hold_and_their_rows_keep_drafts(with_ngram, tiny):
    grammars = ["start: /[0-9]{14}-(the|é){9}/", 'start: /[a-f]{5}/ word "!"\nword[stop="z"]: /[w-z]{9,12}/']
    requests = [
        Request(
            seed, random_prompt(5), 60, Sampling(temperature=1, seed=seed), STOPS, grammar=grammars[seed // 2]
        )
        for seed in range(3)
    ]
    _, replies = scripted(with_ngram, tiny, "llama", requests, right=0.85, grammars=True)
    assert [reply.ending.reason for reply in replies[:2]] == [Reason.STOP] * 2


@pytest.mark.parametrize(("name", "at"), [("gpt-oss", 5), ("falcon-h1", 6), ("qwen", 7), ("falcon-h1", 8)])
@pytest.mark.parametrize("ending", ["stop", "length"])
def test_a_reply_that_ends_inside_its_drafts_stays_cached(with_ngram, tiny, name, at, ending):
    request = Request(0, random_prompt(30), 18, Sampling(temperature=50, seed=5))
    (whole,) = generate(tiny(name).engine, [request])
    assert whole.tokens.index(whole.tokens[at]) == at
    ends = {"stop_token_ids": [whole.tokens[at]]} if ending == "stop" else {"max_tokens": at + 1}
    engine = with_limits(with_ngram(name))
    script_drafts(engine, truths_of([request], [whole]), random.Random(0), right=1)
    del engine.scheduler.speculator._width
    (reply,) = generate_on_poison(engine, [replace(request, **ends)])
    assert reply.tokens == whole.tokens[: at + 1]
    turn = Request(0, [*request.prompt, *reply.tokens, 8, 9], 2, Sampling(logprobs=0))
    (next_reply,) = generate_on_poison(engine, [turn])
    assert next_reply.cached_tokens >= len(turn.prompt) - 3
    assert_greedy_like(tiny(name).oracle, [turn], [next_reply])


def test_more_stop_tokens_than_the_device_knows(with_ngram, tiny):
    requests = [
        Request(i, random_prompt(20), 40, HOT.model_copy(update={"seed": i}), range(300, 323))
        for i in range(4)
    ]
    whole = generate(tiny("falcon-h1").engine, [replace(each, stop_token_ids=()) for each in requests])
    engine = with_limits(with_ngram("falcon-h1"))
    script_drafts(engine, truths_of(requests, whole), random.Random(0), right=1)
    replies = generate(engine, requests)
    assert_same(replies, generate(tiny("falcon-h1").engine, requests))
    turns = [
        Request(i, [*random_prompt(20), *reply.tokens, 8], 2, Sampling(logprobs=0))
        for i, reply in enumerate(replies)
    ]
    assert_greedy_like(tiny("falcon-h1").oracle, turns, generate(engine, turns))


@pytest.mark.parametrize(("name", "seed"), [("llama", 0), ("gpt-oss", 1), ("falcon-h1", 2), ("qwen", 3)])
def test_any_history_keeps_the_pools_whole_and_the_state_right(with_ngram, tiny, name, seed):
    """Requests arrive, fork from earlier ones, stop, and are cancelled and preempted, with any drafts."""
    rng, limits = random.Random(seed), with_ngram(name).runner.limits
    cache = replace(limits.prefix_cache, host_bytes=2**25 * (seed % 2))
    engine = padded(with_ngram(name), slots=5, pages=6, max_model_len=80, step_tokens=24, prefix_cache=cache)
    scheduler, plain = engine.scheduler, with_limits(tiny(name).engine, max_model_len=80, prefix_cache=None)
    truths, expected, made, patterns = {}, {}, {}, set()
    script_drafts(engine, truths, rng, right=0.8)
    note = scheduler.speculator.note_outcomes
    scheduler.speculator.note_outcomes = lambda outcomes: (patterns.update(outcomes), note(outcomes))
    every_pattern = {(drafts, kept) for drafts in range(1, DRAFTS + 1) for kept in range(drafts + 1)}

    def has_seen_enough():
        assert len(truths) < 40
        return (
            len(truths) >= 8
            and patterns >= every_pattern
            and scheduler.preemptions
            and scheduler.cache.found_tokens
        )

    while not has_seen_enough() or engine.busy:
        if (
            not has_seen_enough()
            and len(scheduler.running) + len(scheduler.waiting) < 4
            and rng.random() < 0.3
        ):
            number, earlier = len(truths), rng.randrange(len(truths) + 1)
            known = len(truths[earlier]) - len(expected[earlier].tokens) if earlier < number else 0
            history = truths[earlier][: known + len(made[earlier])] if known else []
            prompt = history * (len(history) < 60) + random_prompt(rng.randint(1, 12))
            sampling = Sampling(temperature=rng.choice([0, 2]), seed=number, logprobs=0)
            request = Request(number, prompt, rng.randint(15, 45), sampling, rng.sample(range(323), 4))
            (expected[number],) = generate(plain, [request])
            truths[number], made[number] = [*prompt, *expected[number].tokens], []
            scheduler.submit(request)
        if scheduler.running and rng.random() < 0.03:
            scheduler.cancel(rng.choice(list(scheduler.running)))
        poison_free_memory(engine)
        output = engine.step()
        for at, (number, token) in enumerate(zip(output.ids, output.tokens, strict=True)):
            reply, count = expected[number], len(made[number])
            assert token == reply.tokens[count]
            assert output.logprobs[at].logprob == pytest.approx(reply.logprobs[count], abs=1e-4)
            made[number].append(token)
        for ending in output.endings:
            assert (ending, made[ending.id]) == (expected[ending.id].ending, expected[ending.id].tokens)
        owned = {page for each in scheduler.running.values() for page in each.pages}
        assert scheduler.pages.available + len(owned) == 6
        assert scheduler.slots.available + len(scheduler.running) == 5


def test_logits_that_are_not_finite_fail_one_request(with_ngram, tiny):
    requests, engine = greedy_requests((5, 6), 16), with_limits(with_ngram("falcon-h1"))
    expected = generate(tiny("falcon-h1").engine, requests)
    script_drafts(engine, truths_of(requests, expected), random.Random(0), right=1)

    def corrupt():
        if engine.scheduler.steps == 3:
            for tensor in engine.runner.caches.page_tensors:
                tensor[engine.scheduler.running[0].pages] = torch.nan

    failed, other = generate(engine, requests, before_step=corrupt)
    assert failed.ending.reason == Reason.FAILED and failed.tokens == expected[0].tokens[: len(failed.tokens)]
    assert_same([other], expected[1:])


def test_ngram_drafts_what_a_reply_repeats_on_two_ranks(tiny):
    """The second request must repeat three tokens in order, since every other order is barred."""
    barred = [[a, b] for a in (7, 8, 9) for b in (7, 8, 9) if (b - a) % 3 != 1]
    cycling = Request(1, [7, 8, 9] * 2, 30, Sampling(allowed_token_ids=[7, 8, 9]), barred=barred)
    requests = [Request(0, random_prompt(9), 12, Sampling(temperature=1, seed=1)), cycling]

    def work(engine):
        return generate(engine, requests), engine.scheduler.speculator

    folder = tiny("falcon-h1").settings.model
    (replies, speculator), _ = on_engine(folder, 2, work, speculative_config=always("ngram"))
    assert_same(replies, generate(tiny("falcon-h1").engine, requests))
    assert sum(speculator.accepted) >= 16


def test_a_forced_acceptance_length_is_met_and_leaves_the_caches_true(with_ngram, tiny):
    forced = always("ngram", rejection_sample_method="synthetic", synthetic_acceptance_length=2.87)
    engine = with_limits(with_ngram("falcon-h1"), speculation=Speculation(**forced))
    request = Request(0, random_prompt(5), 200, Sampling(logprobs=0))
    (reply,), speculator = generate(engine, [request]), engine.scheduler.speculator
    assert 1 + sum(speculator.accepted) / speculator.drafted_rows == pytest.approx(2.87, abs=0.05)
    assert reply.logprobs == pytest.approx(
        tiny("falcon-h1").oracle.score(request.prompt, reply.tokens), abs=1e-4
    )


def test_timed_decode_steps_have_no_drafts(with_ngram):
    engine = with_limits(with_ngram("falcon-h1"))
    assert time_decode(engine, rows=2, context=100, steps=9) > 0
    assert engine.scheduler.speculator.drafted_tokens == 0


def test_widths_are_tried_when_none_is_fixed(with_ngram, tiny):
    free = speculative(tiny("llama").settings, {"method": "ngram", "num_speculative_tokens": DRAFTS})
    engine = with_limits(with_ngram("llama"), speculation=free.speculative_config)
    requests = [Request(0, [7] * 9, 30, Sampling(logit_bias={7: 100.0}))]
    assert generate(engine, requests)[0].tokens == [7] * 30
    assert sum(engine.scheduler.speculator.accepted) == engine.scheduler.speculator.drafted_tokens > 0
