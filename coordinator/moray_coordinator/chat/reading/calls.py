"""Finds calls in a stretch of text. Models mix the formats up, so every kind of call is read in any tags."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from moray_coordinator.chat.reading.function_calls import (
    CALL,
    END_CALL,
    END_FUNCTION,
    FUNCTION,
    read_function_call,
)
from moray_coordinator.chat.reading.json_calls import Calls, read_json_call
from moray_coordinator.chat.reading.source import Malformed, Reading, Source
from moray_coordinator.chat.tools import Tool

_FENCE = "```"
_NOT_LIST_START = re.compile(r"[^\s\[]")
_NOT_SEPARATOR = re.compile(r"[^\s,;}\]]")


@dataclass(frozen=True)
class Syntax:
    opener: str = CALL
    closer: str = END_CALL
    needs_no_tags: bool = False  # JSON anywhere in the answer can be a call.

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple({self.opener, CALL})

    @property
    def closers(self) -> tuple[str, ...]:
        return tuple({self.closer, END_CALL, END_FUNCTION})


def read_calls(
    source: Source,
    syntax: Syntax,
    tools: Mapping[str, Tool],
    calls: Calls,
    takes_bare_json: bool,
    wants_more: Callable[[], bool],
) -> Reading[str]:
    """Reads the calls that stand next in a row, if any. Returns what it took that was no call."""
    tagged = False
    while True:
        mark = source.mark()
        if (yield from source.take(*syntax.openers)):
            tagged = True
            yield from source.take_until(_NOT_LIST_START)
            while (yield from source.take(*syntax.openers, _FENCE)):
                yield from source.take("json")
                yield from source.take_until(_NOT_LIST_START)
        elif takes_bare_json and (yield from source.take("[")):
            yield from source.take_space()
        try:
            if (yield from source.take(FUNCTION)):
                yield from read_function_call(source, tools, calls, tagged)
            elif (tagged or takes_bare_json) and (yield from source.sees("{")):
                yield from read_json_call(source, tools, calls, syntax.closers, tagged)
            else:
                raise Malformed
        except Malformed:
            return source.since(mark)
        if not wants_more():
            return ""
        yield from source.take_until(_NOT_SEPARATOR)
        if tagged and (yield from source.take(_FENCE)):
            yield from source.take_space()
        while closer := (yield from source.take(*syntax.closers)):
            tagged &= closer == END_FUNCTION
            yield from source.take_space()
        source.drop_if_start_of(syntax.closers)
