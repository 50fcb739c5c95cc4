"""Checks of logit adjustments and prompt logprobs, which run on CPU and on a GPU."""

import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from moray_worker.execution.grammars.supervisor import Grammars
from tests.worker.execution.driving import generate, random_prompt

STOPS = (2, 4)
PENALISED = Sampling(
    logit_bias={7: 3.0, 8: -2.5, 2: 100.0},
    repetition_penalty=1.3,
    frequency_penalty=0.4,
    presence_penalty=0.7,
    min_tokens=12,
    temperature=0.5,
    seed=1,
    logprobs=0,
)


def adjusted_by_hand(logits, request, output):
    wanted, counts = request.sampling, Counter(output)
    logits = logits.clone()
    for token, bias in wanted.logit_bias.items():
        logits[token] += bias
    for token in {*request.prompt, *output}:
        logits[token] *= 1 / wanted.repetition_penalty if logits[token] > 0 else wanted.repetition_penalty
    for token, count in counts.items():
        logits[token] -= wanted.presence_penalty + wanted.frequency_penalty * count
    if len(output) < wanted.min_tokens:
        logits[list(request.stop_token_ids)] = -torch.inf
    return logits


def check_penalties(engine):
    """Beside a plain request, and resumed from tokens that were generated elsewhere."""
    sampling = Sampling(temperature=0.5, seed=1, logprobs=0)
    first = Request(1, random_prompt(90), 20, PENALISED, STOPS)
    requests = [Request(0, random_prompt(9), 14, sampling), first, replace(first, id=2, generated=[7, 7, 9])]
    adjust, seen = engine._adjust, {0: [], 1: [], 2: []}

    def watch(step, logits):
        raw = logits.to("cpu", copy=True)
        adjust(step, logits)
        for sequence, before, after in zip(step.sampling, raw, logits.to("cpu", copy=True), strict=True):
            seen[sequence.id].append((before, after))

    engine._adjust = watch
    try:
        replies = generate(engine, requests)
    finally:
        engine._adjust = adjust
    assert all(torch.equal(before, after) for before, after in seen[0])
    for request, reply in zip(requests[1:], replies[1:], strict=True):
        output = [*request.generated, *reply.tokens]
        assert (len(output), output[-1]) == (13, 2)
        for at, (token, logprob) in enumerate(zip(reply.tokens, reply.logprobs, strict=True)):
            before, after = seen[request.id][at]
            so_far = output[: len(request.generated) + at]
            torch.testing.assert_close(after, adjusted_by_hand(before, request, so_far))
            assert logprob == pytest.approx(float(before.log_softmax(0)[token]), abs=1e-4), (
                "it is the raw one"
            )
    assert not engine.scheduler.adjusted


def grammars_for(engine, folder):
    grammars = Grammars(engine.scheduler, engine.runner.model.vocab_size)
    grammars.load_tokenizer((folder / "tokenizer.json").read_text(), STOPS)
    return grammars


def check_grammar(engine, folder):
    from tokenizers import Tokenizer

    tokenizer, pattern = Tokenizer.from_file(str(folder / "tokenizer.json")), "[0-9]{4}-(the|é){3}"

    def constrained(seed, generated=()):
        sampling = Sampling(temperature=1.0, seed=seed)
        return Request(seed, random_prompt(5), 30, sampling, STOPS, generated, grammar=f"start: /{pattern}/")

    plain = Request(9, random_prompt(7), 6, Sampling(temperature=1.0, seed=9))
    begun = tokenizer.encode("123").ids
    requests = [plain, constrained(1), constrained(2), constrained(3, begun)]
    free, *bound, resumed = generate(engine, requests, grammars=grammars_for(engine, folder))
    for tokens in (*(reply.tokens for reply in bound), begun + resumed.tokens):
        assert re.fullmatch(pattern, tokenizer.decode(tokens)) and tokens[-1] in STOPS
    assert not tokenizer.decode(free.tokens)[:4].isdigit()


def prompt_logprobs(engine, requests):
    """For each request, by position."""
    scores = {request.id: {} for request in requests}
    for request in requests:
        engine.scheduler.submit(request)
    while engine.busy:
        for request_id, position, entries in engine.step().prompt_logprobs:
            scores[request_id].update(enumerate(entries, start=position))
    return list(scores.values())


def check_prompt_logprobs(engine, oracle, tolerance, lengths=(1, 2, 150, 65)):
    requests = [
        Request(at, random_prompt(length), 3, Sampling(prompt_logprobs=at))
        for at, length in enumerate(lengths)
    ]
    for request, scores in zip(requests, prompt_logprobs(engine, requests), strict=True):
        expected = oracle.logprobs(request.prompt)
        assert list(scores) == list(range(1, len(request.prompt)))
        for position, (own, top_tokens, top) in scores.items():
            row = expected[position - 1]
            assert own == pytest.approx(float(row[request.prompt[position]]), abs=tolerance)
            assert top == pytest.approx(
                row.topk(request.sampling.prompt_logprobs).values.tolist(), abs=tolerance
            )
            assert top == pytest.approx(row[top_tokens].tolist(), abs=tolerance)
