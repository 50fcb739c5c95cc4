"""Calls written as tags: `<function=NAME><parameter=KEY>VALUE</parameter></function>`.

Values are not escaped, so a tag inside one is text unless what stands around it says otherwise.
"""

import re
from collections.abc import Mapping, Set
from contextlib import suppress

from moray_coordinator.chat.reading.json_calls import Calls, choose_tool, copy_arguments
from moray_coordinator.chat.reading.loose_json import BRACKETS, LooseJson, as_other_type, escaped, quoted
from moray_coordinator.chat.reading.source import Malformed, Reading, Source, Write
from moray_coordinator.chat.tools import Tool

CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter", "</parameter>"

_TAG_START = re.compile("<")
_TAG_END = re.compile(r"[<>\n]")
_LONGEST_SCALAR = 64


def read_function_call(
    source: Source, tools: Mapping[str, Tool], calls: Calls, tagged: bool
) -> Reading[None]:
    """From just after `<function=`. Raises `Malformed` only before the call has started."""
    tool = choose_tool((yield from source.take_until(_TAG_END)), tools, tagged)
    yield from source.take(">")
    yield from source.take_space()
    closers = END_FUNCTION, END_CALL
    if (yield from source.sees("{")):  # Llama's way with this tag.
        calls.start(tool.name)
        yield from copy_arguments(source, tool, calls.write, closers)
    elif (yield from source.sees(*closers)) or (tagged and (yield from source.is_done())):
        calls.start(tool.name)
        calls.write("{}")
    elif (key := (yield from _key(source))) is not None:
        calls.start(tool.name)
        yield from _Parameters(source, tool, calls.write).read(key)
    else:
        raise Malformed


def _key(source: Source) -> Reading[str | None]:
    """Takes `<parameter=KEY>`, or `<parameter name="KEY">`."""
    if not (yield from source.take(PARAMETER)):
        return None
    before, equals, key = (yield from source.take_until(_TAG_END)).partition("=")
    if not equals or before.strip() not in ("", "name") or not (yield from source.take(">")):
        return None
    return key.strip().strip("\"'")


class _Value:
    """Writes one value as JSON. It is held only for as long as it might be something other than a string."""

    def __init__(self, write: Write, types: Set[str]) -> None:
        self.at_line_start = True
        self.is_plain_line = True  # No line break and no markup so far.
        self.is_json = False  # Already written as JSON, so whatever else comes is a slip.
        self._write, self._types = write, types
        self._held: list[str] | None = []
        self._length, self._first, self._newline = 0, "", ""

    def add(self, text: str) -> None:
        # The line break before the closing tag belongs to the markup.
        text, self.at_line_start = self._newline + text, text.endswith("\n")
        text, self._newline = (text[:-1], "\n") if self.at_line_start else (text, "")
        self.is_plain_line &= "\n" not in text and "<" not in text
        self._length += len(text)
        if self.is_json:
            self._write("".join(text.split()))
        elif self._held is None:
            self._write(escaped(text))
        else:
            self._held.append(text)
            self._first = self._first or text[:1]
            if self._is_string():
                self.leave_open()

    @property
    def is_empty(self) -> bool:
        return not self._length and not self.is_json

    def close(self) -> None:
        if self._held is None:
            self._write('"')
        elif not self.is_json:
            text = "".join(self._held)
            self._write(as_other_type(text, self._types) or quoted(text))

    def leave_open(self) -> None:
        if self._held is not None and not self.is_json:
            self._write('"' + escaped("".join(self._held)))
            self._held = None

    def _is_string(self) -> bool:
        if self._types and "string" not in self._types:
            return False
        may_be_nested = self._first in BRACKETS and (not self._types or self._types & {"array", "object"})
        return self._types == {"string"} or (self._length > _LONGEST_SCALAR and not may_be_nested)


class _Parameters:
    def __init__(self, source: Source, tool: Tool, write: Write) -> None:
        self._source, self._tool, self._write = source, tool, write
        self._seen: set[str] = set()
        self._next_key: str | None = None
        self._is_complete = False

    def read(self, first_key: str) -> Reading[None]:
        self._next_key = first_key
        while (key := self._next_key) is not None:
            self._write(f"{', ' if self._seen else '{'}{quoted(key)}: ")
            self._seen.add(key)
            self._next_key = None
            yield from self._value(self._tool.types_of(key))
        if self._is_complete:
            self._write("}")

    def _value(self, types: Set[str]) -> Reading[None]:
        source, value = self._source, _Value(self._write, types)
        on_own_lines = bool((yield from source.take("\n", "\r\n")))
        if types and "string" not in types and (yield from source.sees(*BRACKETS)):
            value.is_json = True
            with suppress(Malformed):
                yield from LooseJson(source, (END_PARAMETER,)).value(self._write)
        while (yield from source.copy_until(_TAG_START, value.add)):
            mark, in_place = source.mark(), value.at_line_start or not on_own_lines
            if (yield from source.take(END_PARAMETER)):
                ends = yield from self._ends_after_closing(value, in_place)
            else:
                ends = in_place and (yield from self._ends_unclosed())
            if ends:
                value.close()
                return
            value.add(source.since(mark) or source.step())
        value.leave_open()

    def _ends_after_closing(self, value: _Value, in_place: bool) -> Reading[bool]:
        source = self._source
        space = yield from source.take_space()
        if (
            in_place
            and value.is_plain_line
            and not value.is_empty
            and (yield from source.take(END_PARAMETER))
        ):
            yield from source.take_space()  # Qwen now and then closes a parameter twice.
        if not (yield from source.peek()):
            self._is_complete = not source.cut
            return True
        if not in_place and "\n" not in space:  # In mid-line it is text, unless the whole call ends here.
            return bool((yield from source.sees(END_FUNCTION, END_CALL))) and (
                yield from self._ends_unclosed()
            )
        if (yield from source.sees(END_FUNCTION, END_CALL, CALL)):
            self._is_complete = True
            return True
        self._next_key = yield from _key(source)
        return self._next_key is not None

    def _ends_unclosed(self) -> Reading[bool]:
        """Only another of the tool's parameters, or the end of the call, shows that a tag was left out."""
        source = self._source
        if (yield from source.sees(END_FUNCTION, END_CALL)):
            for closer in (END_FUNCTION, END_CALL):
                yield from source.take(closer)
                yield from source.take_space()
            self._is_complete = bool((yield from source.sees(CALL))) or (yield from source.is_done())
            return self._is_complete
        key = yield from _key(source)
        if key is not None and key not in self._seen and self._tool.takes(key):
            self._next_key = key
        return self._next_key is not None
