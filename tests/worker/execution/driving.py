"""Drive an engine in this process, on any device."""

import random
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from moray_worker.execution.engine import Engine
from moray_worker.execution.runner import Runner
from moray_worker.scheduling.capacity import graph_capacities
from moray_worker.startup.warm_up import empty_plan


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    top: list = field(default_factory=list)
    ending: object = None
    cached_tokens: int = 0


def random_prompt(length, vocab_size=323):
    rng = random.Random(length)
    return [rng.randrange(vocab_size) for _ in range(length)]


def greedy_requests(lengths, max_tokens):
    return [Request(i, random_prompt(n), max_tokens, Sampling(logprobs=0)) for i, n in enumerate(lengths)]


def with_limits(engine, padded=False, **changes):
    """A fresh engine on the same weights. If `padded`, it steps as it would with graphs."""
    old = engine.runner
    limits = replace(old.limits, capacities=(), **changes)
    return Engine(fresh_runner(old, with_capacities(limits) if padded else limits))


def with_capacities(limits):
    """Roomier than the limits need, so that steps have empty rows of both kinds."""
    return replace(limits, capacities=graph_capacities(limits.step_rows + 3, limits.step_tokens + 3))


def fresh_runner(old, limits):
    """In place of each graph it launches what that would hold, knowing no more than a graph does."""
    caches = old.model.allocate_caches(limits.slots + 1, limits.pages + 1)
    runner = Runner(old.model, limits, caches)
    for capacity in limits.capacities:
        replay = partial(runner.model_pass.launch_for_graph, empty_plan(capacity))
        runner.model_pass.graphs[capacity] = SimpleNamespace(replay=replay)
        if capacity.width > 1 and runner.drafts.drafter.fits_graph:
            rows = runner.wide_rows(empty_plan(capacity))
            runner.drafts.graphs[capacity] = SimpleNamespace(
                replay=lambda rows=rows: runner.drafts.drafter.propose(rows)
            )
    return runner


def generate(engine, requests, before_step=lambda: None, grammars=None):
    """Run `requests` together, and return their replies in the same order."""
    replies = {
        request.id: Reply(ending=(grammars or engine.scheduler).submit(request)) for request in requests
    }
    while engine.busy or (grammars and grammars.busy):
        before_step()
        output = engine.step()
        output.endings += grammars.tend() if grammars else []
        for request_id, token in zip(output.ids, output.tokens, strict=True):
            replies[request_id].tokens.append(token)
        for index, (logprob, top_tokens, top_logprobs) in output.logprobs.items():
            replies[output.ids[index]].logprobs.append(logprob)
            replies[output.ids[index]].top.append(dict(zip(top_tokens, top_logprobs, strict=True)))
        for request_id, count in output.cached_tokens.items():
            replies[request_id].cached_tokens = count
        for ending in output.endings:
            replies[ending.id].ending = ending
    return list(replies.values())


def forced_logits(engine, prompts, outputs):
    """Make each prompt continue with its `outputs`, through the real loop and any captured graphs.

    Returns for each prompt the float32 `[len(output), vocab]` logits, on the CPU, that preceded each token.
    """
    logits_of = [[] for _ in prompts]

    sample = engine.runner.sample

    def force(plan, logits):
        owners = {sequence.slot: sequence.id for sequence in engine.scheduler.running.values()}
        seen = None if logits is None else logits.to("cpu", copy=True)
        for row, slot in enumerate(plan.sections().sample_slots.tolist()):
            own = logits_of[owners[slot]]
            logits[row] = -torch.inf
            logits[row, outputs[owners[slot]][len(own)]] = 0
            own.append(seen[row])
        return sample(plan, logits)

    whole = Sampling(logprobs=0)  # so that ranks gather their logits
    requests = [Request(i, prompt, len(outputs[i]), whole) for i, prompt in enumerate(prompts)]
    with patch.object(engine.runner, "sample", force):
        replies = generate(engine, requests)
    assert [reply.tokens for reply in replies] == [list(output) for output in outputs]
    return [torch.stack(rows) for rows in logits_of]


def assert_greedy_like(oracle, requests, replies):
    """Every token is the oracle's likeliest after the tokens before it, with its logprob within 1e-4."""
    for request, reply in zip(requests, replies, strict=True):
        assert len(reply.tokens) == request.max_tokens
        best = oracle.logprobs([*request.prompt, *reply.tokens])[len(request.prompt) - 1 : -1].max(-1)
        assert reply.tokens == best.indices.tolist()
        assert reply.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)
