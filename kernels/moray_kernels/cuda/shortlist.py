"""Finds a token's largest logit from an 8-bit copy of the head: see sources/sampling/shortlist.cu."""

import torch
from torch import Tensor

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.packing import PackedMatrix
from moray_kernels.operations import Operations
from moray_kernels.weights import WeightFormat, Weights

_BLOCK = 16
_ROWS_AT_ONCE = 4096  # Bounds the float32 copies.
_BOUNDS_WORDS = 65  # as in shortlist.cu
_ROUNDING_A_COLUMN = 2**-22
"""Of a row's length: more than both products' float32 sums can lose, in any order."""


def coarse_copy(head: Tensor) -> tuple[Weights, Tensor]:
    """And each row's radius: the most that the copy can change its logit, for an x of length 1."""
    rows, depth = head.shape
    codes = torch.empty_like(head, dtype=torch.int8)
    scales = head.new_empty((rows, depth // _BLOCK), dtype=torch.float32)
    radii = scales.new_empty(rows)
    for start in range(0, rows, _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        exact = head[some].float().unflatten(1, (-1, _BLOCK))
        # The kernels keep a scale in bfloat16, and round each weight to it.
        steps = (exact.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30).bfloat16().float()
        rounded = (exact / steps).round().nan_to_num().clamp(-127, 127)
        errors = (rounded * steps).bfloat16() - exact
        codes[some], scales[some] = rounded.flatten(1), steps.flatten(1)
        radii[some] = errors.norm(dim=(1, 2)) + depth * _ROUNDING_A_COLUMN * exact.norm(dim=(1, 2))
    return Weights(WeightFormat.INT8, codes, scales), radii


def can_shortlist(head: PackedMatrix) -> bool:
    """With batch invariance, a head that is no taller than it is wide would add in another order."""
    return head.plain is not None and head.bias is None and head.depth % 32 == 0 and head.rows > head.depth


class Shortlist:
    def __init__(self, operations: Operations, card: Card, head: PackedMatrix, tokens: int) -> None:
        assert head.plain is not None
        self._operations, self._card, self._head = operations, card, head.plain
        copy, radii = coarse_copy(head.plain)
        self._copy, self._radii = operations.prepare(copy), radii[:tokens]

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        bounds = self._radii.new_empty(_BOUNDS_WORDS)
        self._operations.logits(x, self._copy, out)
        self._card.run("shortlist", self._head, x, self._radii, out, bounds)
        return out
