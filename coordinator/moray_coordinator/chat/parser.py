"""What the output pipeline asks of a model's reply format."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping

from moray_coordinator.generation.request import Chunk, ToolCall


class Parser(ABC):
    """Sorts one reply into reasoning, answer and tool calls, which it adds to `chunk`.

    It accepts any sequence of text and markers, and gives the same result however the text is cut.
    """

    markers: Mapping[int, str]  # The tokens that mean something to it.
    spells_markers = False  # Whether ordinary text can change `is_reasoning` or `finished`.
    finished = False  # The reply must end here.
    calls = 0

    @property
    @abstractmethod
    def is_reasoning(self) -> bool: ...

    @abstractmethod
    def text(self, text: str, chunk: Chunk) -> None: ...

    @abstractmethod
    def marker(self, marker: str, chunk: Chunk) -> None: ...

    @abstractmethod
    def end(self, chunk: Chunk) -> None: ...

    def _start_call(self, name: str, arguments: str, chunk: Chunk) -> None:
        chunk.tool_calls.append(ToolCall(self.calls, f"call_{secrets.token_hex(12)}", name, arguments))
        self.calls += 1
