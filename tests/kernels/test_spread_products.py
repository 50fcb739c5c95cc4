"""The product whose blocks share a matrix evenly, and add up their sums through a mailbox."""

import pytest
import torch

from moray_kernels import Activation, WeightFormat
from moray_kernels.cuda.tiles import SPREAD_TOKENS, Spread
from tests.kernels.inputs import assert_close, column_slice, kernels, normal, random_weights, reference
from tests.kernels.test_products import forced
from tests.kernels.test_single import on_hopper

pytestmark = pytest.mark.gpu

# One stage; nine blocks to a ragged tile; a few; one or two; several whole tiles to a block.
SHAPES = [(16, 32), (330, 4512), (11000, 1440), (34816, 928), (90002, 288)]


@pytest.fixture
def operations():
    yield on_hopper()
    assert kernels().products._mailbox.eq(-1).all(), "a letter was left"


@pytest.mark.parametrize("weight_format", [WeightFormat.NVFP4, WeightFormat.FP8, WeightFormat.DENSE])
@pytest.mark.parametrize("rows, depth", SHAPES)
def test_every_way_of_sharing_a_tile(operations, weight_format, rows, depth):
    weights = random_weights(weight_format, rows, depth, bias=True)
    matrix, plain, gate = operations.prepare(weights), reference().prepare(weights), Activation("silu_gated")
    for size, tokens in zip((8, *SPREAD_TOKENS), (1, 8, 11, 32, 41, 125), strict=True):
        x, out = column_slice(tokens, depth), column_slice(tokens, rows // 2).fill_(torch.nan)
        with forced(operations, Spread(size)):
            assert_close(operations.logits(x, matrix), reference().logits(x.float(), plain), 1e-4)
            assert_close(operations.linear(x, matrix, gate, out), reference().linear(x.float(), plain, gate))
        assert out._base.isnan().sum() == out._base.numel() - out.numel(), "wrote outside its columns"


@pytest.mark.parametrize("way", [Spread(8), Spread(32, early_stages=3), Spread(128)])
def test_launches_that_overlap_keep_their_bits_beside_a_token_of_nan(operations, way):
    matrices = [operations.prepare(random_weights(WeightFormat.NVFP4, rows, 2048)) for rows in (5120, 34816)]
    inputs = normal(10, way.tokens, 2048)
    inputs[:, 3].view(torch.int16).fill_(-1)  # every bit set, as in an empty word
    with forced(operations, way):
        apart = [(operations.linear(x, m), torch.cuda.synchronize())[0] for x in inputs for m in matrices]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            together = [operations.linear(x, m) for x in inputs for m in matrices]
    for _ in range(5):
        graph.replay()
        assert all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(apart, together, strict=True))
    assert all(each.isnan().any(1).nonzero().tolist() == [[3]] for each in together)
