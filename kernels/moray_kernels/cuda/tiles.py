"""The ways to run a product, and which of them are worth trying for a shape."""

import itertools
import math
from dataclasses import dataclass

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.packing import CHUNK_DEPTH, PANEL_ROWS, STRIP_ROWS, PackedMatrix

_DIRECT_WARP_BYTES = 8 * 1024  # the most in any format
_DENSE_TOKENS = range(16, 161, 16)
_DENSE_PANELS = range(1, 25)
MOST_COMPANION_ROWS = 128
SPREAD_TOKENS = (8, 16, 32, 64, 128)
_LEAST_LARGE_USE = 0.92  # below it, tiles that share the work more evenly gain more than they lose in power


@dataclass(frozen=True)
class Direct:
    """See direct.cuh."""

    tokens: int
    strips: int
    splits: int

    def fits(self, card: Card, matrix: PackedMatrix) -> bool:
        return self.strips * self.splits * _DIRECT_WARP_BYTES <= card.shared_bytes()

    def spreading_bytes(self, card: Card, matrix: PackedMatrix, outputs: int) -> int:
        """Shared memory that keeps a multiprocessor from taking more than its share of the blocks.

        Blocks that start early would otherwise crowd onto those that the kernel before leaves first.
        """
        runs = outputs if matrix.experts > 1 else math.ceil(outputs / self.tokens)
        blocks = math.ceil(matrix.rows / STRIP_ROWS / self.strips) * runs
        return card.shared_bytes(math.ceil(blocks / card.multiprocessors) + 1) + 256 if card.is_hopper else 0


@dataclass(frozen=True)
class Tiled:
    """See tiled/tiled.cuh."""

    tokens: int
    panels: int
    resident: int = 1
    """Blocks on each multiprocessor."""

    def fits(self, card: Card, matrix: PackedMatrix) -> bool:
        room = card.shared_bytes(self.resident)
        return bool(card.run("tiled_fits", matrix.layout.record_bytes, self.tokens, self.panels, room))

    def arguments(self, card: Card) -> tuple[int, int, int, int]:
        """Those that a launch ends with."""
        return (
            self.tokens,
            self.panels,
            card.multiprocessors * self.resident,
            card.shared_bytes(self.resident),
        )


@dataclass(frozen=True)
class Dense:
    """See dense/dense.cuh."""

    tokens: int
    panels: int
    splits: int = 1
    resident: int = 1
    """Each block takes this share of a multiprocessor's shared memory."""

    def fits(self, card: Card, matrix: PackedMatrix) -> bool:
        weights = matrix.layout.record_bytes, math.ceil(matrix.depth / CHUNK_DEPTH)
        tile = self.tokens, self.panels, self.splits, card.shared_bytes(self.resident)
        return card.is_hopper and matrix.experts == 1 and card.run("dense_fits", *weights, *tile)


@dataclass(frozen=True)
class Spread:
    """See dense/spread.cuh."""

    tokens: int
    early_stages: int = 16
    """Fetched while the kernel before runs. More keep memory busy, but a norm must queue behind them."""

    def fits(self, card: Card, matrix: PackedMatrix) -> bool:
        return card.is_hopper and matrix.experts == 1 and card.multiprocessors > 8


@dataclass(frozen=True)
class Large:
    """See large/large.cuh."""

    def fits(self, card: Card, matrix: PackedMatrix) -> bool:
        return card.is_hopper and matrix.experts == 1 and matrix.layout.name != "bf16"


@dataclass(frozen=True)
class Rounded:
    """The same with FP8 activations. See large/fp8_products.cu."""

    tokens: int
    panels: int


@dataclass(frozen=True)
class Cublas:
    pass


Method = Direct | Tiled | Dense | Spread | Large | Rounded | Cublas


def candidates(card: Card, matrix: PackedMatrix, outputs: int, *, routed: bool = False) -> list[Method]:
    """For `outputs` tokens or assignments. The first is the best guess, for when nothing can be timed."""
    if matrix.plain is not None and (matrix.rows % 2 or outputs > 128):
        return [Cublas()]
    size = next((size for size in SPREAD_TOKENS if size >= outputs and not routed), None)
    spread = [Spread(size), Spread(size, early_stages=3)] if size else []
    return [*_whole_tiles(card, matrix, outputs, routed), *(way for way in spread if way.fits(card, matrix))]


