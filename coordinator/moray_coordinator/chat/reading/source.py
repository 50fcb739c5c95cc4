"""Text that is still arriving, and readers that wait for it.

A reader is a generator. It reads as if the whole reply were there, and yields when it needs more, so its
result cannot depend on how the text was cut. Nothing is read twice: a reader that gives up hands back, as
plain text, what it had taken.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Write = Callable[[str], None]

NOT_SPACE = re.compile(r"[^ \t\r\n]")


class Malformed(Exception):
    """The text is not what the reader expected."""


class Source:
    def __init__(self, reader: Callable[["Source"], Reading[object]]) -> None:
        self.cut = False  # The text ended before the model had finished.
        self._text, self._at, self._ended = "", 0, False
        self._taken: list[str] | None = None
        self._reader = reader(self)

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        if next(self._reader, self) is self:
            self._text = ""  # The reader wants no more.

    def end(self, cut: bool = False) -> None:
        self._ended, self.cut = True, cut
        self.feed("")

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def step(self) -> str:
        """Takes the character that was just seen."""
        return self._advance(self._at + 1)

    def sees(self, *literals: str) -> Reading[str]:
        """Whichever of them comes next, if any. None may be the start of another."""
        while True:
            text, at, undecided = self._text, self._at, False
            for literal in literals:
                if text.startswith(literal, at):
                    return literal
                undecided |= len(text) - at < len(literal) and literal.startswith(text[at:])
            if self._ended or not undecided:
                return ""
            yield

    def take(self, *literals: str) -> Reading[str]:
        literal = yield from self.sees(*literals)
        return self._advance(self._at + len(literal))

    def copy_until(self, characters: re.Pattern[str], write: Write) -> Reading[str]:
        """Passes text on as it comes. Returns the character that stopped it, or nothing at the end."""
        while True:
            found = characters.search(self._text, self._at)
            if piece := self._advance(found.start() if found else len(self._text)):
                write(piece)
            if found or self._ended:
                return found[0] if found else ""
            yield

    def take_until(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_until(characters, pieces.append)
        return "".join(pieces)

    def take_space(self) -> Reading[str]:
        return self.take_until(NOT_SPACE)

    def is_done(self) -> Reading[bool]:
        """Whether the model itself ended here."""
        return not (yield from self.peek()) and not self.cut

    def drop_if_start_of(self, literals: tuple[str, ...]) -> None:
        """Drops half a tag at the very end."""
        short = self._ended and len(self._text) - self._at < max(map(len, literals))
        if short and any(literal.startswith(self._text[self._at :]) for literal in literals):
            self._advance(len(self._text))

    def mark(self) -> int:
        """A place for `since`. Text is remembered from the first mark until `forget`."""
        if self._taken is None:
            self._taken = []
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join((self._taken or [])[mark:])

    def forget(self) -> None:
        self._taken = None

    def _advance(self, end: int) -> str:
        piece, self._at = self._text[self._at : end], end
        if piece and self._taken is not None:
            self._taken.append(piece)
        return piece
