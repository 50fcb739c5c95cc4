"""What a chat template can write. Most drop the rest without a word, so each point is tried, once."""

from dataclasses import dataclass
from typing import Any

from moray_coordinator.chat.conversation import EFFORTS, Message
from moray_coordinator.text.template import ChatTemplate

NO_THINK = "/no_think"


@dataclass(frozen=True)
class Habits:
    first_system: bool
    later_systems: bool
    tools: bool
    bare_tools: bool  # Those with no description or parameters.
    calls: bool
    results: bool
    several_calls: bool
    text_beside_calls: bool
    call_before_any_user: bool
    call_as_last_message: bool
    efforts: tuple[str, ...]
    obeys_no_think: bool  # In a user's text, where other templates have `enable_thinking`.


def learn_habits(template: ChatTemplate) -> Habits:
    """Each probe holds made-up words, which must all reach the prompt."""
    system, late, user = _says("system", "Qsys"), _says("system", "Qlate"), _says("user", "Quser")
    answer, result = _says("assistant", "Qanswer"), _says("tool", "Qresult") | {"tool_call_id": "Qone00000"}
    call = _says("assistant", "") | {"tool_calls": [_call("Qone")]}
    calls = call | {"tool_calls": [_call("Qone"), _call("Qtwo")]}
    talks = call | {"content": "Qtalk", "thinking": "Hm"}
    schema = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
    tools = [{"type": "function", "function": {"name": "Qtool", "description": "B", "parameters": schema}}]

    def shows(words: str, *messages: Message, **variables: Any) -> bool:
        prompt = template.try_out(messages, **variables)
        return all(word in prompt for word in words.split())

    plain = template.try_out([user])
    silenced = template.try_out([_says("user", f"Quser{NO_THINK}")])
    return Habits(
        first_system=shows("Qsys", system, user),
        later_systems=shows("Qlate", system, user, answer, late, user),
        tools=shows("Qtool", user, tools=tools),
        bare_tools=shows("Qtool", user, tools=[{"type": "function", "function": {"name": "Qtool"}}]),
        calls=shows("Qonevalue", user, call, result, tools=tools),
        results=shows("Qresult", user, call, result, tools=tools),
        several_calls=shows("Qonevalue Qtwovalue", user, calls, result, result, tools=tools),
        text_beside_calls=shows("Qtalk", user, talks, result, tools=tools),
        call_before_any_user=shows("Qonevalue", call, result, user, tools=tools),
        call_as_last_message=shows("Qonevalue", user, call, tools=tools),
        efforts=tuple(effort for effort in EFFORTS if shows("Quser", user, reasoning_effort=effort)),
        obeys_no_think=NO_THINK not in silenced and silenced != plain,
    )


def _says(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _call(name: str) -> dict[str, Any]:
    function = {"name": name, "arguments": {"a": f"{name}value"}}
    return {"id": f"{name}00000", "type": "function", "function": function}
