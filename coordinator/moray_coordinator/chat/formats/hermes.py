"""Granite 4, Falcon-H1, Qwen3, and any model whose template teaches no format:

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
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
from moray_coordinator.chat.reading.function_calls import CALL, END_CALL
from moray_coordinator.text.grammar import GrammarBuilder
from moray_coordinator.text.markup import own


def write(calls: Sequence[Function]) -> str:
    return "\n".join(f"{own(CALL)}\n{to_json(call)}\n{own(END_CALL)}" for call in calls)


def grammar(builder: GrammarBuilder, tag: Tag, arguments: Arguments, several: bool) -> str:
    call = builder.rule(rf'{tag(CALL)} "\n" {json_call_grammar(builder, arguments)} "\n" {tag(END_CALL)}')
    return rf'{call} ("\n" {call})*' if several else call


FORMAT = CallFormat("JSON in tool tags", ("hermes", "granite4", "qwen3_json"), CALL, Syntax(), write, grammar)
