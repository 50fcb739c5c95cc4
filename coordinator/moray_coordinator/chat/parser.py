"""What the output pipeline asks of a model's reply format."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping

from moray_coordinator.chat.parts import Part, Parts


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
    def end(self, parts: Parts) -> None: ...

    def _start_call(self, name: str, arguments: str, parts: Parts) -> None:
        parts.append(Part("call", arguments, self.calls, f"call_{secrets.token_hex(12)}", name))
        self.calls += 1

    def _add_arguments(self, text: str, parts: Parts) -> None:
        parts.add("call", text, self.calls - 1)
