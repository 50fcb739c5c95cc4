"""The whole path: gRPC, the coordinator, Ray, and two NCCL ranks, which share a card if there is only one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moray_worker.contract.request import Request, Sampling
from moray_worker.contract.settings import EngineSettings
from moray_worker.layers.collectives import Group
from moray_worker.startup.start import start_engine
from tests.end_to_end.live_server import LiveServer
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.ranks import load_on_cpu, sequence_logits
from tests.worker.execution.driving import generate, random_prompt

pytestmark = pytest.mark.gpu

LIMITS = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 128, "kv_cache_tokens": 2048}
NEW_TOKENS = 5


def error_against_float32(model, prompts, outputs, tops):
    """The median over steps: experts cannot be forced here, and a near-tie's flip is a large error."""
    errors = []
    for prompt, output, steps in zip(prompts, outputs, tops, strict=True):
        exact = sequence_logits(model, [*prompt, *output[:-1]])[len(prompt) - 1 :].log_softmax(-1)
        for row, top in zip(exact, steps, strict=True):
            errors.append((row[list(top)] - torch.tensor(list(top.values()))).abs().mean())
    return torch.stack(errors).median().item()


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_match_one(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    prompts = [random_prompt(length) for length in (1, 9, 16, 33, 50, 70, 101, 140)]
    flags = [part for name, value in LIMITS.items() for part in ("--" + name.replace("_", "-"), value)]
    sharing = {"MORAY_SHARE_ONE_GPU": "1"} if torch.cuda.device_count() == 1 else {}
    with LiveServer(folder, "--tensor-parallel-size", 2, *flags, environment=sharing) as server:
        engine = start_engine(EngineSettings(model=str(folder), **LIMITS))
        one = generate(
            engine, [Request(i, p, NEW_TOKENS, Sampling(logprobs=10)) for i, p in enumerate(prompts)]
        )
        client = server.wait_until_serving()
        assert (
            client.model_info().tensor_parallel_size == 2 and "cpu" not in client.model_info().device.lower()
        )

        def ask(prompt, logprobs=10):
            options = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": logprobs}
            return client.generate(prompt, **options)

        with ThreadPoolExecutor(len(prompts)) as threads:
            two = list(threads.map(ask, prompts))
            # Without logprobs, a row's logits stay on their ranks.
            mixed = list(threads.map(ask, prompts, [None, None, None, 0] * 2))

    model = load_on_cpu(folder, Group())
    error_of_one = error_against_float32(model, prompts, [r.tokens for r in one], [r.top for r in one])
    error_of_two = error_against_float32(
        model, prompts, [r.token_ids for r in two], [r.top_logprobs for r in two]
    )
    same = sum(a.tokens == b.token_ids for a, b in zip(one, two, strict=True))
    print(f"{family}: logprob errors {error_of_one:.4f} and {error_of_two:.4f}; {same} replies equal")
    assert error_of_two <= 2 * error_of_one < 0.2
    assert same >= len(prompts) / 2
    assert sum(a.token_ids == b.token_ids for a, b in zip(two, mixed, strict=True)) >= len(prompts) / 2
