"""Tells a prompt's own special tokens from those that a client spelled, which stay text.

Whoever writes markup puts a mark before each token. Searching the client's strings instead would not do:
a template can join a token from pieces of them, as `'<' ~ key ~ '>'` does.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from moray_coordinator.text.pieces import TooManyTokens
from moray_coordinator.text.tokenizer import MAX_TOKENS, Tokenizer

# No client can guess these, and they pass unchanged through filters such as tojson and trim.
_OWN, _TEXT = secrets.token_hex(16), secrets.token_hex(16)


def own(token: str) -> str:
    return _OWN + token


def disguised(text: str) -> str:
    """A template that searches for this text will not find it."""
    return text[:1] + _TEXT + text[1:]


def unmarked(text: str) -> str:
    return text.replace(_OWN, "").replace(_TEXT, "")


def special_tokens(tokenizer: Tokenizer) -> set[str]:
    return {token for token, index in tokenizer.added_token_ids.items() if not tokenizer.token_bytes[index]}


def mark_all(text: str, tokens: Iterable[str]) -> str:
    return _put_before(_OWN, text, _any_of([token for token in tokens if token in text]))


def unmarked_tokens(text: str, tokens: Iterable[str]) -> set[str]:
    return {token for token in tokens if token in text and text.count(token) > text.count(own(token))}


class Markup:
    def __init__(self, tokenizer: Tokenizer, free: Iterable[str] = (), assembled: Iterable[str] = ()) -> None:
        """Two kinds of token need no mark.

        Anyone may spell the `free` ones. The template joins the `assembled` ones from pieces, so for those
        it is the client's that get a mark, from `shield`.
        """
        self._tokenizer = tokenizer
        self._assembled = _any_of(assembled)
        self._need_no_mark = {*free, *assembled}

    def shield(self, value: Any) -> Any:
        if self._assembled is None:
            return value
        if isinstance(value, str):
            return _put_before(_TEXT, value, self._assembled).replace(_OWN + _TEXT, _OWN)
        if isinstance(value, list):
            return [self.shield(item) for item in value]
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        return value

    def encode(self, text: str, most: int = MAX_TOKENS) -> list[int]:
        """Raises TooManyTokens soon after `most`."""
        ids = self._tokenizer.encode(unmarked(text), add_special_tokens=False, most=most)
        runs: list[tuple[list[str], str]] = []  # Text, and the special token that follows it.
        plain: list[str] = []
        spells_tokens = _TEXT in text
        for piece, special in self._tokenizer.split_at_special_tokens(text):
            if special and self._is_token(piece.strip(), plain[-1] if plain else ""):
                runs.append((plain, piece))
                plain = []
            else:
                plain.append(piece)
                spells_tokens |= special
        if not spells_tokens:
            return ids
        ids = []
        for pieces, token in [*runs, (plain, "")]:
            ids += self._tokenizer.encode_literally(unmarked("".join(pieces)), most)
            ids += self._tokenizer.encode(token, add_special_tokens=False)
            if len(ids) > most:
                raise TooManyTokens(len(ids), most, is_exact=False)
        return ids

    def _is_token(self, spelling: str, before: str) -> bool:
        return before.endswith(_OWN) or (spelling in self._need_no_mark and not before.endswith(_TEXT))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str] | None:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first))) if longest_first else None


def _put_before(mark: str, text: str, tokens: re.Pattern[str] | None) -> str:
    return tokens.sub(mark + r"\g<0>", text) if tokens else text
