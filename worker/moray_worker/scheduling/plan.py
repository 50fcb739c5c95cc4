"""A step's instructions, as one flat int32 array that every rank uploads as it is.

The array is a header, then the sections in the order of `Sections`. Each section starts on a 16-byte
edge. The first three are all that a decode step reads, and their places depend only on its number of
rows, so a CUDA graph can read them from fixed addresses.
"""

import struct
from bisect import bisect_left
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from moray_worker.contract.request import Sampling
from moray_worker.scheduling.moves import Move, encode_moves
from moray_worker.scheduling.pools import Limits

Words = NDArray[np.int32]
T = TypeVar("T")

LAST_SAMPLED = -1  # As a token id: the token that the device sampled last for this row's slot.
PREFILL_WORDS = 5  # slot, index of its first token, length, position, whether it has earlier state
SAMPLING_WORDS = 6  # seed (two words), temperature, top_p, min_p, top_k
_SAMPLING_FIELDS = struct.Struct("<Qfffi")
_SAMPLING_WORDS = struct.Struct(f"<{SAMPLING_WORDS}i")


class Sections(NamedTuple, Generic[T]):
    # For each token: those of the decode rows, then those of the prefill rows.
    token_ids: T
    positions: T
    slots: T
    # PREFILL_WORDS for each prefill row.
    prefill_rows: T
    # For each row that samples: its last token's index in the step, its slot, and the new token's position.
    sample_indices: T
    sample_slots: T
    sample_positions: T
    # Which of the sampling rows need every rank's logits in one place.
    whole_rows: T
    # Which of the sampling rows want logprobs.
    logprob_rows: T
    # Which of them had their whole prompt cached. They run as padding, and their logits are replaced.
    recalled_rows: T
    # For prompt logprobs: a token's index in the step, and the token that follows it.
    scored_indices: T
    scored_targets: T
    # New entries of the page table.
    page_slots: T
    page_columns: T
    pages: T
    # Slots with a new owner, and SAMPLING_WORDS for each.
    admitted_slots: T
    admitted_sampling: T
    # Copies of cache memory; see moves.py. Only hosts read this last section, so its length has no bound.
    moves: T


_SECTION_COUNT = len(Sections._fields)


def _aligned(words: int) -> int:
    return (words + 3) & ~3


_HEADER_WORDS = _aligned(4 + _SECTION_COUNT)
_NUMBER_MASK = 2**31 - 1


class Plan:
    def __init__(self, words: Words) -> None:
        self.words = words
        number, graphed, top_logprobs, synthetic, *lengths = words[: 4 + _SECTION_COUNT].tolist()
        self.number: int = number  # Counts from 1, and wraps round.
        self.graphed = bool(graphed)  # Only decode rows, padded to a graph's size; the first ones sample.
        self.top_logprobs: int = top_logprobs  # The most that any row asks for.
        self.synthetic = bool(synthetic)  # For timing: first fill all caches with noise.
        self.lengths: Sections[int] = Sections(*lengths)
        spans, start = [], _HEADER_WORDS
        for length in lengths:
            spans.append(slice(start, start + length))
            start += _aligned(length)
        self.spans: Sections[slice] = Sections(*spans)

    def follows(self, steps: int) -> bool:
        return self.number == (steps + 1) & _NUMBER_MASK

    def sections(self) -> Sections[Words]:
        return Sections(*(self.words[span] for span in self.spans))


def max_plan_words(limits: Limits) -> int:
    rows = max((limits.step_rows, *limits.graph_rows))
    tokens = max(limits.step_tokens, rows)
    row_words = 7 + PREFILL_WORDS + SAMPLING_WORDS
    return _HEADER_WORDS + 4 * _SECTION_COUNT + 5 * tokens + row_words * rows + 3 * limits.pages


class Row(NamedTuple):
    slot: int
    start: int  # The first token's position. Earlier tokens are in the caches.
    token_ids: list[int]
    samples: bool
    logprobs: int | None = None
    whole_logits: bool = False  # Its draw compares logits, or they are changed first. Logprobs imply it.


