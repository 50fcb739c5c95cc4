"""Graphs change no result, on one rank or two, and nothing is tuned once they are captured."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from moray_kernels import KernelOptions
from moray_kernels.cuda.contest import Contest
from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from moray_worker.contract.settings import EngineSettings
from moray_worker.execution.engine import Engine
from moray_worker.layers.collectives import Group, join_group
from moray_worker.startup.start import start_engine, start_runner
from tests.gpu.forcing import LIMITS, ForcedKernels, Judge, positions_told, random_texts
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.worker.execution.driving import forced_logits, fresh_runner, generate, random_prompt

pytestmark = pytest.mark.gpu


def logits_three_ways(folder, group, plans=None):
    """From graphs; from the same padded steps, launched kernel by kernel; and from unpadded steps."""
    device = torch.device("cuda", torch.cuda.current_device())
    results, replayed = [], []

    def publish(plan):
        replayed.append(plan)
        if plans:
            plans.put(plan)

    with positions_told():
        settings = EngineSettings(model=str(folder), **LIMITS)
        graphed = start_runner(settings, ForcedKernels(KernelOptions(), device), group)
        unpadded = replace(graphed.limits, capacities=())
        for runner in (graphed, fresh_runner(graphed, graphed.limits), fresh_runner(graphed, unpadded)):
            if group.rank:
                for plan in iter(plans.get, None):
                    runner.run_alone(plan)
                continue
            results.append(torch.cat(forced_logits(Engine(runner, publish), *random_texts(323))).numpy())
            if runner is graphed:
                assert all(plan.capacity in runner.model_pass.graphs for plan in replayed)
                assert any(map(is_mixed_with_empty_rows, replayed))
            if plans:
                plans.put(None)
    return results


def is_mixed_with_empty_rows(plan):
    decode_slots, prefill_slots = plan.sections().decode_slots, plan.sections().prefill_rows[::5]
    return all(slots.any() and not slots.all() for slots in (decode_slots, prefill_slots))


def on_rank(work, folder, plans, rank):
    if torch.cuda.device_count() == 1:  # NCCL refuses two ranks on one card of one host.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    listener = None if rank else socket.create_server(("127.0.0.1", 0))
    meeting = {"listener": listener, "file": str(folder / "store"), "timeout_seconds": 120}
    return work(folder, join_group(rank, 2, ("", 0), device, **meeting), plans)


def on_two_ranks(work, folder):
    """`work` takes the folder, the group, and a queue for rank 0's plans."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as processes:
        plans = manager.Queue()
        first, second = (processes.submit(partial(on_rank, work, folder, plans, rank)) for rank in range(2))
        first.add_done_callback(lambda _: [plans.put(None) for _ in range(3)])  # Even if it failed.
        for rank in as_completed((first, second)):  # The first error is the cause of the other.
            rank.result()
        return first.result()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_on_and_off_give_the_same_logits(tmp_path, family, ranks):
    folder = write_checkpoint(tmp_path, family)
    results = on_two_ranks(logits_three_ways, folder) if ranks == 2 else logits_three_ways(folder, Group())
    graphed, launched, unpadded = map(torch.from_numpy, results)
    assert torch.equal(graphed, launched)
    judge = Judge(folder, *random_texts(323))
    judge.assert_matches(graphed)
    judge.assert_matches(unpadded)


def logits_after_tuning(*arguments):
    with patch("moray_worker.startup.start._LEAST_BYTES_WORTH_TUNING", 0):
        return logits_three_ways(*arguments)


@pytest.mark.parametrize("family", ["falcon-h1", "nemotron-h"])
def test_ranks_that_tuned_their_steps_apart_give_the_right_logits(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    graphed, *_ = on_two_ranks(logits_after_tuning, folder)
    Judge(folder, *random_texts(323)).assert_matches(torch.from_numpy(graphed))


@pytest.mark.parametrize("slots", [8, 100])
def test_requests_meet_no_size_that_the_start_did_not(tmp_path, slots):
    limits = {"max_num_seqs": slots, "max_model_len": 256, "max_num_batched_tokens": 160}
    model = str(write_checkpoint(tmp_path, "nemotron-h"))
    engine = start_engine(EngineSettings(model=model, kv_cache_tokens=16384, **limits))
    requests = [
        Request(i, random_prompt(1 + i % 70), 1 + i, Sampling(prompt_logprobs=0 if i % 3 else None))
        for i in range(110)
    ]
    with patch.object(Contest, "ranking", side_effect=AssertionError("a size was new")):
        assert [len(reply.tokens) for reply in generate(engine, requests)] == list(range(1, 111))
