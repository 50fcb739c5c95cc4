"""With `--batch-invariant`, a request's tokens and logprobs are the same bits however it is served."""

import random
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer

from moray_kernels.cuda.contest import Contest
from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from moray_worker.contract.settings import EngineSettings
from moray_worker.contract.speculation import Speculation
from moray_worker.describe.metadata import open_checkpoint
from moray_worker.startup.start import start_engine
from tests.support.checkpoints import A_FEW_LAYERS, VARIANTS, write_checkpoint, write_few_layers
from tests.support.fp8 import quantize_fp8
from tests.support.gguf_files import q4_k_m, write_gguf, write_source
from tests.worker.execution.driving import generate, with_limits

pytestmark = pytest.mark.gpu

LIMITS = {"max_model_len": 1024, "max_num_seqs": 40, "max_num_batched_tokens": 1100, "kv_cache_tokens": 16384}
NARROW = {
    "kv_cache_dtype": "fp8",
    "mamba_ssm_cache_dtype": "float16",
    "enable_mamba_cache_stochastic_rounding": True,
}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 5,
    "num_speculative_tokens_per_batch_size": [[1, 64, 5]],
}
FORCED = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
DRAWS = [{}, {"temperature": 1.0}, {"temperature": 0.8, "top_p": 0.9, "top_k": 50}, {"presence_penalty": 0.5}]


def started(model, **settings):
    usual = LIMITS | {"batch_invariant": True, "enforce_eager": True}
    return start_engine(EngineSettings(model=str(model), **usual | settings))


@contextmanager
def tuned_at_random(seed):
    """A restart with an empty tuning cache may find any way to be the fastest."""
    rng = random.Random(seed)
    with patch.object(Contest, "ranking", lambda self, key, tokens, ways, prepare: [rng.choice(ways)]):
        yield


def served(engine, arrivals, preempting_steps=()):
    """For each id, its tokens with their logprobs. `arrivals` are `(step, request)`."""
    bits, cached, arrivals, step = defaultdict(list), 0, sorted(arrivals, key=lambda each: -each[0]), 0
    while arrivals or engine.busy:
        while arrivals and (arrivals[-1][0] <= step or not engine.busy):
            assert engine.scheduler.submit(arrivals.pop()[1]) is None
        if step in preempting_steps and engine.scheduler.running:
            engine.scheduler._preempt(next(reversed(engine.scheduler.running.values())))
        output, step = engine.step(), step + 1
        cached += sum(output.cached_tokens.values())
        for request_id, position, entries in output.prompt_logprobs:
            bits["prompt", request_id][position - 1 :] = entries
        for index, (request_id, token) in enumerate(zip(output.ids, output.tokens, strict=True)):
            bits[request_id].append((token, output.logprobs[index]))
    return bits, cached


def conversations(engine, rng):
    """Requests that share starts and go on from each other's replies, and the bits of each alone and cold."""
    requests, expected, vocabulary = [], {}, range(min(engine.runner.model.vocab_size, 30_000))
    for number, added in enumerate((1, 63, 64, 65, 129, 200, 17, 40, 0, 70, 600)):
        prompt = []
        if 6 <= number < 10:
            earlier = rng.choice(requests[2:6])
            prompt = [*earlier.prompt, *(token for token, _ in expected[earlier.id] if added)]
        prompt += rng.choices(vocabulary, k=added)
        scored = {"prompt_logprobs": 1} if number == 4 else {}
        sampling = Sampling(logprobs=3, seed=number, **rng.choice(DRAWS), **scored)
        requests.append(Request(number, prompt, rng.randint(10, 36), sampling))
        cold = replace(requests[-1], sampling=sampling.model_copy(update={"skip_prefix_cache": True}))
        expected |= served(engine, [(0, cold)])[0]
    return requests, expected


def differences(engine, requests, expected, rng, seen):
    """Which of the requests' copies differ. Some resume in mid-reply, as after a failover."""
    arrivals, wanted = [], {}
    for number in range(rng.choice([12, 45])):
        request = requests[number % len(requests)]
        resumed = rng.choice([0, 0, rng.randrange(request.max_tokens)])
        generated = [token for token, _ in expected[request.id][:resumed]]
        arrivals.append(
            (rng.choice([0, rng.randrange(60)]), replace(request, id=number, generated=generated))
        )
        wanted[number] = expected[request.id][resumed:]
        if ("prompt", request.id) in expected and not resumed:
            wanted["prompt", number] = expected["prompt", request.id]
    bits, cached = served(engine, arrivals, rng.sample(range(70), 6))
    seen.update(cached_tokens=cached, preemptions=engine.scheduler.preemptions)
    return [key for key in wanted if bits[key] != wanted[key]]


