"""Places snapshots in host memory, one after another in a ring, over the oldest.

Each snapshot is one run of blocks, so it crosses the bus in a few large copies.
"""

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class HostRing(Generic[T]):
    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self.starts: OrderedDict[T, int] = OrderedDict()  # Oldest first.
        self._next = 0

    def place(self, entry: T, length: int, needed: T | None) -> list[T]:
        """Returns the entries that it replaces. It is left out if it is too large, or `needed` is one."""
        if length > self.blocks:
            return []
        wraps = self._next + length > self.blocks
        start = 0 if wraps else self._next
        replaced = []
        for other, other_start in self.starts.items():
            if not (start <= other_start < start + length or (wraps and other_start >= self._next)):
                break
            replaced.append(other)
        if needed in replaced:
            return []
        for other in replaced:
            del self.starts[other]
        self.starts[entry], self._next = start, start + length
        return replaced
