"""Moray's logprobs, in float32 on CPU, against llama-server's for its five likeliest tokens at each step.

On a quantised file llama.cpp also rounds activations to 8 bits, which Moray does not. So each file is also
compared, far more tightly, with the float32 file that llama-quantize makes of it.
"""

import pytest
import torch

from moray_worker.describe.metadata import open_checkpoint
from moray_worker.verification.text import token_ids
from tests.support.ranks import logprobs_on_ranks

from . import programs

PROMPT_TOKENS, STEPS = 48, 12
EXACT_TOLERANCE = 0.005
ROUNDED_MEAN_TOLERANCE, ROUNDED_TOLERANCE = 0.15, 0.6


def their_logprobs(path, tokens):
    """For each step, a token id and a logprob for each of the likeliest tokens."""
    settings = {"n_predict": 1, "n_probs": 5, "temperature": 0, "cache_prompt": False}
    with programs.server(path) as post:
        replies = [
            post("completion", {"prompt": tokens[: PROMPT_TOKENS + step], **settings})
            for step in range(STEPS)
        ]
    steps = [reply.get("completion_probabilities") for reply in replies]
    # It reports nothing for a token that ends inside a character.
    return {step: each[0]["top_logprobs"] for step, each in enumerate(steps) if each}


def errors(ours, theirs):
    assert len(theirs) > STEPS // 2
    pairs = [(step, entry) for step, entries in theirs.items() for entry in entries]
    return torch.tensor([abs(ours[step, entry["id"]] - entry["logprob"]) for step, entry in pairs])


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"])
@pytest.mark.parametrize("name", ["smollm2", "falcon-h1", "qwen", "qwen-moe"])
def test_a_file_that_llama_cpp_quantised(models, name, kind):
    path = programs.quantize(models[name], kind)
    checkpoint = open_checkpoint(path)
    tokens = token_ids(checkpoint)[0][: PROMPT_TOKENS + STEPS - 1]
    widened = programs.quantize(path, "F32")
    rounded, exact = their_logprobs(path, tokens), their_logprobs(widened, tokens)
    widened.unlink()
    for size in 1, 2:
        chunks = [PROMPT_TOKENS] + [1] * (STEPS - 1)
        ours = logprobs_on_ranks(path, size, tokens, chunks)[PROMPT_TOKENS - 1 :]
        loose, tight = errors(ours, rounded), errors(ours, exact)
        types = "+".join(sorted(set(checkpoint.quantization.gguf_types.values())))
        print(
            f"\n{name} {kind} ({types}), TP {size}: mean {loose.mean():.3f}, worst {loose.max():.3f};", end=""
        )
        print(f" against its float32 copy, worst {tight.max():.5f}", end=" ")
        assert tight.max() < EXACT_TOLERANCE
        assert loose.mean() < ROUNDED_MEAN_TOLERANCE and loose.max() < ROUNDED_TOLERANCE


def test_a_file_that_llama_cpp_split(models, tmp_path):
    whole = programs.quantize(models["falcon-h1"], "Q4_K_M")
    programs.run(
        "llama-gguf-split", "--split-max-tensors", 16, "--no-tensor-first-split", whole, tmp_path / "m"
    )
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) > 2
    assert torch.equal(logprobs_on_ranks(parts[0], 1, [5, 6, 7]), logprobs_on_ranks(whole, 1, [5, 6, 7]))
