"""Gumbel-max sampling with top-k, min-p and top-p."""

import math

import numpy as np
import torch
from torch import Tensor

from moray_kernels.candidates import candidate, check_shard
from moray_kernels.parameters import Sampling
from moray_kernels.reference.philox import philox

_ROUNDS = 10
_GREEDY_BELOW = 1e-6  # dividing by a smaller temperature could overflow, and would choose the same token


def _gumbel_noise(tokens: Tensor, seed: int, position: int) -> Tensor:
    ids = tokens.numpy()
    quads, inverse = np.unique(ids // 4, return_inverse=True)
    key = (seed & 0xFFFFFFFF, (seed >> 32) & 0xFFFFFFFF)
    words = philox((quads, position, 0, 0), key, _ROUNDS)[inverse, ids % 4]
    # Small uniforms give the large noise, so that unlikely tokens get their chance at full resolution.
    uniform = ((torch.from_numpy(words.astype(np.float32)) + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-torch.log1p(-uniform)).log()


def _allowed(scores: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """`scores` are logits over the temperature, less their maximum."""
    allowed = scores > -torch.inf
    if 0 < top_k < len(scores):
        allowed &= scores >= scores.topk(top_k).values[-1]
    if min_p > 0:
        allowed &= scores.exp() >= min_p
    if top_p < 1:
        ranked = scores[allowed].sort(descending=True).values
        mass = ranked.double().softmax(0)
        kept = max(1, int((mass.cumsum(0) - mass < top_p).sum()))
        allowed &= scores >= ranked[kept - 1]
    return allowed


def _draw(logits: Tensor, sampling: Sampling, slot: int, position: int) -> int:
    best = logits.max()
    if not best.isfinite():
        return -1
    temperature = float(sampling.temperature[slot])
    if temperature < _GREEDY_BELOW:
        return int(logits.argmax())
    scores = (logits - best) / temperature
    allowed = _allowed(
        scores, int(sampling.top_k[slot]), float(sampling.top_p[slot]), float(sampling.min_p[slot])
    )
    tokens = allowed.nonzero()[:, 0]
    return int(tokens[(scores[tokens] + _gumbel_noise(tokens, int(sampling.seed[slot]), position)).argmax()])


def sample(logits: Tensor, sampling: Sampling, slots: Tensor, positions: Tensor) -> Tensor:
    rows = zip(logits.cpu(), slots.tolist(), positions.tolist(), strict=True)
    tokens = [_draw(row, sampling, slot, position) for row, slot, position in rows]
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _shard_candidate(logits: Tensor, first_token: int, sampling: Sampling, slot: int, position: int) -> int:
    best = float(logits.max()) if len(logits) else -math.inf
    if not math.isfinite(best):  # NaN and +inf must win, and a shard with every token forbidden must lose.
        return candidate(best if best < 0 else math.inf, -1)
    temperature = float(sampling.temperature[slot])
    if temperature < _GREEDY_BELOW:
        return candidate(best, first_token + int(logits.argmax()))
    noise = _gumbel_noise(first_token + torch.arange(len(logits)), int(sampling.seed[slot]), position)
    index = int(((logits - best) / temperature + noise).argmax())
    return candidate(float(logits[index]) / temperature + float(noise[index]), first_token + index)


def draw_shard(
    logits: Tensor, first_token: int, sampling: Sampling, slots: Tensor, positions: Tensor
) -> Tensor:
    check_shard(first_token, logits.shape[1])
    rows = zip(logits.cpu(), slots.tolist(), positions.tolist(), strict=True)
    drawn = [_shard_candidate(row, first_token, sampling, slot, position) for row, slot, position in rows]
    return torch.tensor(drawn, dtype=torch.int64, device=logits.device)
