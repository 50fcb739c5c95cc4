"""What a format of tool calls consists of."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from moray_coordinator.chat.reading.calls import Syntax
from moray_coordinator.text.grammar import GrammarBuilder

Function = dict[str, Any]  # A call's name and arguments.
Arguments = dict[str, str]  # For each tool that may be called, the grammar of its arguments.
Tag = Callable[[str], str]  # The grammar of a tag, which may be a single token.


@dataclass(frozen=True)
class CallFormat:
    name: str
    parser_names: tuple[str, ...]  # Its names in vLLM's --tool-call-parser.
    sign: str  # What a template that teaches it contains.
    syntax: Syntax  # How it is read.
    write: Callable[[Sequence[Function]], str]  # For a template that cannot write calls itself.
    grammar: Callable[[GrammarBuilder, Tag, Arguments, bool], str]  # Of one call or, if true, several.


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def json_call_grammar(builder: GrammarBuilder, arguments: Arguments, key: str = "arguments") -> str:
    openings = {name: builder.literal(f'{{"name": "{name}", "{key}": ') for name in arguments}
    return builder.rule(f'({" | ".join(f"{openings[name]} {arguments[name]}" for name in arguments)}) "}}"')
