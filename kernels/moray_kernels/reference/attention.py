"""Causal attention over pages or a ring, with norms, RoPE, sinks and a gate."""

import torch
from torch import Tensor

from moray_kernels.batch import Batch, PrefillRow
from moray_kernels.caches import PAGE_TOKENS, Cache
from moray_kernels.parameters import Attention, Rope
from moray_kernels.reference.norms import rms_norm

_QUERIES_AT_ONCE = 512  # bounds the matrix of scores


def _positions(rows: list[PrefillRow], tokens: int) -> Tensor:
    positions = [0] * tokens
    for _, first, length, position, _ in rows:
        positions[first : first + length] = range(position, position + length)
    return torch.tensor(positions)


def _rotate(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    angles = positions[:, None, None].float() * rope.frequencies
    cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
    pairs = len(rope.frequencies)
    first, second, rest = x.float().tensor_split((pairs, 2 * pairs), dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1).to(x.dtype)


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float8_e4m3fn:  # it has no infinity: overflow would give NaN
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _extend(
    store: Tensor, new: Tensor, row: PrefillRow, window: int | None, ring: int | None, page_table: Tensor
) -> Tensor:
    """Keep `new` in the cache. Returns the earlier tokens that the row can see, followed by `new`."""
    first = max(0, row.position - window + 1) if window else 0
    positions = torch.arange(first, row.position + row.length, device=new.device)
    if ring:
        store, places = store[row.slot], positions % ring
        pages = places // PAGE_TOKENS
    else:
        places, pages = positions, page_table[row.slot, positions // PAGE_TOKENS].long()
    offsets, earlier = places % PAGE_TOKENS, row.position - first
    new = _narrow(new, store.dtype)
    seen = torch.cat((store[pages[:earlier], :, offsets[:earlier]].float(), new.float()))
    kept = min(row.length, ring or row.length)
    store[pages[-kept:], :, offsets[-kept:]] = new[-kept:]
    return seen


def _attend_to_last(q: Tensor, keys: Tensor, values: Tensor, layer: Attention) -> Tensor:
    """`q` holds the queries of the last tokens in `keys`."""
    shape = layer.shape
    grouped = q.float().unflatten(1, (shape.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * shape.scale
    key_index = torch.arange(len(keys), device=q.device)
    distance = key_index[-len(q) :, None] - key_index
    scores = scores.masked_fill((distance < 0) | (distance >= (shape.window or len(keys))), -torch.inf)
    if shape.skips_first:
        scores = scores.masked_fill((key_index == 0) & (distance > 0), -torch.inf)
    if layer.sinks is not None:
        sinks = layer.sinks.view(shape.kv_heads, -1, 1, 1).expand(-1, -1, len(q), 1)
        scores = torch.cat((scores, sinks), dim=-1)
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Attention,
    cache: Cache,
    batch: Batch,
    gate: Tensor | None,
    ring: int | None,
) -> Tensor:
    out = torch.zeros(q.shape, dtype=torch.float32, device=q.device)
    q, k, v = (x.unflatten(1, (-1, layer.shape.head_size)) for x in (q, k, v))
    rows = batch.all_rows()
    if norms := layer.norms:
        q, k = rms_norm(q, norms.query, norms.epsilon), rms_norm(k, norms.key, norms.epsilon)
    if layer.rope:
        positions = _positions(rows, len(q)).to(q.device)
        q, k = _rotate(q, positions, layer.rope), _rotate(k, positions, layer.rope)
    for row in rows:
        end = row.first_token + row.length
        keys, values = (
            _extend(cache[name], new[row.first_token : end], row, layer.shape.window, ring, batch.page_table)
            for name, new in (("keys", k), ("values", v))
        )
        for start in range(row.first_token, end, _QUERIES_AT_ONCE):
            stop = min(start + _QUERIES_AT_ONCE, end)
            seen = len(keys) - (end - stop)
            out[start:stop] = _attend_to_last(q[start:stop], keys[:seen], values[:seen], layer)
    return (out if gate is None else out * gate.float().sigmoid()).to(q.dtype)
