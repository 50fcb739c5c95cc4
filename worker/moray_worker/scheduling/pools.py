"""The two pools of cache memory: pages of full-attention KV, and a slot for each sequence."""

from dataclasses import dataclass

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Limits:
    """The sizes that all ranks settle on at start. Counts leave out slot 0 and page 0."""

    slots: int
    pages: int
    max_model_len: int
    step_tokens: int
    graph_rows: tuple[int, ...] = ()  # Ascending. Decode-only steps are padded to the next of these.

    @property
    def step_rows(self) -> int:
        return min(self.slots, self.step_tokens)


class Pool:
    """Hands out the numbers 1 to `size`. Number 0 is for padding rows, and no request can own it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size, 0, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    def free_numbers(self) -> list[int]:
        return list(self._free)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, numbers: list[int]) -> None:
        self._free.extend(reversed(numbers))
