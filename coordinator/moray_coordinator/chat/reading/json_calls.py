"""Calls written as JSON: `{"name": ..., "arguments": {...}}`."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from moray_coordinator.chat.reading.loose_json import (
    QUOTES,
    LooseJson,
    as_other_type,
    quoted,
)
from moray_coordinator.chat.reading.source import Malformed, Reading, Source, Write
from moray_coordinator.chat.tools import Tool, offered_name

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_TAG_START = re.compile("<")
_NOT_PADDING = re.compile(r"[^\s}\]]")
_NOT_OPENING = re.compile(r"[^\s{]")
_SCALAR_START = re.compile(r"[\d\-tfTF]")
_LONGEST_NAME = 256


class Calls(Protocol):
    """Where a reader puts what it finds."""

    def start(self, name: str) -> None: ...

    def write(self, arguments: str) -> None: ...


def choose_tool(written: str, tools: Mapping[str, Tool], tagged: bool) -> Tool:
    """Inside a call's tags any name makes a call, so that the client can tell the model of its mistake."""
    if len(written) > _LONGEST_NAME:
        raise Malformed
    if name := offered_name(written, tools):
        if tools[name].is_withheld:  # The client would run it.
            raise Malformed
        return tools[name]
    if not tagged or not written.strip() or not written.isprintable():
        raise Malformed
    return Tool(written.strip())


def copy_arguments(source: Source, tool: Tool, write: Write, closers: tuple[str, ...]) -> Reading[bool]:
    """Returns whether they were sound. If not, the rest goes out as it stands, up to one of `closers`."""
    try:
        yield from _copy_arguments(source, tool, write, closers)
    except Malformed:
        while (yield from source.copy_until(_TAG_START, write)) and not (yield from source.sees(*closers)):
            write(source.step())
        return False
    return True


def copy_only_arguments(source: Source, tool: Tool, write: Write) -> Reading[None]:
    """For a text that holds nothing else."""
    yield from source.take_space()
    if not (yield from source.peek()):
        write("" if source.cut else "{}")
        return
    yield from copy_arguments(source, tool, write, ())
    padding = yield from source.take_until(_NOT_PADDING)
    if (yield from source.peek()):
        write(padding)
        while (yield from source.copy_until(_TAG_START, write)):
            write(source.step())


def _copy_arguments(source: Source, tool: Tool, write: Write, closers: tuple[str, ...]) -> Reading[None]:
    reader = LooseJson(source, closers)

    def typed_value(key: str) -> Reading[None]:
        types, first = tool.types_of(key), (yield from source.peek())
        if first in QUOTES and types and "string" not in types:
            text = yield from reader.whole_string(write)
            write(as_other_type(text, types) or quoted(text))
        elif _SCALAR_START.match(first) and types - {"null"} == {"string"}:
            write(quoted((yield from reader.word())))
        else:
            yield from reader.value(write)

    first = yield from source.peek()
    if first == "{":
        yield from reader.object(write, typed_value)
    elif first in QUOTES:  # The arguments' JSON, inside a string.
        inner = Source(lambda inside: copy_only_arguments(inside, tool, write))
        try:
            yield from reader.characters(lambda piece: inner.feed(_unescaped(piece)))
        except Malformed:
            inner.end(cut=True)
            raise
        inner.end()
    elif (yield from source.take("null", "None", "[]")):
        write("{}")
    else:
        raise Malformed


def _unescaped(piece: str) -> str:
    return json.loads(f'"{piece}"').encode(errors="backslashreplace").decode()


def read_json_call(
    source: Source, tools: Mapping[str, Tool], calls: Calls, closers: tuple[str, ...], tagged: bool
) -> Reading[None]:
    """Raises `Malformed` only before the call has started.

    Arguments that come before the name have to wait for it. Without tags, only a tool that was offered,
    with its arguments, makes a call.
    """
    reader, tool = LooseJson(source, closers), None
    early_arguments, loose_members = None, list[str]()
    while (key := (yield from _next_key(source, reader))) is not None:
        first = yield from source.peek()
        if key in ("name", "function") and first in QUOTES and tool is None:
            tool = choose_tool((yield from reader.whole_string(_discard)), tools, tagged)
        elif key == "function" and first == "{":
            continue  # OpenAI's own shape, which holds the call one level down.
        elif key in _ARGUMENT_KEYS and tool and early_arguments is None:
            calls.start(tool.name)
            if (yield from copy_arguments(source, tool, calls.write, closers)):
                yield from _skip_members(source, reader)
            return
        elif key in _ARGUMENT_KEYS:
            early_arguments = yield from _whole_value(reader)
        elif key in ("type", "id") and not (tool and tool.takes(key)):
            yield from reader.value(_discard)
        elif tagged:
            loose_members.append(f"{quoted(key)}: {(yield from _whole_value(reader))}")
        else:
            raise Malformed
    if tool is None or (early_arguments is None and not tagged):
        raise Malformed
    calls.start(tool.name)
    again = Source(lambda inside: copy_only_arguments(inside, tool, calls.write))
    again.feed(early_arguments or "{" + ", ".join(loose_members) + "}")
    again.end()


def _next_key(source: Source, reader: LooseJson) -> Reading[str | None]:
    """None at the end of the object."""
    yield from source.take_space()
    if not (yield from source.take(",", "{")):
        if (yield from source.take("}")) or (yield from source.sees("</")) or (yield from source.is_done()):
            return None
        raise Malformed
    yield from source.take_until(_NOT_OPENING)  # Nemotron Nano v2's own instructions double the braces.
    if (yield from source.take("}")):
        return None
    return (yield from reader.key(_discard))


def _skip_members(source: Source, reader: LooseJson) -> Reading[None]:
    with suppress(Malformed):
        yield from source.take_space()
        while (yield from source.take(",")):
            yield from source.take_space()
            yield from reader.key(_discard)
            yield from reader.value(_discard)
            yield from source.take_space()


def _whole_value(reader: LooseJson) -> Reading[str]:
    pieces: list[str] = []
    yield from reader.value(pieces.append)
    return "".join(pieces)


def _discard(text: str) -> None:
    pass
