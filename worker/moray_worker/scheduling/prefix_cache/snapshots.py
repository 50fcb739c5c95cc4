"""The snapshots that the prefix cache holds, and the order in which it gives them up.

A snapshot's priority is the tokens that a hit would save, times the chance of one, for each byte that it
holds, plus a clock. Each eviction for a request sets the clock to its victim's priority, so whatever is
not used again sinks in the end (the GreedyDual-Size rule).
"""

import heapq
import itertools
from dataclasses import dataclass, field

from moray_worker.scheduling.moves import HOST_BLOCK_BYTES, Move, MoveKind
from moray_worker.scheduling.pools import CacheSizes, Pool, pages_for
from moray_worker.scheduling.prefix_cache.host_ring import HostRing
from moray_worker.scheduling.prefix_cache.tree import Node, PrefixTree

LIKELY = 1.0
"""The chance of a snapshot at the place where a conversation goes on. Other chances are relative to it."""
_MOST_COUNTED_USES = 8


@dataclass(eq=False, slots=True)
class Snapshot:
    """The caches as they were after exactly `node.depth` tokens: on the device, on the host, or both."""

    node: "Node[Snapshot]"
    chance: float
    uses: int = 0
    has_output: bool = False  # The slot also holds the last token's hidden state, which gives its logits.
    superseded: bool = False  # Its one user has gone on from it.
    slot: int = 0  # Also 0 in a model that has only pages.
    pages: list[int] = field(default_factory=list)  # From position 0. Empty while not on the device.

    @property
    def is_shared(self) -> bool:
        return self.uses > 1


class SnapshotStore:
    def __init__(self, sizes: CacheSizes, slots: Pool, pages: Pool) -> None:
        self.tree: PrefixTree[Snapshot] = PrefixTree()
        self.on_device: dict[Snapshot, int] = {}  # With the serial number of its current entry in the heap.
        self.host: HostRing[Snapshot] = HostRing(sizes.host_bytes // HOST_BLOCK_BYTES)
        self.moves: list[Move] = []  # For the next plan.
        self._sizes = sizes
        self._slots = slots
        self._pages = pages
        self._heap: list[tuple[float, int, Snapshot]] = []
        self._serials = itertools.count()
        self._clock = 0.0

    def hold(self, snapshot: Snapshot, slot: int, pages: list[int]) -> None:
        snapshot.node.snapshot = snapshot
        snapshot.slot, snapshot.pages = slot, pages
        self._slots.cache([slot] if slot else [])
        self._pages.cache(pages)
        self.on_device[snapshot] = -1
        self.rank(snapshot)

    def rank(self, snapshot: Snapshot) -> None:
        """Gives a snapshot its place in the order of eviction, as of now."""
        if snapshot not in self.on_device:
            return
        serial = self.on_device[snapshot] = next(self._serials)
        heapq.heappush(self._heap, (self._priority(snapshot), serial, snapshot))
        if len(self._heap) > 2 * len(self.on_device) + 64:
            self._heap = [entry for entry in self._heap if self._is_current(entry)]
            heapq.heapify(self._heap)

    def free_slot_for(self, snapshot: Snapshot) -> bool:
        """Frees a slot if the new snapshot is worth more, or is shared, since others may wait for it."""
        is_full = not self._slots.free and self.on_device
        if is_full and (snapshot.is_shared or self._lowest()[0] <= self._priority(snapshot)):
            # The clock stands, or a few slots changing hands quickly would age all the rest.
            self.evict(self._lowest()[2], needed=snapshot)
        return self._slots.free > 0

    def make_room(self, slots: int, pages: int, needed: Snapshot | None = None) -> None:
        """Frees that many, which the pools must have available. A host copy of `needed` is kept."""
        while self._slots.free < slots:
            self._evict_lowest(needed)
        in_use = []
        while self._pages.free < pages:
            # Whoever runs on a snapshot's last page runs on all of them, so evicting it would free none.
            if self._pages.is_owned(self._lowest()[2].pages[-1]):
                in_use.append(heapq.heappop(self._heap)[2])
            else:
                self._evict_lowest(needed)
        for snapshot in in_use:
            self.rank(snapshot)

    def evict(self, snapshot: Snapshot, needed: Snapshot | None = None) -> None:
        """Takes it off the device, and keeps it on the host if it is likely to be used."""
        is_wanted = not snapshot.superseded and snapshot.chance + snapshot.uses >= LIKELY
        if is_wanted and snapshot not in self.host.starts:
            size = self._sizes.slot_bytes + len(snapshot.pages) * self._sizes.page_bytes
            for replaced in self.host.place(snapshot, -(-size // HOST_BLOCK_BYTES), needed):
                self._unlink_if_gone(replaced)
            if (block := self.host.starts.get(snapshot)) is not None:
                self.moves.append(Move(MoveKind.TO_HOST, snapshot.slot, block, snapshot.pages))
        self._let_go(snapshot)

    def forget(self, snapshot: Snapshot) -> None:
        self.host.starts.pop(snapshot, None)
        self._let_go(snapshot)

    def clear(self) -> None:
        for snapshot in list({**self.on_device, **self.host.starts}):
            self.forget(snapshot)

    def _priority(self, snapshot: Snapshot) -> float:
        if snapshot.superseded:
            return 0.0
        # Neither the work nor the pages of a prefix that others keep alive count for this one.
        node, above = snapshot.node, itertools.islice(snapshot.node.upwards(), 1, None)
        shared = next((each.depth for each in above if each.snapshot and each.snapshot.is_shared), 0)
        held = self._sizes.slot_bytes + pages_for(node.depth - shared) * self._sizes.page_bytes
        chance = snapshot.chance + min(snapshot.uses, _MOST_COUNTED_USES)
        return self._clock + chance * (node.depth - shared) / max(held, 1)

    def _is_current(self, entry: tuple[float, int, Snapshot]) -> bool:
        return self.on_device.get(entry[2]) == entry[1]

    def _lowest(self) -> tuple[float, int, Snapshot]:
        while not self._is_current(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0]

    def _evict_lowest(self, needed: Snapshot | None) -> None:
        priority, _, snapshot = self._lowest()
        self._clock = max(self._clock, priority)
        self.evict(snapshot, needed)

    def _let_go(self, snapshot: Snapshot) -> None:
        self.on_device.pop(snapshot, None)
        self._slots.uncache([snapshot.slot] if snapshot.slot else [])
        self._pages.uncache(snapshot.pages)
        snapshot.slot, snapshot.pages = 0, []
        self._unlink_if_gone(snapshot)

    def _unlink_if_gone(self, snapshot: Snapshot) -> None:
        if snapshot not in self.on_device and snapshot not in self.host.starts:
            snapshot.node.snapshot = None
            self.tree.tidy(snapshot.node)
