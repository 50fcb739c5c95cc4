"""Copies JSON as a model writes it, and mends its slips on the way. Sound JSON comes out unchanged.

The slips are Python's quotes and constants, keys without quotes, raw line breaks and unknown escapes in
strings, a trailing comma, and a last bracket left out.
"""

import json
import re
from collections.abc import Callable, Set

from moray_coordinator.chat.reading.source import Malformed, Reading, Source, Write
from moray_coordinator.text.json_values import MAX_NESTING

QUOTES = ('"', "'")
BRACKETS = {"{": "}", "[": "]"}

_AFTER_WORD = re.compile(r"[^\w.+-]")
_IN_STRING = re.compile(r"""["'\\\x00-\x1f]""")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_KINDS = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}


class LooseJson:
    """Each method that raises `Malformed` has first written all that it took."""

    def __init__(self, source: Source, closers: tuple[str, ...] = ()) -> None:
        """`closers` are the tags that end whatever holds the JSON."""
        self._source = source
        self._closers = closers
        self._is_python = False
        self._depth = 0

    def value(self, write: Write) -> Reading[None]:
        first = yield from self._source.peek()
        if first in QUOTES:
            yield from self.string(write)
        elif first == "{":
            yield from self.object(write, lambda key: self.value(write))
        elif first == "[":
            yield from self._container(write, lambda: self.value(write))
        else:
            word = yield from self.word()
            write(_CONSTANTS.get(word, word))
            if word not in (*_CONSTANTS, *_CONSTANTS.values()) and not _NUMBER.fullmatch(word):
                raise Malformed

    def object(self, write: Write, read_value: Callable[[str], Reading[None]]) -> Reading[None]:
        def member() -> Reading[None]:
            key = yield from self.key(write)
            yield from read_value(key)

        return self._container(write, member)

    def key(self, write: Write) -> Reading[str]:
        """Reads on to the start of its value."""
        source = self._source
        if (yield from source.peek()) in QUOTES:
            key = yield from self.whole_string(write)
        elif not (key := (yield from self.word())):
            raise Malformed
        write(quoted(key) + (yield from source.take_space()))
        if not (yield from source.take(":")):
            raise Malformed
        write(":" + (yield from source.take_space()))
        return key

    def word(self) -> Reading[str]:
        return self._source.take_until(_AFTER_WORD)

    def string(self, write: Write) -> Reading[None]:
        write('"')
        yield from self.characters(write)
        write('"')

    def whole_string(self, write_if_unfinished: Write) -> Reading[str]:
        pieces: list[str] = []
        try:
            yield from self.string(pieces.append)
        except Malformed:
            write_if_unfinished("".join(pieces))
            raise
        return json.loads("".join(pieces))

    def characters(self, write: Write) -> Reading[None]:
        """A string without its quotes. No piece ends inside an escape."""
        quote = self._source.step()
        self._is_python |= quote == "'"
        while found := (yield from self._source.copy_until(_IN_STRING, write)):
            if self._source.step() == quote:
                return
            write((yield from self._escape()) if found == "\\" else escaped(found))
        raise Malformed

    def _escape(self) -> Reading[str]:
        letter = yield from self._source.peek()
        if not letter:
            raise Malformed
        if letter in "\"\\/bfnrt'":
            self._source.step()
            return letter if letter == "'" else f"\\{letter}"
        if letter != "u" and not (self._is_python and letter in _HEX_DIGITS):
            return "\\\\"  # As in a regular expression or a Windows path, the backslash was meant.
        self._source.step()
        digits = ""
        while len(digits) < _HEX_DIGITS[letter]:
            if not (digit := (yield from self._source.take(*"0123456789abcdefABCDEF"))):
                return f"\\\\{letter}{digits}"
            digits += digit
        if letter == "u":
            return f"\\u{digits}"
        return escaped(chr(int(digits, 16))) if int(digits, 16) < 0x110000 else f"\\\\{letter}{digits}"

    def _container(self, write: Write, read_item: Callable[[], Reading[None]]) -> Reading[None]:
        source, comma = self._source, ""
        if self._depth == MAX_NESTING:
            raise Malformed
        self._depth += 1
        write(opener := source.step())
        closer = BRACKETS[opener]
        while True:
            space = yield from source.take_space()
            if (yield from source.take(closer)):
                break
            write(comma + space)
            yield from read_item()
            space = yield from source.take_space()
            if comma := (yield from source.take(",")):
                write(space)
            elif (yield from source.take(closer)):
                break
            elif (yield from source.sees(*self._closers)) or (yield from source.is_done()):
                space = ""
                break
            else:
                write(space)
                raise Malformed
        write(space + closer)
        self._depth -= 1


def quoted(text: str) -> str:
    # Half of a surrogate pair, which an escape may have named, must stay an escape.
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def escaped(text: str) -> str:
    return quoted(text)[1:-1]


def as_other_type(text: str, types: Set[str]) -> str | None:
    """`text` as JSON, if it spells a value that is no string and is of one of `types`. None means any."""
    pieces: list[str] = []

    def read(source: Source) -> Reading[None]:
        try:
            yield from LooseJson(source).value(pieces.append)
            if (yield from source.peek()):
                raise Malformed
        except Malformed:
            pieces.clear()

    source = Source(read)
    source.feed(text.strip().encode(errors="backslashreplace").decode())
    source.end(cut=True)
    if not (value := "".join(pieces)):
        return None
    kinds = {_KINDS.get(value[0], "number")}
    # Where only whole numbers fit, a fraction is still nearer to one than a string is.
    if kinds == {"number"} and (value.lstrip("-").isdigit() or "string" not in types):
        kinds.add("integer")
    return value if kinds != {"string"} and (not types or kinds & types) else None
