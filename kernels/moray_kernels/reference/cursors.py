"""Where each sequence stands."""

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import Cache


def begin_step(token_ids: Tensor, batch: Batch, last_tokens: Tensor, lengths: Tensor) -> None:
    batch.positions.copy_(lengths[batch.slots])
    for row in batch.all_rows():
        if row.slot:
            lengths[row.slot] = row.position + row.length
    for row in batch.decoding_rows():
        lengths[row.slot] = row.position + 1
        if token_ids[row.first_token] < 0:
            token_ids[row.first_token] = last_tokens[row.slot].clamp_min(0)


def shift_features(x: Tensor, cache: Cache, batch: Batch) -> Tensor:
    out = torch.zeros_like(x)
    for slot, first, length, position, has_state in batch.all_rows():
        ring, own, end = cache["features"][slot], x[first : first + length], position + length
        if has_state:
            out[first] = ring[(position - 1) % len(ring)]
        out[first + 1 : first + length] = own[:-1]
        newest = own[-len(ring) :]
        ring[[at % len(ring) for at in range(end - len(newest), end)]] = newest
    return out
