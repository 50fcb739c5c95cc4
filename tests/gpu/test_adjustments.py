"""Penalties, grammars and prompt logprobs on a GPU, through captured graphs."""

import pytest
import torch

from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from moray_worker.contract.settings import EngineSettings
from moray_worker.startup.start import start_engine
from tests.support.checkpoints import write_checkpoint
from tests.support.oracle import Oracle
from tests.worker.execution import adjusting
from tests.worker.execution.driving import generate, random_prompt

pytestmark = pytest.mark.gpu

BFLOAT16_TOLERANCE = 0.25


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def engine(folder):
    limits = {"max_num_seqs": 4, "max_model_len": 320, "max_num_batched_tokens": 128, "kv_cache_tokens": 2048}
    return start_engine(EngineSettings(model=str(folder), device="cuda", **limits))


def test_biases_penalties_and_min_tokens(engine):
    adjusting.check_penalties(engine)


def test_grammar_masks(engine, folder):
    adjusting.check_grammar(engine, folder)


def test_prompt_logprobs(engine, folder):
    adjusting.check_prompt_logprobs(engine, Oracle(folder), BFLOAT16_TOLERANCE)


def test_adjustments_never_wait_for_the_device(engine, folder, monkeypatch):
    adjust = engine._adjust

    def strictly(step, logits):
        torch.cuda.set_sync_debug_mode("error")
        try:
            adjust(step, logits)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(engine, "_adjust", strictly)
    requests = [
        Request(0, random_prompt(9), 8, adjusting.PENALISED),
        Request(1, random_prompt(9), 8, Sampling(temperature=1.0), grammar="start: /[a-z]{99}/"),
    ]
    replies = generate(engine, requests, grammars=adjusting.grammars_for(engine, folder))
    assert [len(reply.tokens) for reply in replies] == [8, 8]
