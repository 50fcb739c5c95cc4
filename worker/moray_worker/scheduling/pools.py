"""The two pools of cache memory: pages of full-attention KV, and a slot for each sequence."""

from dataclasses import dataclass

from moray_worker.contract.settings import PAGE_TOKENS
from moray_worker.contract.speculation import Speculation
from moray_worker.scheduling.capacity import Capacity, padded

# Past this a step is bound by arithmetic, so a draft costs as much as a token.
_MOST_WIDE_TOKENS = 512


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class CacheSizes:
    """What the prefix cache weighs, in bytes on one rank."""

    slot_bytes: int  # 0 in a model that has only pages.
    page_bytes: int
    host_bytes: int = 0


@dataclass(frozen=True)
class Limits:
    """The sizes that all ranks settle on at start. Counts leave out slot 0 and page 0."""

    slots: int
    pages: int
    max_model_len: int
    step_tokens: int
    capacities: tuple[Capacity, ...] = ()  # Sorted. Steps are padded to these, and each has a graph.
    most_running: int | None = None  # Set if the pool has more slots, which are for snapshots.
    prefix_cache: CacheSizes | None = None  # None turns it off.
    prompt_tokens_beside_decodes: int | None = None  # Bounds the pause that a long prompt gives streams.
    speculation: Speculation | None = None
    batch_invariant: bool = False

    @property
    def sequences(self) -> int:
        return min(self.slots, self.most_running or self.slots)

    @property
    def prefix_cache_tokens(self) -> int:
        if (sizes := self.prefix_cache) is None:
            return 0
        return (self.pages + sizes.host_bytes // max(sizes.page_bytes, 1)) * PAGE_TOKENS

    @property
    def step_rows(self) -> int:
        return min(self.sequences, self.step_tokens)

    @property
    def widest(self) -> int:
        return 1 + (self.speculation.num_speculative_tokens if self.speculation else 0)

    @property
    def step_draws(self) -> int:
        """The most tokens that a step draws: one for each row, or for each token of a step with drafts."""
        return max(self.step_rows, min(self.step_rows * self.widest, self.step_tokens, _MOST_WIDE_TOKENS))

    def pad(self, step: Capacity) -> Capacity:
        return padded(step, self.capacities)


class Pool:
    """Hands out the numbers 1 to `size`. Number 0 is for padding rows, and no request can own it.

    A number is owned while any sequence has it, cached while only snapshots do, and otherwise free.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.available = size  # Free or cached: what evictions could free.
        self.free_numbers = list(range(size, 0, -1))
        self._owners = [0] * (size + 1)
        self._snapshots = [0] * (size + 1)

    @property
    def free(self) -> int:
        return len(self.free_numbers)

    def is_owned(self, number: int) -> bool:
        return self._owners[number] > 0

    def take(self, count: int) -> list[int]:
        numbers = [self.free_numbers.pop() for _ in range(count)]
        self.share(numbers)
        return numbers

    def share(self, numbers: list[int]) -> None:
        """Adds an owner to numbers that are not free."""
        for number in numbers:
            self.available -= not self._owners[number]
            self._owners[number] += 1

    def give_back(self, numbers: list[int]) -> None:
        for number in reversed(numbers):
            self._owners[number] -= 1
            if not self._owners[number]:
                self.available += 1
                if not self._snapshots[number]:
                    self.free_numbers.append(number)

    def cache(self, numbers: list[int]) -> None:
        """Adds a snapshot's hold to numbers that are owned."""
        for number in numbers:
            self._snapshots[number] += 1

    def uncache(self, numbers: list[int]) -> None:
        for number in reversed(numbers):
            self._snapshots[number] -= 1
            if not self._snapshots[number] and not self._owners[number]:
                self.free_numbers.append(number)
