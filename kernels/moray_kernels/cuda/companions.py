"""Runs a small bfloat16 matrix beside a large one with the same input, in the room that it leaves."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.contest import CHAINED
from moray_kernels.cuda.packing import PackedMatrix
from moray_kernels.cuda.products import Products
from moray_kernels.cuda.tiles import MOST_COMPANION_ROWS, Cublas, Dense, Method
from moray_kernels.cuda.tuning import bucket

_MOST_TOKENS = 256


@dataclass(frozen=True)
class Afterwards:
    """As any other product."""


Way = Dense | Afterwards


def is_companion(matrix: PackedMatrix) -> bool:
    is_small = matrix.rows <= MOST_COMPANION_ROWS and matrix.rows % 2 == 0
    return is_small and matrix.plain is not None and matrix.bias is None


class Companions:
    def __init__(self, card: Card, products: Products) -> None:
        self._card = card
        self._products = products

    def takes(self, tokens: int) -> bool:
        return self._card.is_hopper and 0 < tokens <= _MOST_TOKENS and not self._products.forced

    def linear(self, x: Tensor, pair: Sequence[PackedMatrix], outs: Sequence[Tensor]) -> None:
        first = self._products.choose(pair[0], None, len(x), x.dtype)
        # Nothing says that cuBLAS has its inputs when it admits the next kernel.
        way = Afterwards() if isinstance(first, Cublas) else self._choose(first, pair, len(x))
        self.multiply(first, way, x, pair, outs)

    def multiply(
        self, first: Method, way: Way, x: Tensor, pair: Sequence[PackedMatrix], outs: Sequence[Tensor]
    ) -> None:
        self._products.multiply(first, x, pair[0], None, outs[0])
        if isinstance(way, Dense):
            self._products.multiply(way, x, pair[1], None, outs[1], is_second=True)
        else:
            self._products.linear(x, pair[1], None, outs[1])

    def tiles(self, companion: PackedMatrix, tokens: int) -> list[Dense]:
        """Of few blocks, which either take a free multiprocessor or need little of a busy one."""
        sizes = {16 * -(-tokens // (16 * runs)) for runs in (1, 2, 4)}
        splits = (1,) if self._products.invariant else (1, 2)
        tiles = itertools.starmap(Dense, itertools.product(sorted(sizes), (1,), splits, (1, 5)))
        return [tile for tile in tiles if tile.tokens <= 128 and tile.fits(self._card, companion)]

    def _choose(self, first: Method, pair: Sequence[PackedMatrix], tokens: int) -> Way:
        (matrix, companion), size, contest = pair, bucket(tokens), self._products.contest

        def list_ways() -> list[Way]:
            return [Afterwards(), *self.tiles(companion, size)]

        def prepare() -> list[Callable[[Way], object]]:
            x = contest.random(size, matrix.depth)
            outs = [x.new_empty((size, each.rows)) for each in pair]
            self._products.linear(x, companion, None, outs[1])  # That way has a contest of its own.
            return [
                functools.partial(self.multiply, first, x=x, pair=(each, companion), outs=outs)
                for each in contest.layers_like(matrix, CHAINED)
            ]

        key = ("companion", *matrix.kind, companion.rows, size, self._products.invariant)
        return contest.choose(key, size, list_ways, prepare)
