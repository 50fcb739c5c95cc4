"""A greedy head's largest logit is the whole head's, against float64 and against a batch's bits."""

import pytest
import torch

from moray_kernels import WeightFormat, Weights
from moray_kernels.cuda.shortlist import Shortlist, coarse_copy
from tests.kernels.inputs import CPU, GPU, kernels, normal


def as_the_kernels_read(copy):
    return copy.dequantize().bfloat16().double()


def greedy_logits(operations, head, x, tokens=None):
    greedy = operations.greedy_head(
        operations.prepare(Weights(WeightFormat.DENSE, head)), tokens or len(head)
    )
    assert isinstance(greedy, Shortlist)
    return torch.cat([greedy(row, torch.empty(1, len(head), device=GPU)) for row in x.split(1)])


def test_a_radius_covers_the_worst_input_and_little_more():
    head = normal(5000, 96, device=CPU) ** 3 * torch.logspace(-12, 12, 5000, dtype=torch.bfloat16)[:, None]
    head[7], head[8, :16] = 0, 0
    copy, radii = coarse_copy(head)
    worst = (as_the_kernels_read(copy) - head.double()).norm(dim=1)  # from an x along the row's error
    assert (worst <= radii).all() and (radii <= worst + 1e-4 * head.double().norm(dim=1)).all()
    assert (radii <= 0.01 * head.double().norm(dim=1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("rows, depth", [(72, 32), (9000, 2880), (70_000, 256)])
def test_rows_that_the_copy_would_misorder_are_told_apart(portable, rows, depth):
    head, x = normal(rows, depth), normal(20, depth)
    twins = torch.randperm(rows, device=GPU)[:60]
    head[twins] = head[0] + normal(60, depth) / 256
    x += head[0]
    exact = x.double() @ head.double().T
    assert (x.double() @ as_the_kernels_read(coarse_copy(head)[0]).T).argmax(1).ne(exact.argmax(1)).any()
    largest, chosen = greedy_logits(kernels(portable=portable), head, x).max(1, keepdim=True)
    for own in (largest.double(), exact.gather(1, chosen)):
        torch.testing.assert_close(own, exact.amax(1, keepdim=True), rtol=4e-5, atol=0)


@pytest.mark.gpu
def test_with_batch_invariance_the_largest_has_the_bits_of_a_batch(portable):
    operations, head, x = (
        kernels(portable=portable, batch_invariant=True),
        normal(9000, 2688),
        normal(20, 2688),
    )
    head[4500:] = head[:4500]  # Every logit is tied.
    whole = operations.logits(x, operations.prepare(Weights(WeightFormat.DENSE, head)))
    own = greedy_logits(operations, head, x)
    assert torch.equal(own.amax(1), whole.amax(1))
    assert torch.equal(own == own.amax(1, keepdim=True), whole == whole.amax(1, keepdim=True))
    assert (own != whole).float().mean() > 0.9


@pytest.mark.gpu
def test_padding_does_not_hide_a_largest_logit_below_zero():
    head, x = -normal(1000, 64).abs(), normal(10, 64).abs()
    head[995:] = 0
    own = greedy_logits(kernels(), head, x, tokens=995)[:, :995]
    torch.testing.assert_close(own.amax(1), (x.float() @ head[:995].float().T).amax(1), rtol=1e-5, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("broken", ["head", "x"])
def test_what_is_not_finite_still_shows(broken, value):
    tensors = {"head": normal(1000, 64), "x": normal(1, 64)}
    tensors[broken][-1, 5] = value
    assert not greedy_logits(kernels(), **tensors).isfinite().all()
