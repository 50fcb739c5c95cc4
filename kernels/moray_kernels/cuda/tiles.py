"""The ways to run a product, and which of them are worth trying for a shape."""

import math
from dataclasses import dataclass

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.packing import CHUNK_DEPTH, PANEL_ROWS, PackedMatrix

_TILED_STATIC_BYTES = 3 * 1024
_STRIP_ROWS = 16


@dataclass(frozen=True)
class Direct:
    """See direct.cuh."""

    tokens: int
    strips: int
    splits: int
    ahead: int = 2
    """Batches of weights that are prefetched into L2."""


@dataclass(frozen=True)
class Tiled:
    """See tiled.cuh."""

    tokens: int
    panels: int
    resident: int = 1
    """Blocks on each multiprocessor."""

    def fits(self, card: Card, matrix: PackedMatrix) -> bool:
        stage = 2 * (self.tokens * 2 * CHUNK_DEPTH + self.panels * matrix.layout.record_bytes)
        return 2 * math.ceil(stage / 1024) * 1024 + _TILED_STATIC_BYTES <= card.shared_bytes(self.resident)


@dataclass(frozen=True)
class Cublas:
    pass


Method = Direct | Tiled | Cublas


def candidates(card: Card, matrix: PackedMatrix, outputs: int) -> list[Method]:
    """For `outputs` tokens or assignments. The first is the best guess, for when nothing can be timed."""
    tokens = outputs / matrix.experts  # for each expert, on average
    if matrix.plain is not None:
        if matrix.rows % 2 or tokens > 32:
            return [Cublas()]
        # A short product gains from overlapping its neighbours, which cuBLAS cannot, and timing misses.
        return [*_direct(card, matrix, outputs)] + ([Cublas()] if tokens > 8 else [])
    tiled = _tiled(card, matrix, tokens)
    if tokens > 32:
        return [*tiled]
    direct = _direct(card, matrix, outputs)
    return [*direct, *tiled] if outputs <= 32 else [*tiled, *direct]


def _direct(card: Card, matrix: PackedMatrix, outputs: int) -> list[Direct]:
    tokens = next(size for size in (8, 16, 32) if outputs / matrix.experts <= size or size == 32)
    strips = math.ceil(matrix.rows / _STRIP_ROWS) * min(outputs, matrix.experts)
    chunks = math.ceil(matrix.depth / CHUNK_DEPTH)
    filling = 20 * card.multiprocessors / strips  # splits that would just fill the card with warps
    splits = sorted(
        {min(n, chunks) for n in (1, 2, 3, 4, 6, 8, 12, 16)}, key=lambda n: (abs(math.log(n / filling)), n)
    )
    return [Direct(tokens, max(1, 4 // n), n) for n in splits[:5]]


def _tiled(card: Card, matrix: PackedMatrix, tokens: float) -> list[Tiled]:
    roomy = tokens if matrix.experts == 1 else 1.5 * tokens  # experts' shares vary
    sizes = [size for size in (16, 32, 64, 96, 128) if min(roomy, 128) / 4 <= size < 2.5 * max(roomy, 16)]
    shapes = [(4, 1), (3, 1), (2, 1), (1, 2)]
    tiles = [Tiled(size, panels, resident) for panels, resident in shapes for size in reversed(sizes)]
    fitting = [tile for tile in tiles if tile.fits(card, matrix)] or [Tiled(16, 1)]

    def estimated_cycles(tile: Tiled) -> float:
        count = (
            matrix.experts
            * math.ceil(tokens / tile.tokens)
            * math.ceil(matrix.rows / PANEL_ROWS / tile.panels)
        )
        waves = math.ceil(count / card.multiprocessors / tile.resident)
        return waves * (tile.panels * tile.resident * (2 * min(tile.tokens, tokens) + 64) + 200)

    return sorted(fitting, key=estimated_cycles)[:8]
