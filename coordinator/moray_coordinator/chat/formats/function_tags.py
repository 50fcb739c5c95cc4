"""Nemotron 3, Qwen3-Coder, and Qwen3.5 onwards:

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from collections.abc import Sequence

from moray_coordinator.chat.formats import hermes
from moray_coordinator.chat.formats.call_format import CallFormat, Function, to_json
from moray_coordinator.chat.reading.calls import Syntax
from moray_coordinator.chat.reading.function_calls import (
    CALL,
    END_CALL,
    END_FUNCTION,
    END_PARAMETER,
    FUNCTION,
)
from moray_coordinator.text.markup import own


def write(calls: Sequence[Function]) -> str:
    lines = []
    for call in calls:
        lines += [own(CALL), f"{FUNCTION}{call['name']}>"]
        for key, value in call["arguments"].items():
            lines += [
                f"<parameter={key}>",
                value if isinstance(value, str) else to_json(value),
                END_PARAMETER,
            ]
        lines += [END_FUNCTION, own(END_CALL)]
    return "\n".join(lines)


# A forced call is JSON in the same tags, since llguidance can hold only JSON to a schema.
FORMAT = CallFormat("function tags", ("qwen3_coder", "qwen3_xml"), FUNCTION, Syntax(), write, hermes.grammar)
