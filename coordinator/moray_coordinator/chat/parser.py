"""What the output pipeline asks of a model's reply format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moray_coordinator.chat.parts import Parts


class ThoughtEnd(NamedTuple):
    """The tokens that close a thought from outside, and sequences that would open another."""

    closing: Sequence[int]
    openings: Sequence[Sequence[int]]


class Parser(ABC):
    """Sorts one reply into reasoning, text and calls, which it adds to `parts` in order.

    It accepts any sequence of text and markers, and gives the same result however the text is cut.
    Nothing may come between the pieces of one call.
    """

    markers: Mapping[int, str]  # The tokens that mean something to it.
    spells_markers = False  # Whether ordinary text can change `is_reasoning` or `finished`.
    finished = False  # The reply must end here.
    calls = 0

    @property
    @abstractmethod
    def is_reasoning(self) -> bool: ...

    @abstractmethod
    def text(self, text: str, parts: Parts) -> None: ...

    @abstractmethod
    def marker(self, marker: str, parts: Parts) -> None: ...

    @abstractmethod
    def end(self, parts: Parts, cut: bool) -> None:
        """`cut` says that the model had not finished, so that half a call must not be made to look whole."""
