"""Hits on the kernels, with graphs and with `deferred` updates pending in the snapshot."""

import pytest
import torch

from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from moray_worker.contract.settings import EngineSettings
from moray_worker.execution.cache_moves import CacheMoves
from moray_worker.startup.start import start_engine
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.worker.execution.driving import forced_logits, generate, random_prompt

pytestmark = pytest.mark.gpu

PROMPT = random_prompt(70)


@pytest.fixture(scope="module", params=FAMILIES)
def started(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp(request.param), request.param)
    limits = {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 128, "kv_cache_tokens": 2048}
    engine = start_engine(
        EngineSettings(model=str(folder), mamba_ssu_algorithm="deferred", cpu_cache_size=0.05, **limits)
    )
    assert engine.runner.model_pass.graphs
    return engine


@pytest.fixture
def engine(started, monkeypatch):
    move = CacheMoves.make

    def move_without_waiting(self, plan):
        torch.cuda.set_sync_debug_mode("error")
        try:
            move(self, plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(CacheMoves, "make", move_without_waiting)
    started.scheduler.cache.store.clear()
    return started


def ask(engine, prompt, max_tokens, **fields):
    return generate(engine, [Request(0, prompt, max_tokens, Sampling(logprobs=0, **fields))])[0]


def evict_to_host(engine):
    """And overwrites the device's copies."""
    store = engine.scheduler.cache.store
    for snapshot in list(store.on_device):
        store.evict(snapshot)
    ask(engine, [5], 1)
    for tensor in (*engine.runner.caches.slot_tensors, *engine.runner.caches.page_tensors):
        tensor.zero_()
    assert store.host.starts and not store.on_device


@pytest.mark.parametrize("through_host", [False, True])
@pytest.mark.parametrize("tokens", [4, 9, 14])
def test_decoding_on_from_a_snapshot_equals_never_having_stopped(engine, tokens, through_host):
    whole = ask(engine, PROMPT, 30, skip_prefix_cache=True)
    first = ask(engine, PROMPT, tokens)
    if through_host:
        evict_to_host(engine)
    rest = ask(engine, PROMPT + first.tokens, 30 - tokens)
    assert rest.cached_tokens == len(PROMPT) + tokens - 1
    assert first.tokens + rest.tokens == whole.tokens
    assert first.logprobs + rest.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


def test_a_whole_cached_prompt_gives_the_same_reply(engine):
    if not engine.runner.model.slot_bytes:
        pytest.skip("a model with only pages computes its last token again, with other kernels")
    cold, warm = ask(engine, PROMPT, 12), ask(engine, PROMPT, 12)
    assert (warm.cached_tokens, warm.tokens) == (len(PROMPT), cold.tokens)
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=1e-4)


@pytest.mark.parametrize("through_host", [False, True])
def test_prefill_on_top_of_pending_updates_matches_a_cold_run(engine, through_host):
    history = PROMPT + ask(engine, PROMPT, 6).tokens
    if through_host:
        evict_to_host(engine)
    cache, turn = engine.scheduler.cache, ([[*history, 7, 8]], [random_prompt(9)])
    before = cache.found_tokens
    (warm,) = forced_logits(engine, *turn)
    assert cache.found_tokens - before == len(history) - 1
    cache.store.clear()
    (cold,) = forced_logits(engine, *turn)
    # In bfloat16, other chunks round otherwise. The median, since that can flip a choice of expert.
    error = ((warm - cold).norm(dim=1) / cold.norm(dim=1)).median().item()
    print(f"relative error {error:.4f}")
    assert error < 0.05
