"""Decides where sequences leave snapshots, and which one a new sequence starts from.

A slot's state cannot be cut back to an earlier token. So a snapshot is taken between two steps, when the
slot has consumed exactly its tokens, and a prefill chunk is cut short to end there if need be. Whole pages
are shared. A partly filled one is copied, since both sequences go on to write in it.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from moray_worker.scheduling.invariance import AnyCuts
from moray_worker.scheduling.moves import Move, MoveKind
from moray_worker.scheduling.pools import PAGE_TOKENS, CacheSizes, Pool, pages_for
from moray_worker.scheduling.prefix_cache.snapshots import LIKELY, Snapshot, SnapshotStore
from moray_worker.scheduling.prefix_cache.tree import Node
from moray_worker.scheduling.sequence import SequenceState

LEAST_GAIN = 16  # Fewer tokens than this are not worth a snapshot, or a wait.
INTERVAL = 4096
_LONGEST_TAIL = 2 * INTERVAL  # Of a prompt, after the last snapshot within it, however large a step may be.

_AT_A_FORK = 2 * LIKELY
_AT_PROMPT_END = LIKELY / 2
_AT_AN_INTERVAL = LIKELY / 4


class Hit(NamedTuple):
    length: int = 0
    snapshot: Snapshot | None = None

    @property
    def shared_pages(self) -> list[int]:
        return self.snapshot.pages[: self.length // PAGE_TOKENS] if self.snapshot else []


@dataclass(slots=True)
class _Claim:
    """What the cache knows of a live sequence."""

    node: Node[Snapshot]  # Of the tokens that it has to prefill.
    last_snapshot: int = 0
    next_chance: float = 0.0  # Of the snapshot at `sequence.snapshot_at`.
    output_at: int = 0  # The length at which its slot has its last token's hidden state.


class PrefixCache:
    """Without `sizes` it holds nothing, and every sequence starts from nothing."""

    def __init__(self, sizes: CacheSizes | None, slots: Pool, pages: Pool, cuts: AnyCuts) -> None:
        self.store = SnapshotStore(sizes or CacheSizes(0, 0), slots, pages)
        self.queried_tokens = 0
        self.found_tokens = 0
        self._enabled = sizes is not None
        self._has_state = sizes is not None and sizes.slot_bytes > 0
        self._slots = slots
        self._pages = pages
        self._cuts = cuts
        self._claims: dict[SequenceState, _Claim] = {}
        self._promised: set[Node[Snapshot]] = set()  # Forks that rows of this step are on their way to.

    def announce(self, sequence: SequenceState) -> None:
        """Enters a prompt in the tree on arrival, so that those ahead of it see where it parts from them."""
        sampling = sequence.request.sampling
        if self._enabled and not sampling.skip_prefix_cache:
            node = self._reach(self.store.tree.root(sampling.cache_salt), sequence, len(sequence.tokens))
            node.claims += 1
            self._claims[sequence] = _Claim(node)

    def start_step(self) -> None:
        self._promised.clear()

    def take_moves(self) -> list[Move]:
        moves, self.store.moves = self.store.moves, []
        return moves

    def find(self, sequence: SequenceState) -> Hit | None:
        """The best start for a waiting sequence. None if it should wait for one that is being computed."""
        claim, known = self._claims.get(sequence), len(sequence.tokens)
        if claim is None:
            return Hit(sequence.presumed)
        if claim.node.depth < known:  # It was preempted.
            self._move_claim(claim, sequence)
        if sequence.scores_prompt:
            return Hit()
        hit, promised = Hit(), 0
        for node in claim.node.upwards():
            if node.depth < LEAST_GAIN or (hit := self._hit_at(node, sequence)).length:
                break
            if node in self._promised:
                promised = max(promised, self._reusable_length(node, sequence))
        return None if promised >= hit.length + LEAST_GAIN else hit

    def start(self, sequence: SequenceState, hit: Hit) -> None:
        """Gives a sequence a slot, and pages for all its tokens, that already hold the first `hit.length`."""
        (length, source), shared = hit, hit.shared_pages
        if source and source.node.depth == length:
            self._count_use(source, sequence)
        # The source may be evicted to make room. Its memory stays as it is until a later move or step.
        slot, pages = (source.slot, source.pages) if source else (0, [])
        self._pages.share(shared)
        missing = pages_for(len(sequence.tokens)) - len(shared)
        self.store.make_room(1, missing, source)
        (sequence.slot,) = self._slots.take(1)
        sequence.pages, sequence.planned = shared + self._pages.take(missing), length

        if pages:
            self._copy(MoveKind.COPY_SLOT, slot, sequence.slot)
            if length % PAGE_TOKENS:
                self._copy(MoveKind.COPY_PAGE, pages[len(shared)], sequence.pages[len(shared)])
        elif source:
            block, filled = self.store.host.starts[source], sequence.pages[: pages_for(length)]
            self.store.moves.append(Move(MoveKind.FROM_HOST, block, sequence.slot, filled))
        if claim := self._claims.get(sequence):
            claim.last_snapshot, claim.output_at = length, length if source and source.has_output else 0
            if source and source.is_shared and not pages:  # The next user need not cross the bus.
                self._keep(sequence, claim, source.chance, copy=True)

    def count(self, sequence: SequenceState) -> int:
        """Call after a sequence's first start. Returns how many prompt tokens it found."""
        prompt = len(sequence.request.prompt)
        if sequence not in self._claims:
            return 0
        self.queried_tokens += prompt
        self.found_tokens += min(sequence.planned, prompt)
        return min(sequence.planned, prompt)

    def chunk_end(self, sequence: SequenceState, end: int) -> int:
        """Where a chunk that could go on to `end` ends. Sets `snapshot_at` if a snapshot is due there."""
        claim, start = self._claims.get(sequence), sequence.planned
        if claim is None or start >= claim.node.depth:
            return end
        chances, known = self._places_worth_a_cut(sequence, claim), claim.node.depth
        end = min(end, known, *chances)
        if self._has_state and end - start > _LONGEST_TAIL and (end in chances or end >= known - 1):
            end -= (end - start) % _LONGEST_TAIL or _LONGEST_TAIL
        if end == known and end - start > 1:  # Decode rows do not keep their hidden state.
            claim.output_at = end
        gain = end - claim.last_snapshot
        if end in chances:
            sequence.snapshot_at, claim.next_chance = end, chances[end]
        elif end >= known - 1 and gain >= LEAST_GAIN:
            sequence.snapshot_at, claim.next_chance = end, _AT_PROMPT_END
        elif gain >= INTERVAL:
            sequence.snapshot_at, claim.next_chance = end, _AT_AN_INTERVAL
        return end

    def take_snapshot(self, sequence: SequenceState, is_last: bool) -> None:
        """Call when `planned` has reached `snapshot_at`, before the sequence's next row."""
        claim = self._claims[sequence]
        sequence.snapshot_at, claim.last_snapshot = -1, sequence.planned
        # With no more rows, its own slot serves a step later. That spares the copy, unless a twin is waiting.
        spares_a_copy = is_last and self._has_state and self._cuts.reuses_output
        if not spares_a_copy or claim.node.is_fork:
            self._keep(sequence, claim, claim.next_chance, copy=True)

    def preempt(self, sequence: SequenceState) -> None:
        """Its last pages are needed at once, so only the host can keep where it stands."""
        sequence.snapshot_at = -1
        if not self.store.host.blocks or not (claim := self._claims.get(sequence)):
            return
        if snapshot := self._keep(sequence, claim, LIKELY, copy=False):
            self.store.evict(snapshot)

    def end(self, sequence: SequenceState, corrupt: bool) -> None:
        """The sequence's own slot becomes a snapshot, with no copy."""
        if not (claim := self._claims.pop(sequence, None)):
            return
        if corrupt:  # Any snapshot that it started from may be the cause.
            for snapshot in [node.snapshot for node in claim.node.upwards() if node.snapshot]:
                self.store.forget(snapshot)
        else:
            is_likely = self._cuts.reuses_output or not self._has_state
            self._keep(sequence, claim, LIKELY if is_likely else _AT_AN_INTERVAL, copy=False)
        self._drop_claim_on(claim.node)

    def _reach(self, node: Node[Snapshot], sequence: SequenceState, length: int) -> Node[Snapshot]:
        return self.store.tree.reach(node, self._cuts.cache_key(sequence), length)

    def _reusable_length(self, node: Node[Snapshot], sequence: SequenceState) -> int:
        """At most. Only a slot keeps the last token's output, so without one that token runs again."""
        length = node.depth if self._has_state else min(node.depth, len(sequence.tokens) - 1)
        return self._cuts.cut_before(sequence, length)

    def _hit_at(self, node: Node[Snapshot], sequence: SequenceState) -> Hit:
        if not self._has_state:  # Pages can be cut back, so any longer prefix will do.
            length, snapshot = self._reusable_length(node, sequence), node.oldest_snapshot_below()
            return Hit(length, snapshot) if snapshot and length else Hit()
        if node.snapshot and (node.depth < len(sequence.tokens) or node.snapshot.has_output):
            return Hit(node.depth, node.snapshot)
        return Hit()

    def _places_worth_a_cut(self, sequence: SequenceState, claim: _Claim) -> dict[int, float]:
        """The chance of a hit at each. Others wait for the forks among them."""
        if self._has_state and not self._slots.available:
            return {}
        first = max(sequence.planned + 1, LEAST_GAIN)
        request, cut_before = sequence.request, partial(self._cuts.cut_before, sequence)
        asked = request.snapshot_positions
        if not asked and not self._cuts.reuses_output:  # The next turn starts from this prompt's last cut.
            asked = (len(request.prompt) - 1,)
        chances = {place: LIKELY for place in map(cut_before, asked) if self._has_state and place >= first}
        if not sequence.scores_prompt:
            for node in claim.node.upwards():
                if (place := cut_before(node.depth)) < max(first, claim.last_snapshot + LEAST_GAIN):
                    break
                if node.is_fork:
                    chances[place] = _AT_A_FORK
                    self._promised.add(node)
        return chances

    def _count_use(self, snapshot: Snapshot, sequence: SequenceState) -> None:
        if not sequence.was_started:
            snapshot.uses += 1
            goes_on = len(sequence.tokens) - snapshot.node.depth > LEAST_GAIN
            snapshot.superseded = goes_on and not snapshot.is_shared
            if snapshot.superseded and snapshot.chance >= _AT_PROMPT_END:
                # The conversation took another way from here, so the rest of its last turn is dead too.
                for passed_over in snapshot.node.snapshots_below():
                    passed_over.superseded = not passed_over.uses
                    self.store.rank(passed_over)
        self.store.rank(snapshot)

    def _keep(self, sequence: SequenceState, claim: _Claim, chance: float, *, copy: bool) -> Snapshot | None:
        """Makes a snapshot of where the sequence stands, unless there is one already or no room."""
        length, store = sequence.planned, self.store
        if not LEAST_GAIN <= length <= len(sequence.tokens):
            return None
        node = self._reach(claim.node, sequence, length)
        node.claims += 1  # An eviction below must not tidy it away.
        has_output = claim.output_at == length
        if node.snapshot and node.snapshot.has_output < has_output:
            store.forget(node.snapshot)
        snapshot = node.snapshot or Snapshot(node, chance)
        snapshot.chance, snapshot.superseded = max(snapshot.chance, chance), False
        if chance == _AT_A_FORK:
            snapshot.uses = max(snapshot.uses, 2)
        store.rank(snapshot)
        is_new = not snapshot.pages and (not (copy and self._has_state) or store.free_slot_for(snapshot))
        if is_new:
            snapshot.has_output = has_output
            self._hold(snapshot, sequence, copy)
        self._drop_claim_on(node)
        return snapshot if is_new else None

    def _hold(self, snapshot: Snapshot, sequence: SequenceState, copy: bool) -> None:
        pages = sequence.pages[: pages_for(sequence.planned)]
        if not self._has_state:
            self.store.hold(snapshot, 0, pages)
        elif copy:
            (spare,) = self._slots.take(1)
            self._copy(MoveKind.COPY_SLOT, sequence.slot, spare)
            self.store.hold(snapshot, spare, pages)
            self._slots.give_back([spare])
        else:
            self.store.hold(snapshot, sequence.slot, pages)

    def _copy(self, kind: MoveKind, source: int, target: int) -> None:
        if source not in (0, target):
            self.store.moves.append(Move(kind, source, target))

    def _move_claim(self, claim: _Claim, sequence: SequenceState) -> None:
        old, claim.node = claim.node, self._reach(claim.node, sequence, len(sequence.tokens))
        claim.node.claims += 1
        self._drop_claim_on(old)

    def _drop_claim_on(self, node: Node[Snapshot]) -> None:
        node.claims -= 1
        self.store.tree.tidy(node)
