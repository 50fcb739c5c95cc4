"""Copies of cache memory. Every rank makes a plan's moves in order, before the step itself."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

HOST_BLOCK_BYTES = 4096


class MoveKind(IntEnum):
    COPY_SLOT = 0
    COPY_PAGE = 1
    TO_HOST = 2  # From a slot and `pages` to the host blocks that start at `target`.
    FROM_HOST = 3  # The reverse. `pages` may be only the first of those that were stored.
    NOISE = 4  # For timing: it replaces all that the caches hold.


class Move(NamedTuple):
    kind: MoveKind
    source: int = 0
    target: int = 0
    pages: Sequence[int] = ()


def encode_moves(moves: Iterable[Move]) -> Iterator[int]:
    for kind, source, target, pages in moves:
        yield from (kind, source, target, len(pages), *pages)


def decode_moves(words: list[int]) -> Iterator[Move]:
    start = 0
    while start < len(words):
        kind, source, target, count = words[start : start + 4]
        start += 4 + count
        yield Move(MoveKind(kind), source, target, words[start - count : start])
