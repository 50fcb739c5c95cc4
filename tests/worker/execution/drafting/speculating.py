"""Engines with drafts, and a drafter that is right or wrong as a test wishes."""

import random
from dataclasses import replace

import pytest
import torch

from moray_worker.contract.settings import EngineSettings
from moray_worker.execution.engine import Engine
from moray_worker.scheduling.capacity import Capacity
from tests.worker.execution.driving import fresh_runner, generate

DRAFTS = 3


def always(method, drafts=DRAFTS, **keys):
    """A config under which the width does not depend on any timing."""
    fixed = {"num_speculative_tokens_per_batch_size": [[1, 512, drafts]]}
    return {"method": method, "num_speculative_tokens": drafts} | fixed | keys


def speculative(settings, config):
    return EngineSettings(**settings.model_dump() | {"speculative_config": config})


def padded(engine, **changes):
    """A fresh engine that steps as it would with graphs. Each wide step has an empty row."""
    limits = replace(engine.runner.limits, **changes)
    sizes = [(rows, width) for rows in range(1, 4) for width in range(2, limits.widest + 1)]
    capacities = sorted(Capacity((rows + 1) * width, rows + 1, 0, width) for rows, width in sizes)
    return Engine(fresh_runner(engine.runner, replace(limits, capacities=tuple(capacities))))


def script_drafts(engine, truths, rng, right=0.7):
    """`truths` has each request's whole sequence, by id. Drafts are from it, or wrong, at any width."""
    speculator = engine.scheduler.speculator
    speculator._width = lambda rows, drafting, widest: (
        rng.randint(min(2, widest) - (rng.random() < 0.2), widest) or 1
    )

    def guess(sequence, count):
        truth = [*truths[sequence.id][len(sequence.tokens) :], *[7] * count][:count]
        return [token if rng.random() < right else rng.randrange(20) for token in truth]

    speculator._guess = guess


def truths_of(requests, replies):
    pairs = zip(requests, replies, strict=True)
    return {request.id: [*request.prompt, *request.generated, *reply.tokens] for request, reply in pairs}


def poison_free_memory(engine):
    caches, scheduler = engine.runner.caches, engine.scheduler
    if scheduler.cache.store.moves:  # They still have to read what was just freed.
        return
    for tensors, pool in ((caches.slot_tensors, scheduler.slots), (caches.page_tensors, scheduler.pages)):
        for tensor in tensors:
            tensor[[0, *pool.free_numbers]] = torch.nan if tensor.is_floating_point() else 5


def assert_same(replies, expected):
    assert [(each.tokens, each.ending) for each in replies] == [
        (each.tokens, each.ending) for each in expected
    ]
    for reply, plain in zip(replies, expected, strict=True):
        assert reply.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
        assert reply.top == [pytest.approx(top, abs=1e-4) for top in plain.top]


def generate_on_poison(engine, requests, **options):
    return generate(engine, requests, before_step=lambda: poison_free_memory(engine), **options)


def watch_drafts(engine, truths, right=0.7):
    """Notes each row's request, position, drafts and logits. A random head is hardly ever right, so the model
    is then given drafts from `truths` instead.
    """
    drafter, seen, logits, rng = engine.runner.drafts.drafter, [], [], random.Random(0)
    draw, propose, lengths = drafter._draw, drafter.propose, engine.runner.model_pass.lengths
    drafter._draw = lambda own, *rest: (logits.append(own[:, :323].to("cpu", copy=True)), draw(own, *rest))[1]

    def watched(rows):
        logits.clear()
        propose(rows)
        drafts, owners = (
            rows.tokens[:, 1:],
            {each.slot: each.id for each in engine.scheduler.running.values()},
        )
        for row, slot in enumerate(filter(None, rows.slots.tolist())):
            number, position = owners[slot], int(lengths[slot])
            seen.append((number, position, drafts[row].tolist(), torch.stack([each[row] for each in logits])))
            for at, token in enumerate(truths[number][position + 1 : position + rows.capacity.width]):
                if rng.random() < right:
                    drafts[row, at] = token

    drafter.propose = watched
    return seen


def check_draft_logits(oracle, truths, seen):
    assert len(seen) >= 3
    for number, position, drafts, logits in seen:
        expected = oracle.draft_logits(truths[number][: position + 1], drafts)
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