def differences_over_schedules(model, **settings):
    rng, seen = random.Random(0), Counter()
    with tuned_at_random(1):
        requests, expected = conversations(started(model, **settings), rng)
    with tuned_at_random(2):
        engine = started(model, **settings)
        schedules = [
            engine,
            with_limits(engine, step_tokens=64, pages=44, max_model_len=700),
            with_limits(engine, padded=True, step_tokens=150, pages=70),
        ]
        found = [differences(each, requests, expected, rng, seen) for each in schedules]
    with tuned_at_random(3):
        # Dummy weights start only with forced acceptance, which the new limits then take away.
        engine = started(model, speculative_config=NGRAM | FORCED, **settings)
        engine = with_limits(engine, speculation=Speculation(**NGRAM))
        speculator = engine.scheduler.speculator
        with patch.object(speculator, "_guess", mostly_right_guesses(requests, expected, rng)):
            found.append(differences(engine, requests, expected, rng, seen))
    assert seen["cached_tokens"] and seen["preemptions"] and speculator.accepted[0]
    return found


def mostly_right_guesses(requests, expected, rng):
    replies = {each.sampling.seed: [token for token, _ in expected[each.id]] for each in requests}

    def guess(sequence, count):
        rest = replies[sequence.request.sampling.seed][len(sequence.tokens) - len(sequence.request.prompt) :]
        return [token if rng.random() < 0.9 else 0 for token in [*rest, *[0] * count][:count]]

    return guess


@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_checkpoints(tmp_path, name):
    assert not any(differences_over_schedules(write_checkpoint(tmp_path, name)))


@pytest.mark.parametrize("settings", [NARROW, {"portable_kernels": True}], ids=["narrow", "portable"])
@pytest.mark.parametrize("name", ["gpt-oss", "nemotron-h", "qwen-moe"])
def test_other_caches_and_kernels(tmp_path, name, settings):
    assert not any(differences_over_schedules(write_checkpoint(tmp_path, name), **settings))


@pytest.mark.parametrize("types", ["Q8_0", "Q4_0", q4_k_m])
def test_gguf(tmp_path, types):
    source = write_source(tmp_path / "source", "falcon-h1", mamba_d_state=256)
    assert not any(differences_over_schedules(write_gguf(source, tmp_path / "m.gguf", types)))


@pytest.mark.parametrize("strategy", ["tensor", "block"])
def test_fp8(tmp_path, strategy):
    folder = write_checkpoint(tmp_path, "falcon-h1", intermediate_size=224)
    quantize_fp8(folder, "compressed-tensors", strategy)
    assert not any(differences_over_schedules(folder))


@pytest.mark.parametrize("name", A_FEW_LAYERS)
def test_real_widths(tmp_path, name):
    assert not any(differences_over_schedules(write_few_layers(tmp_path, name), load_format="dummy"))


def test_every_schedule_differs_without_the_flag(tmp_path):
    folder = write_few_layers(tmp_path, "nemotron-3-nano-30b-a3b-nvfp4")
    assert all(differences_over_schedules(folder, load_format="dummy", batch_invariant=False))


def test_smollm2_replies_alone_as_it_does_among_64():
    folder = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    topics = ["eels", "reefs", "tides", "octopuses", "lighthouses", "sailing", "salt", "whales"]
    asks = ["Tell a story about", "Explain", "Write a poem on", "List facts about", "Argue against"]
    asks += ["Teach a child about", "Give the history of", "Write a letter about"]
    turns = [f"<|im_start|>user\n{a} {t}.<|im_end|>\n<|im_start|>assistant\n" for a in asks for t in topics]
    sampling = Sampling(logprobs=0, skip_prefix_cache=True)
    requests = [Request(i, tokenizer.encode(turn).ids, 200, sampling) for i, turn in enumerate(turns)]
    engine = started(folder, enforce_eager=False, max_num_seqs=64, max_num_batched_tokens=128)
    together = generate(engine, requests)
    assert [generate(engine, [each])[0] for each in requests[:24]] == together[:24]