class PlanBuilder:
    """Takes a step's rows in any order, and lays them out as the kernels expect."""

    def __init__(self) -> None:
        self._sections: Sections[list[int]] = Sections(*([] for _ in range(_SECTION_COUNT)))
        self._top_logprobs = 0
        self._recalled_slots: set[int] = set()
        self._scored: list[tuple[int, int]] = []  # A slot, and how many of its row's tokens are scored.
        self.synthetic = False
        self.whole_logits = False  # For every row.

    def admit(self, slot: int, sampling: Sampling) -> None:
        packed = _SAMPLING_FIELDS.pack(
            sampling.seed % 2**64,
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            min(sampling.top_k, 2**31 - 1),
        )
        self._sections.admitted_slots.append(slot)
        self._sections.admitted_sampling.extend(_SAMPLING_WORDS.unpack(packed))

    def map_pages(self, slot: int, first_column: int, pages: list[int]) -> None:
        self._sections.page_slots.extend([slot] * len(pages))
        self._sections.page_columns.extend(range(first_column, first_column + len(pages)))
        self._sections.pages.extend(pages)

    @property
    def mapped_pages(self) -> int:
        return len(self._sections.pages)

    def recall(self, slot: int) -> None:
        """The slot has already consumed its decode row's token, so that row only samples."""
        self._recalled_slots.add(slot)

    def score(self, slot: int, targets: list[int], top_logprobs: int) -> None:
        """Asks how likely each target is, after the token at the same place in the slot's row."""
        self._scored.append((slot, len(targets)))
        self._sections.scored_targets.extend(targets)
        self._top_logprobs = max(self._top_logprobs, top_logprobs)

    def move(self, moves: list[Move]) -> None:
        self._sections.moves.extend(encode_moves(moves))

    def build(
        self, number: int, decode: list[Row], prefill: list[Row], graph_rows: tuple[int, ...] = ()
    ) -> Plan:
        """Rows sample in the order given, decode rows first."""
        sections = self._sections
        sections.token_ids.extend([row.token_ids[0] for row in decode])
        sections.positions.extend([row.start for row in decode])
        sections.slots.extend([row.slot for row in decode])
        last_indices = list(range(len(decode)))
        for slot, start, token_ids, *_ in prefill:
            length = len(token_ids)
            sections.prefill_rows.extend((slot, len(sections.token_ids), length, start, start > 0))
            sections.token_ids.extend(token_ids)
            sections.positions.extend(range(start, start + length))
            sections.slots.extend([slot] * length)
            last_indices.append(len(sections.token_ids) - 1)
        self._add_sampling(decode + prefill, last_indices)
        if self._recalled_slots:
            self._pad_recalled_rows()
        for slot, count in self._scored:
            first = sections.slots.index(slot)
            sections.scored_indices.extend(range(first, first + count))
        graphed = not prefill and not self._scored and self._pad_for_graph(graph_rows)
        words = [number & _NUMBER_MASK, graphed, self._top_logprobs, self.synthetic, *map(len, sections)]
        for section in sections:
            words += [0] * (-len(words) % 4)
            words += section
        return Plan(np.array(words, dtype=np.int32))

    def _add_sampling(self, rows: list[Row], last_indices: list[int]) -> None:
        sections = self._sections
        indices = [index for row, index in zip(rows, last_indices, strict=True) if row.samples]
        sections.sample_indices.extend(indices)
        sections.sample_slots.extend([sections.slots[index] for index in indices])
        sections.sample_positions.extend([sections.positions[index] + 1 for index in indices])
        for number, row in enumerate([row for row in rows if row.samples]):
            if row.logprobs is not None:
                sections.logprob_rows.append(number)
                self._top_logprobs = max(self._top_logprobs, row.logprobs)
            if row.whole_logits or row.logprobs is not None or self.whole_logits:
                sections.whole_rows.append(number)

    def _pad_recalled_rows(self) -> None:
        sections = self._sections
        for number, index in enumerate(sections.sample_indices):
            if sections.slots[index] in self._recalled_slots:
                sections.recalled_rows.append(number)
                sections.slots[index] = sections.positions[index] = 0

    def _pad_for_graph(self, graph_rows: tuple[int, ...]) -> bool:
        sections = self._sections
        rows, sampled = len(sections.slots), sections.sample_indices
        graph = bisect_left(graph_rows, rows)
        if graph == len(graph_rows) or (sampled and sampled[-1] != len(sampled) - 1):
            return False
        for section in (sections.token_ids, sections.positions, sections.slots):
            section.extend([0] * (graph_rows[graph] - rows))
        return True
