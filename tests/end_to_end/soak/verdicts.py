"""What must hold when the soak is over."""

import statistics

import torch

from moray_kernels.reference.sampling import _gumbel_noise

NEAR_TIE = 2e-4


def check_near_tie(oracle, case, expected, tokens):
    """Where the replies part, transformers must score the two tokens alike, sampling noise included."""
    parted = [index for index, pair in enumerate(zip(expected, tokens, strict=False)) if pair[0] != pair[1]]
    assert parted, f"{case} gave {len(tokens)} tokens instead of {len(expected)}"
    context = [*case.prompt, *expected[: parted[0]]]
    rivals = torch.tensor([expected[parted[0]], tokens[parted[0]]])
    scores = oracle.logprobs(context)[-1, rivals]
    if case.temperature:
        scores = scores / case.temperature + _gumbel_noise(rivals, case.seed, len(context))
    margin = (scores[0] - scores[1]).abs().item()
    assert margin < NEAR_TIE, f"{case} differs at token {parted[0]}, by a margin of {margin}"


def check_flat_memory(samples):
    """`samples` are each process's MiB over time. The first quarter warms up; the second is the baseline."""
    report = {}
    for name, series in samples.items():
        quarter = len(series) // 4
        before, after = statistics.median(series[quarter : 2 * quarter]), statistics.median(series[-quarter:])
        report[name] = [round(before), round(after)]
        assert after < 1.05 * before + 8, f"{name} grew from {before:.0f} to {after:.0f} MiB"
    return report
