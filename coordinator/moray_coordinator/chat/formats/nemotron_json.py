"""Nemotron Nano v2:

<TOOLCALL>[{"name": "weather", "arguments": {"city": "Oslo"}}]</TOOLCALL>
"""

from collections.abc import Sequence

from moray_coordinator.chat.formats.call_format import (
    Arguments,
    CallFormat,
    Function,
    Tag,
    json_call_grammar,
    to_json,
)
from moray_coordinator.chat.reading.calls import Syntax
from moray_coordinator.text.grammar import GrammarBuilder
from moray_coordinator.text.markup import own

CALLS, END_CALLS = "<TOOLCALL>", "</TOOLCALL>"


def write(calls: Sequence[Function]) -> str:
    return own(CALLS) + to_json(list(calls)) + own(END_CALLS)


def grammar(builder: GrammarBuilder, tag: Tag, arguments: Arguments, several: bool) -> str:
    call = json_call_grammar(builder, arguments)
    calls = f'{call} (", " {call})*' if several else call
    return f'{tag(CALLS)} "[" {calls} "]" {tag(END_CALLS)}'


FORMAT = CallFormat("a list of calls", ("nemotron_json",), CALLS, Syntax(CALLS, END_CALLS), write, grammar)
