"""Mamba-2's recurrence, one token at a time."""

from torch import Tensor
from torch.nn.functional import softplus

from moray_kernels.batch import Batch
from moray_kernels.caches import Cache
from moray_kernels.parameters import Mamba
from moray_kernels.reference.recurrence import load_state, split_heads, store_state


def ssm(xbc: Tensor, dt: Tensor, layer: Mamba, cache: Cache, batch: Batch, rounding_rounds: int) -> Tensor:
    x, b, c = split_heads(xbc, layer.shape)
    steps = softplus(dt.float() + layer.dt_bias)
    decays = (steps * layer.decay_rate).exp()
    y = x * layer.skip[:, None]
    decoding = set(batch.decoding_rows())
    for row in batch.all_rows():
        state = load_state(cache, row)
        for t in range(row.first_token, row.first_token + row.length):
            state = decays[t, :, None, None] * state + (steps[t, :, None] * x[t])[..., None] * b[t, :, None]
            y[t] += (state * c[t, :, None]).sum(-1)
        store_state(state, layer, cache, row, rounding_rounds if row in decoding else 0)
    return y.flatten(1).to(xbc.dtype)