def _whole_tiles(card: Card, matrix: PackedMatrix, outputs: int, routed: bool) -> list[Method]:
    tokens = outputs / matrix.experts  # for each expert, on average
    dense = _dense(card, matrix, outputs) if outputs > 8 and not routed else []
    if matrix.plain is not None:
        if tokens > 32 and not dense:
            return [Cublas()]
        direct = _direct(card, matrix, outputs) if tokens <= (16 if dense else 32) else []
        # A short product gains from overlapping its neighbours, which cuBLAS cannot.
        return [*direct] if tokens <= 8 and matrix.nbytes < 4 * card.l2_bytes else [Cublas(), *dense, *direct]
    if dense and _suits_large(card, matrix, outputs):
        return [Large(), *dense]
    if dense:
        return [*dense, *(_direct(card, matrix, outputs)[:3] if outputs <= 16 else [])]
    tiled = _tiled(card, matrix, tokens)
    if outputs > 64:  # most of a direct product's blocks would find nothing to do
        return [*tiled]
    # A tiled product fills its multiprocessor, so the next kernel cannot start early; one token needs that.
    return [*_direct(card, matrix, outputs), *(tiled[:4] if outputs > 8 else [])]


def fixed_parts(card: Card, matrix: PackedMatrix) -> int:
    """With batch invariance: of how many chains of products, along equal parts of the depth, a sum is made.

    One long chain would hold up a narrow matrix in a small step. Two give the same sum in either order.
    A matrix small enough to be a companion stays one chain.
    """
    is_narrow = matrix.experts == 1 and MOST_COMPANION_ROWS < matrix.rows <= matrix.depth
    return 2 if card.is_hopper and is_narrow and math.ceil(matrix.depth / CHUNK_DEPTH) % 2 == 0 else 1


def fixed_order_candidates(
    card: Card, matrix: PackedMatrix, outputs: int, *, routed: bool = False
) -> list[Method]:
    """Ways that give the same bits, at any number of outputs."""
    parts = fixed_parts(card, matrix)
    dense = [] if routed else _dense(card, matrix, outputs, parts)
    if parts == 1 and dense and _suits_large(card, matrix, outputs):
        return [Large(), *dense]
    return [*(dense or _tiled(card, matrix, outputs / matrix.experts))]


def rounded_candidates(card: Card, matrix: PackedMatrix, tokens: int) -> list[Method]:
    def cycles(tile: Rounded) -> float:
        """For each slab: the tensor cores', but for a wait that a second warpgroup would fill."""
        each = 2 * tile.tokens * tile.panels + 200 / tile.panels
        return each * _large_waves(card, matrix, tokens, tile.tokens, tile.panels)

    return [*sorted(itertools.starmap(Rounded, itertools.product((256, 192, 128), (2, 1))), key=cycles)]


