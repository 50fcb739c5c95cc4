"""The order in which waiting requests are admitted, when some have a priority."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count, islice, takewhile

from moray_worker.scheduling.sequence import SequenceState

MOST_OVERTAKERS = 7  # Then the request that has waited longest goes next, so none starves.


class Priorities:
    def __init__(self) -> None:
        self._ranked: list[tuple[int, int, SequenceState]] = []  # By priority, and then by arrival.
        self._keys: dict[int, tuple[int, int]] = {}
        self._arrivals = count()
        self._overtakers = 0

    def add(self, sequence: SequenceState) -> None:
        """One that has not begun."""
        key = self._keys[sequence.id] = sequence.request.sampling.priority, next(self._arrivals)
        insort(self._ranked, (*key, sequence))

    def discard(self, sequence: SequenceState) -> None:
        if key := self._keys.pop(sequence.id, None):
            del self._ranked[bisect_left(self._ranked, key)]

    def note_admission(self, sequence: SequenceState) -> None:
        if sequence.id in self._keys:
            self._overtakers = 0 if sequence.id == next(iter(self._keys)) else self._overtakers + 1
            self.discard(sequence)

    def order(self, waiting: Mapping[int, SequenceState]) -> Iterable[SequenceState]:
        """`waiting` has those that have begun first, and the rest in order of arrival."""
        if not self._ranked or self._ranked[0][0] == self._ranked[-1][0]:
            return waiting.values()
        begun = takewhile(lambda each: each.id not in self._keys, waiting.values())
        return chain(begun, self._by_priority(waiting))

    def _by_priority(self, waiting: Mapping[int, SequenceState]) -> Iterator[SequenceState]:
        overdue = [waiting[each] for each in islice(self._keys, self._overtakers >= MOST_OVERTAKERS)]
        yield from overdue
        yield from (sequence for _, _, sequence in self._ranked if sequence not in overdue)
