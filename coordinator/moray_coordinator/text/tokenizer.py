"""A checkpoint's tokenizer, and the raw bytes of each of its tokens."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from moray_coordinator.text.pieces import encode_in_pieces, pieces_of
from moray_worker.contract.errors import as_startup_error

MAX_TOKENS = 2**22
# Each thread keeps this many for good, at up to 8 KiB each. The library's choice is 10,000.
_CACHED_WORDS = 1000


class Tokenizer:
    """Safe to use from several threads. Encoding releases the GIL."""

    def __init__(self, definition: str, vocab_size: int) -> None:
        """`definition` is the text of a tokenizer.json; `vocab_size` is the model's, which may be padded."""
        self.definition = definition
        self._tokenizer = _parse(definition)
        added = self._tokenizer.get_added_tokens_decoder()
        special = [token for token in added.values() if token.special]
        # With no vocabulary of its own, this one finds the special tokens in a text and does nothing else.
        self._special_finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        self._special_finder.add_special_tokens(special)
        framed = self._tokenizer.encode("a")  # What it adds to a text, such as BOS.
        own = [place for place, sequence in enumerate(framed.sequence_ids) if sequence is not None] or [0]
        self._before, self._after = framed.ids[: own[0]], framed.ids[own[-1] + 1 :]

        vocabulary = self._tokenizer.get_vocab()
        to_bytes = _piece_decoder(self._tokenizer.decoder)
        # What each token adds to a reply: nothing, for special tokens and padding.
        self.token_bytes = [b""] * vocab_size
        for piece, token_id in vocabulary.items():
            if token_id >= vocab_size:
                continue
            if token_id not in added:
                self.token_bytes[token_id] = to_bytes(piece)
            elif not added[token_id].special:
                self.token_bytes[token_id] = piece.encode()

        self.added_token_ids = {token.content: index for index, token in added.items() if index < vocab_size}
        # The same, with special tokens spelled out.
        self.spelled_bytes = list(self.token_bytes)
        for spelling, token_id in self.added_token_ids.items():
            self.spelled_bytes[token_id] = spelling.encode()

    def encode(
        self, text: str, add_special_tokens: bool, most: int = MAX_TOKENS, last: int | None = None
    ) -> list[int]:
        """Raises TooManyTokens soon after `most`. With `last`, it may leave out all but that many."""
        ids = encode_in_pieces(self._tokenizer, text, most, last)
        return [*self._before, *ids, *self._after] if add_special_tokens else ids

    def encode_literally(self, text: str, most: int = MAX_TOKENS) -> list[int]:
        """Encodes the spelling of a special token as ordinary text."""
        return encode_in_pieces(self._literal_tokenizer, text, most)

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return self._tokenizer.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]

    def split_at_special_tokens(self, text: str) -> Iterator[tuple[str, bool]]:
        """The pieces of `text`, each with whether it spells a special token."""
        for piece in pieces_of(self._tokenizer, text):
            some = text[piece.start : piece.end]
            found = self._special_finder.encode_batch([some], add_special_tokens=False)[0]
            for kind, (start, end) in zip(found.ids, found.offsets, strict=True):
                yield some[start:end], kind != 0

    @cached_property
    def _literal_tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = _parse(self.definition)
        tokenizer.encode_special_tokens = True
        return tokenizer


def load_tokenizer(folder: Path, vocab_size: int) -> Tokenizer | None:
    path = folder / "tokenizer.json"
    if not path.exists():
        return None
    with as_startup_error(Exception, saying=f"cannot read {path}"):  # The library raises nothing narrower.
        return Tokenizer(path.read_text(encoding="utf-8-sig"), vocab_size)


def _parse(definition: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    # Fine-tuning scripts often leave these set in the saved file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, tokenizers.models.BPE | tokenizers.models.Unigram):
        tokenizer.model._resize_cache(_CACHED_WORDS)
    return tokenizer


def _piece_decoder(decoder: Any) -> Callable[[str], bytes]:
    definition = json.loads(decoder.__getstate__()) if decoder else {"type": "none"}
    kinds = {step["type"] for step in definition.get("decoders", [definition])}
    if "ByteLevel" in kinds:
        return _byte_level_bytes
    if kinds & {"ByteFallback", "Metaspace"}:
        return _sentencepiece_bytes
    raise ValueError(f"its decoder ({', '.join(sorted(kinds))}) is neither byte-level nor SentencePiece")


# Byte-level BPE writes the 68 bytes that are invisible in Latin-1 as U+0100 onwards, in order.
_INVISIBLE_BYTES = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_INVISIBLE_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    if byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()
