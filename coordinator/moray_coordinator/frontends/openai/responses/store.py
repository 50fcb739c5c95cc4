"""Finished responses, in bounded memory. Each API key sees only its own."""

import json
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Any

from moray_coordinator.caller import caller
from moray_coordinator.chat.conversation import Message
from moray_coordinator.errors import UnknownResponse

_BYTES_OF_AN_ENTRY = 512  # Python's own, around the texts.


@dataclass(frozen=True, slots=True)
class Stored:
    """As JSON, whose size is known. It stands alone, so it can outlive the responses before it."""

    response: bytes
    output: bytes  # Apart as well, since the rest can be far longer.
    conversation: bytes  # The messages that led to it, without `instructions`.

    @classmethod
    def of(cls, response: dict[str, Any], conversation: list[Message]) -> "Stored":
        return cls(*(json.dumps(each).encode() for each in (response, response["output"], conversation)))

    @property
    def size(self) -> int:
        return len(self.response) + len(self.output) + len(self.conversation) + _BYTES_OF_AN_ENTRY


class ResponseStore:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # The longest unused come first.
        self._by_caller: dict[str, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._sizes: Counter[str] = Counter()

    def put(self, response_id: str, stored: Stored) -> None:
        """The key that holds the most gives way, so that a busy one cannot empty the others' share."""
        if stored.size > self.capacity:
            return
        self._by_caller[caller.get()][response_id] = stored
        self._sizes[caller.get()] += stored.size
        while self._sizes.total() > self.capacity:
            [(largest, _)] = self._sizes.most_common(1)
            self._sizes[largest] -= self._by_caller[largest].popitem(last=False)[1].size

    def get(self, field: str, response_id: str) -> Stored:
        own = self._by_caller[caller.get()]
        if response_id not in own:
            raise UnknownResponse(
                field,
                f"{response_id!a:.100} is not stored. It was sent with store false, was deleted, "
                "made room for newer ones, or is older than the server's last start",
            )
        own.move_to_end(response_id)
        return own[response_id]

    def delete(self, field: str, response_id: str) -> None:
        self._sizes[caller.get()] -= self.get(field, response_id).size
        del self._by_caller[caller.get()][response_id]
