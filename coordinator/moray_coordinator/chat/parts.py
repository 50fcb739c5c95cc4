"""A reply is a list of parts, in the order that the model wrote them."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Part:
    """A part, or in a stream what is new in one. Only a call's first piece has `id` and `name`."""

    kind: Kind
    text: str  # A call's text is its arguments, as JSON.
    index: int = 0  # A call's place among the reply's calls.
    id: str = ""
    name: str = ""

    def carries_on(self, earlier: "Part") -> bool:
        return self.kind == earlier.kind and not self.id


class Parts(list[Part]):
    """No part carries on the one before it. Only a call's first piece may be empty."""

    __slots__ = ()

    def add(self, kind: Kind, text: str, index: int = 0) -> None:
        if self and self[-1].kind == kind:
            self[-1].text += text
        elif text:
            self.append(Part(kind, text, index))

    @property
    def text(self) -> str:
        return "".join([part.text for part in self if part.kind == "text"])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self if part.kind == "reasoning"])

    @property
    def calls(self) -> list[Part]:
        return [part for part in self if part.kind == "call"]
