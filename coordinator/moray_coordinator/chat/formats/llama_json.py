"""Llama 3. The call has no tags, and the <|python_tag|> that may come first has no text:

{"name": "weather", "parameters": {"city": "Oslo"}}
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


def write(calls: Sequence[Function]) -> str:
    return "; ".join(to_json({"name": call["name"], "parameters": call["arguments"]}) for call in calls)


def grammar(builder: GrammarBuilder, tag: Tag, arguments: Arguments, several: bool) -> str:
    """Always one call, which is all that the model was taught."""
    return json_call_grammar(builder, arguments, "parameters")


FORMAT = CallFormat(
    "bare JSON",
    ("llama3_json", "llama4_json"),
    '"parameters": dictionary of argument name',
    Syntax(needs_no_tags=True),
    write,
    grammar,
)