def _large_waves(card: Card, matrix: PackedMatrix, tokens: int, tile_tokens: int, panels: int) -> int:
    pairs = math.ceil(matrix.rows / PANEL_ROWS / panels / 2) * math.ceil(tokens / tile_tokens)
    return math.ceil(pairs / (card.multiprocessors // 2))


def _suits_large(card: Card, matrix: PackedMatrix, tokens: int) -> bool:
    """Whether it would fill enough of the tensor cores' time."""
    room = _large_waves(card, matrix, tokens, 256, 2) * card.multiprocessors * 256 * 2 * PANEL_ROWS
    return Large().fits(card, matrix) and matrix.rows * tokens / room > _LEAST_LARGE_USE


def _dense(card: Card, matrix: PackedMatrix, tokens: int, parts: int | None = None) -> list[Dense]:
    panels, chunks = math.ceil(matrix.rows / PANEL_ROWS), math.ceil(matrix.depth / CHUNK_DEPTH)
    cycles = {}
    for size, width in itertools.product(_tightest(tokens, _DENSE_TOKENS), _tightest(panels, _DENSE_PANELS)):
        tiles = math.ceil(panels / width) * math.ceil(tokens / size)
        warpgroups = card.run("dense_warpgroups", size, width)
        most_resident = card.run("dense_most_resident", size, warpgroups)
        too_few = tiles < card.multiprocessors * (2 if size <= 64 else 1)
        for splits in (1, 2, 3, 4, 6, 8) if too_few and not parts else (parts or 1,):
            usable = card.multiprocessors * (0.9 if splits > 2 else 1)  # large clusters leave gaps
            each = math.ceil(tiles * splits / usable)
            # Room to spare lets the next kernel's blocks start early, but shortens the ring.
            # A small tile can gain from a short ring even where registers allow no second block.
            most = max(2 if size <= 64 and each == 1 else 1, most_resident)
            for resident in {min(most, share) for share in (2 * each, each + 1, each, 1)}:
                tile = Dense(size, width, splits, resident)
                if splits <= chunks and tile.fits(card, matrix):
                    cycles[tile] = _dense_cycles(tile, warpgroups, chunks, each)
    return sorted(cycles, key=cycles.__getitem__)[: 32 if tokens <= 128 else 10]


def _tightest(total: int, sizes: range) -> list[int]:
    """For each number of parts that `sizes` can cut `total` into, the smallest size that does."""
    return sorted({math.ceil(total / size): size for size in reversed(sizes)}.values())


def _dense_cycles(tile: Dense, warpgroups: int, chunks: int, each: int) -> float:
    """An estimate, fitted to an H200's timings, for a multiprocessor that gets `each` blocks."""
    together, rounds = min(each, tile.resident), math.ceil(tile.panels / warpgroups)
    idle = rounds * warpgroups - tile.panels
    multiplying = together * (tile.panels + 0.3 * idle) * max(1.8 * tile.tokens, 80 + 1.1 * tile.tokens)
    fetching = rounds * (90 + together * tile.tokens / 3)
    ending = 3600 * rounds + 11 * together * tile.tokens * tile.panels * (1 - 1 / tile.splits)
    starting = 1100 * math.ceil(each / tile.resident) + (900 if tile.resident < 2 * each else 0)
    return starting + each / together * (math.ceil(chunks / tile.splits) * (multiplying + fetching) + ending)


def _direct(card: Card, matrix: PackedMatrix, outputs: int) -> list[Direct]:
    tokens = next(size for size in (8, 16, 32) if outputs / matrix.experts <= size or size == 32)
    strips = math.ceil(matrix.rows / STRIP_ROWS) * min(outputs, matrix.experts)
    chunks = math.ceil(matrix.depth / CHUNK_DEPTH)
    filling = 20 * card.multiprocessors / strips  # splits that would just fill the card with warps
    splits = sorted(
        {min(n, chunks) for n in (1, 2, 3, 4, 6, 8, 12, 16)}, key=lambda n: (abs(math.log(n / filling)), n)
    )
    methods = (Direct(tokens, max(1, 4 // n), n) for n in splits)
    narrow = [method for method in methods if method.fits(card, matrix)][:6]
    # Strips in one block share their activations in L1.
    widths = {math.ceil(strips / card.multiprocessors / blocks) for blocks in (1, 2)}
    wide = (Direct(tokens, n, min(16 // n, chunks)) for n in sorted(widths) if 1 < n <= 8)
    return narrow + [method for method in wide if method.fits(card, matrix) and method not in narrow]


def _tiled(card: Card, matrix: PackedMatrix, tokens: float) -> list[Tiled]:
    if matrix.experts > 1:
        # Their tiles shrink to their tokens, so a lower limit only buys another stage. Few need to be narrow.
        tiles = [Tiled(size, panels) for panels in (4, 3, 2, 1) for size in (128, 96, 64)]
        if tokens < 0.5:
            tiles = [Tiled(32, 4), Tiled(32, 3), Tiled(32, 2), Tiled(16, 1, 2)]
        return [tile for tile in tiles if tile.fits(card, matrix)][:4]
    sizes = [size for size in (16, 32, 64, 96, 128) if min(tokens, 128) / 4 <= size < 3 * max(tokens, 16)]
    shapes = [(4, 1), (3, 1), (2, 1), (1, 2)]
    tiles = [Tiled(size, panels, resident) for panels, resident in shapes for size in reversed(sizes)]
    fitting = [tile for tile in tiles if tile.fits(card, matrix)]

    def estimated_cycles(tile: Tiled) -> float:
        count = math.ceil(tokens / tile.tokens) * math.ceil(matrix.rows / PANEL_ROWS / tile.panels)
        waves = math.ceil(count / (card.multiprocessors * tile.resident))
        return waves * (tile.panels * tile.resident * (2 * min(tile.tokens, tokens) + 64) + 200)

    return sorted(fitting, key=estimated_cycles)[:10]
