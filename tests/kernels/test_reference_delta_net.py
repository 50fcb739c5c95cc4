"""The reference Gated DeltaNet against transformers' token-by-token recurrence."""

import pytest
import torch
from torch.nn.functional import softplus

from moray_kernels import Batch, DeltaNet, DeltaNetShape, KernelOptions, ReferenceOperations
from tests.kernels.inputs import CPU

SHAPE = DeltaNetShape(heads=6, head_size=16, groups=2, state_size=32)


def recurrence(vkq, ab, layer):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    v, k, q = vkq[None].split((96, 64, 64), dim=-1)
    q, k = (x.unflatten(-1, (2, 32)).repeat_interleave(3, dim=2) for x in (q, k))
    g, beta = layer.decay_rate * softplus(ab[None, :, :6] + layer.dt_bias), ab[None, :, 6:].sigmoid()
    y, state = torch_recurrent_gated_delta_rule(
        q, k, v.unflatten(-1, (6, 16)), g, beta, None, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    return y[0].flatten(1), state[0].mT


@pytest.mark.parametrize("chunks", [[200], [63, 1, 65, 1, 1, 69], [1] * 200], ids=["scan", "mixed", "update"])
def test_any_chunks_give_the_recurrence(chunks):
    rates = -torch.tensor([1e-4, 0.01, 0.1, 1, 16, 1000])
    unused = torch.empty(0)
    layer = DeltaNet(
        shape=SHAPE, conv_weight=unused, conv_bias=unused, decay_rate=rates, dt_bias=torch.randn(6)
    )
    operations = ReferenceOperations(KernelOptions(dtype=torch.float32), CPU)
    cache = SHAPE.cache_layout(operations.options).allocate(2, CPU)
    cache["state"].fill_(torch.nan)
    vkq, ab, pages = torch.randn(200, SHAPE.conv_channels), 3 * torch.randn(200, 12), torch.zeros(2, 1)
    outputs, at = [], 0
    for length in chunks:
        rows = ([(1, at)], []) if length == 1 and at else ([], [(1, at, length)])
        batch, tokens = Batch.from_rows(*rows, pages), slice(at, at + length)
        outputs.append(operations.delta_rule(vkq[tokens], ab[tokens], layer, cache, batch))
        at += length
    expected = recurrence(vkq, ab, layer)
    torch.testing.assert_close((torch.cat(outputs), cache["state"][1]), expected, atol=1e-5, rtol=0)
    assert cache["state"][0].isnan().all()
