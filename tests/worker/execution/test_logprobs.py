"""The likeliest tokens that go with a logprob."""

import pytest
import torch

from moray_worker.execution.sampler import log_softmax, logprobs_of


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("rows", "top"), [(1, 1), (1, 20), (70, 5)])
def test_with_batch_invariance_ties_go_to_the_lowest_id(device, rows, top):
    logits = torch.randint(3000, (rows, 20_000), generator=torch.Generator().manual_seed(0)) / 100
    logits[0, 7] = 200  # Its logprob is zero.
    logits[:, ::3] = -torch.inf
    logprobs = log_softmax(logits.to(device), 19_995)
    _, tokens, values = logprobs_of(logprobs, logprobs.new_zeros(rows), top, invariant=True)
    expected = logprobs.cpu().sort(descending=True, stable=True)
    assert tokens.tolist() == expected.indices[:, :top].tolist()
    assert values.tolist() == expected.values[:, :top].tolist()
