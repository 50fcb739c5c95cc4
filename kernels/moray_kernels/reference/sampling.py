"""Gumbel-max sampling with top-k, min-p and top-p."""

import numpy as np
import torch
from torch import Tensor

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
