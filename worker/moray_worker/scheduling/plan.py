"""A step's instructions, as one flat int32 array that every rank uploads as it is.

The array is a header, then the sections in the order of `Sections`. Each section starts on a 16-byte
edge. The first four are all that the model reads. Their places depend only on the step's capacity, so a
CUDA graph can read them from fixed addresses.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from moray_worker.contract.sampling import Sampling
from moray_worker.contract.speculation import Speculation
from moray_worker.scheduling.capacity import Capacity
from moray_worker.scheduling.moves import Move, encode_moves
from moray_worker.scheduling.pools import Limits

Words = NDArray[np.int32]
T = TypeVar("T")

LAST_SAMPLED = -1  # As a token id: the token that the device sampled last for this row's slot.
REJECTED = -2  # As a drawn token: it followed a draft that was not kept.
DRAFT_STOPS = 8  # The device knows this many of a row's stop tokens. The host acts on all of them.
DRAFTING_WORDS = 2 + DRAFT_STOPS  # the most drafts to keep, the tokens known, and the stops; then guesses
PREFILL_WORDS = 5  # slot, index of its first token, length, position, whether it has earlier state
SAMPLING_WORDS = 6  # seed (two words), temperature, top_p, min_p, top_k
_SAMPLING_FIELDS = struct.Struct("<Qfffi")
_SAMPLING_WORDS = struct.Struct(f"<{SAMPLING_WORDS}i")


class Sections(NamedTuple, Generic[T]):
    # The tokens of the decode rows, then those of the prefill rows, then padding.
    token_ids: T
    # 0 for an empty row. A decode row has no position, since the device keeps each slot's length.
    decode_slots: T
    # PREFILL_WORDS for each row. Empty ones come last.
    prefill_rows: T
    # The last token of each row that samples; then zeros, up to one for each row. Here and below, each
    # token of a row with drafts counts as a row.
    sample_indices: T
    # Those rows' slots, and then those whose whole prompt was cached, which sample with no row.
    sample_slots: T
    # Which of the sampling rows need every rank's logits in one place.
    whole_rows: T
    # Which of the sampling rows want logprobs.
    logprob_rows: T
    # For prompt logprobs: a token's index in the step, and the token that follows it.
    scored_indices: T
    scored_targets: T
    # New entries of the page table.
    page_slots: T
    page_columns: T
    pages: T
    # Slots with a new owner, how many tokens each already holds, and SAMPLING_WORDS for each.
    admitted_slots: T
    admitted_lengths: T
    admitted_sampling: T
    # For each row with drafts: DRAFTING_WORDS, and `guess_words` for the tokens after those known.
    drafting: T
    # Copies of cache memory; see moves.py. Only hosts read this last section, so its length has no bound.
    moves: T


_FIELD_COUNT, _SECTION_COUNT = 7, len(Sections._fields)


def _aligned(words: int) -> int:
    return (words + 3) & ~3


_HEADER_WORDS = _aligned(_FIELD_COUNT + _SECTION_COUNT)
_NUMBER_MASK = 2**31 - 1
_PADDINGS = [[0] * (-past_edge % 4) for past_edge in range(4)]


class Plan:
    def __init__(self, words: Words) -> None:
        self.words = words
        header = words[: _FIELD_COUNT + _SECTION_COUNT].tolist()
        number, width, sampling, decodes, top_logprobs, has_top_p, is_greedy, *lengths = header
        self.number: int = number  # Counts from 1, and wraps round.
        self.sampling_rows: int = sampling
        self.sampling_decodes: int = decodes  # How many of those are decode rows.
        self.top_logprobs: int = top_logprobs  # The most that any row asks for.
        self.has_top_p = bool(has_top_p)  # In a row that is not whole. It costs ranks one more message.
        self.is_greedy = bool(is_greedy)  # Of each row's logits, only the largest matters.
        self.lengths: Sections[int] = Sections(*lengths)
        self.capacity = Capacity(lengths[0], lengths[1], lengths[2] // PREFILL_WORDS, width)
        spans, start = [], _HEADER_WORDS
        for length in lengths:
            spans.append(slice(start, start + length))
            start += _aligned(length)
        self.spans: Sections[slice] = Sections(*spans)

    def follows(self, steps: int) -> bool:
        return self.number == (steps + 1) & _NUMBER_MASK

    def sections(self) -> Sections[Words]:
        return Sections(*(self.words[span] for span in self.spans))


def guess_words(speculation: Speculation | None, width: int) -> int:
    """A guess has to reach past all that the step in flight may draw. Only `ngram` guesses on the host."""
    return speculation.num_speculative_tokens + width if speculation and speculation.method == "ngram" else 0


def max_plan_words(limits: Limits) -> int:
    largest = [Capacity(limits.step_tokens, limits.step_rows, limits.step_rows), *limits.capacities]
    tokens, *rows, _ = map(max, zip(*largest, strict=True))
    row_words = 8 + PREFILL_WORDS + SAMPLING_WORDS
    words = _HEADER_WORDS + 4 * _SECTION_COUNT + 3 * tokens + row_words * max(rows) + 3 * limits.pages
    if limits.speculation:
        drafting_words = DRAFTING_WORDS + max(1, guess_words(limits.speculation, limits.widest))
        words += max(rows) * (drafting_words + 4 * limits.widest)
    return words


class Row(NamedTuple):
    slot: int
    start: int  # The first token's position. Earlier tokens are in the caches.
    token_ids: list[int]  # No tokens: the slot has consumed them all, and the row only samples.
    samples: bool
    logprobs: int | None = None
    whole_logits: bool = False  # They are changed first, or its top-k is too large. Logprobs imply it.
    has_top_p: bool = False
    is_greedy: bool = False
    targets: Sequence[int] = ()  # For prompt logprobs: the tokens that follow the first of `token_ids`.


class PlanBuilder:
    """Takes a step's changes and rows, and lays them out as the kernels expect."""

    def __init__(self) -> None:
        self._sections: Sections[list[int]] = Sections(*[[] for _ in range(_SECTION_COUNT)])
        self._top_logprobs = 0
        self._has_top_p = False
        self._width = 1

    def admit(self, slot: int, length: int, sampling: Sampling) -> None:
        packed = _SAMPLING_FIELDS.pack(
            sampling.seed % 2**64,
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            min(sampling.top_k, 2**31 - 1),
        )
        self._sections.admitted_slots.append(slot)
        self._sections.admitted_lengths.append(length)
        self._sections.admitted_sampling.extend(_SAMPLING_WORDS.unpack(packed))

    def map_pages(self, slot: int, first_column: int, pages: list[int]) -> None:
        self._sections.page_slots.extend([slot] * len(pages))
        self._sections.page_columns.extend(range(first_column, first_column + len(pages)))
        self._sections.pages.extend(pages)

    @property
    def mapped_pages(self) -> int:
        return len(self._sections.pages)

    def want_top_logprobs(self, count: int) -> None:
        self._top_logprobs = max(self._top_logprobs, count)

    def widen(self, width: int, drafting: list[int]) -> None:
        """Gives every row room for drafts, which the device fills in. They must all be decode rows."""
        self._width = width
        self._sections.drafting.extend(drafting)

    def move(self, moves: list[Move]) -> None:
        self._sections.moves.extend(encode_moves(moves))

    def build(
        self,
        number: int,
        decode: Sequence[Row],
        prefill: Sequence[Row] = (),
        recalled: Sequence[Row] = (),
        pad: Callable[[Capacity], Capacity] = lambda size: size,
    ) -> Plan:
        """Rows sample, and are scored, in the order given."""
        sections, width = self._sections, self._width
        sections.decode_slots.extend([row.slot for row in decode])
        decode_rows = len(decode)
        if width > 1:
            decode = [each for row in decode for each in (row, *[row._replace(token_ids=[0])] * (width - 1))]
        self._add_tokens(decode)
        sampling_decodes, tokens = len(sections.sample_indices), len(sections.token_ids)
        for slot, start, token_ids, *_ in prefill:
            sections.prefill_rows.extend((slot, tokens, len(token_ids), start, start > 0))
            tokens += len(token_ids)
        self._add_tokens(prefill)
        sampled = [row for rows in (decode, prefill, recalled) for row in rows if row.samples]
        self._add_sampling(sampled)
        is_greedy = not sections.whole_rows and all(row.is_greedy for row in sampled)

        capacity = pad(Capacity(tokens, decode_rows, len(prefill), width))
        sections.token_ids.extend([0] * (capacity.tokens - tokens))
        sections.decode_slots.extend([0] * (capacity.decode_rows - decode_rows))
        sections.prefill_rows.extend((0, tokens, 0, 0, False) * (capacity.prefill_rows - len(prefill)))
        sampling = len(sections.sample_indices), sampling_decodes
        sections.sample_indices.extend([0] * (capacity.rows - sampling[0]))
        words = [number & _NUMBER_MASK, width, *sampling, self._top_logprobs, self._has_top_p, is_greedy]
        words += map(len, sections)
        for section in sections:
            words += _PADDINGS[len(words) % 4]
            words += section
        return Plan(np.array(words, dtype=np.int32))

    def _add_tokens(self, rows: Sequence[Row]) -> None:
        sections, token_ids = self._sections, self._sections.token_ids
        for row in rows:
            if row.targets:
                sections.scored_indices.extend(range(len(token_ids), len(token_ids) + len(row.targets)))
                sections.scored_targets.extend(row.targets)
            token_ids += row.token_ids
            if row.samples:
                sections.sample_indices.append(len(token_ids) - 1)

    def _add_sampling(self, rows: list[Row]) -> None:
        sections = self._sections
        sections.sample_slots.extend([row.slot for row in rows])
        for number, row in enumerate(rows):
            if row.logprobs is not None:
                sections.logprob_rows.append(number)
                self.want_top_logprobs(row.logprobs)
            if row.whole_logits or row.logprobs is not None:
                sections.whole_rows.append(number)
            elif row.has_top_p:
                self._has_top_p = True
