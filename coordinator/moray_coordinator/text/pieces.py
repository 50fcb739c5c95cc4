"""Encodes a long text a few pieces at a time, with the same result as all at once.

The library takes hundreds of bytes of memory for each character, and cannot be told to stop. Pieces end
after a word, at places where the tokenizer itself is seen to end a token.
"""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from tokenizers import Tokenizer

# A stretch is a piece that found no place to end, and has to be encoded whole.
MAX_STRETCH_CHARACTERS = 2**20
MAX_STRETCH_TOKENS = 2**18

PIECE_CHARACTERS = 2**14
_PIECES_AT_ONCE = 8  # The library gives each a thread.
_CONTEXT = 256  # Characters on each side of a cut.
_AFTER_A_WORD = re.compile(r'[ \n,.;:"/+，。、](?<=\w.)', re.DOTALL)


class TooManyTokens(Exception):
    def __init__(self, count: int, most: int, is_exact: bool = True) -> None:
        self.count = str(count) if is_exact else f"at least {count}"
        super().__init__(f"has {self.count} tokens, and the limit is {most}")


class UnbrokenText(Exception):
    def __init__(self) -> None:
        limits = f"{MAX_STRETCH_CHARACTERS} characters or {MAX_STRETCH_TOKENS} tokens"
        super().__init__(f"runs on for over {limits} with no space or punctuation after a word")


class Piece(NamedTuple):
    start: int
    end: int
    context_tokens: int  # Of the text just before it, which is encoded with it and dropped.


def encode_in_pieces(tokenizer: Tokenizer, text: str, most: int, last: int | None = None) -> list[int]:
    if len(text) <= PIECE_CHARACTERS:
        return _encode(tokenizer, [text])[0]
    direction = -1 if last else 1
    pieces, encoded, count = list(pieces_of(tokenizer, text))[::direction], [], 0
    while pieces and not (last and count >= last):
        if count > most:
            raise TooManyTokens(count, most, is_exact=False)
        some = [piece for piece in pieces[:_PIECES_AT_ONCE] if piece.end - piece.start < 2 * PIECE_CHARACTERS]
        if len(some) < len(pieces[:_PIECES_AT_ONCE]):
            some = pieces[:1]
            _check_stretch(tokenizer, text, some[0], count, most)
        texts = [text[max(0, start - _CONTEXT) : end] for start, end, _ in some]
        for piece, ids in zip(some, _encode(tokenizer, texts), strict=True):
            encoded.append(ids[piece.context_tokens :])
            count += len(encoded[-1])
        del pieces[: len(some)]
    return list(chain.from_iterable(encoded[::direction]))


def pieces_of(tokenizer: Tokenizer, text: str) -> Iterator[Piece]:
    start, context_tokens, at = 0, 0, PIECE_CHARACTERS
    while at < len(text):
        found = _AFTER_A_WORD.search(text, at, at + 4 * _CONTEXT)
        at += 4 * _CONTEXT
        if found:
            cut = found.start()
            windows = [text[cut - _CONTEXT : end] for end in (cut, cut + _CONTEXT)]
            before, around = _encode(tokenizer, windows)
            if around[: len(before)] == before:
                yield Piece(start, cut, context_tokens)
                start, context_tokens, at = cut, len(before), cut + PIECE_CHARACTERS
        if at - start > 2 * MAX_STRETCH_CHARACTERS:
            break
    yield Piece(start, len(text), context_tokens)


def _check_stretch(tokenizer: Tokenizer, text: str, piece: Piece, count: int, most: int) -> None:
    """Counts its tokens in slices, which is right but for a few at each cut."""
    starts = range(piece.start, min(piece.end, piece.start + MAX_STRETCH_CHARACTERS), PIECE_CHARACTERS)
    own = 0
    for start in starts if len(starts) > _PIECES_AT_ONCE // 2 else ():
        [ids] = _encode(tokenizer, [text[start : min(start + PIECE_CHARACTERS, piece.end)]])
        own += max(0, len(ids) - _CONTEXT // 16)
        if count + own > most:
            raise TooManyTokens(count + own, most, is_exact=False)
        if own > MAX_STRETCH_TOKENS:
            raise UnbrokenText
    if piece.end - piece.start > MAX_STRETCH_CHARACTERS:
        raise UnbrokenText


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
