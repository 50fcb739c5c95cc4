"""Where each token starts in a completion's text."""

import codecs
from collections.abc import Sequence

from moray_coordinator.text.tokenizer import Tokenizer


class TextOffsets:
    """For one choice. A token that carries on a character is placed after it."""

    def __init__(self, tokenizer: Tokenizer | None, skips_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skips_special_tokens = skips_special_tokens
        self._characters, self._unfinished = 0, b""

    def of_prompt(self, tokens: Sequence[int], echoed: str) -> list[int]:
        """The tokenizer may have added tokens, such as BOS, and a space before the first word."""
        if self._tokenizer is None:
            return [0] * len(tokens)
        text, place, offsets = echoed.encode(), 0, []
        for token in tokens:
            piece = self._tokenizer.spelled_bytes[token]
            if not text.startswith(piece, place):
                piece = self._tokenizer.token_bytes[token].removeprefix(b" ")
            offsets.append(min(self._advance(piece), len(echoed)))
            place += len(piece)
        self._characters, self._unfinished = len(echoed), b""
        return offsets

    def of_reply(self, tokens: Sequence[int]) -> list[int]:
        if self._tokenizer is None:
            return [0] * len(tokens)
        pieces = self._tokenizer.token_bytes if self._skips_special_tokens else self._tokenizer.spelled_bytes
        return [self._advance(pieces[token]) for token in tokens]

    def _advance(self, piece: bytes) -> int:
        offset, data = self._characters + bool(self._unfinished), self._unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._characters, self._unfinished = self._characters + len(text), data[used:]
        return offset
