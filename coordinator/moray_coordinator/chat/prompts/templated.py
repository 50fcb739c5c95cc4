"""Prompts that a chat template writes. What it would drop is first put in a shape that it keeps."""

import json
import re
import secrets
from typing import Any

from moray_coordinator.chat.conversation import Conversation, Message
from moray_coordinator.chat.formats.call_format import CallFormat
from moray_coordinator.chat.prompts import history
from moray_coordinator.chat.prompts.habits import NO_THINK, learn_habits
from moray_coordinator.chat.reading.tags import END_THINK, THINK
from moray_coordinator.chat.tools import Tool
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.text.markup import disguised, own
from moray_coordinator.text.template import ChatTemplate

_CUT = secrets.token_hex(16)  # Marks where a message that is to be continued ends.

# Nemotron's templates have a switch for less reasoning, and no `reasoning_effort`.
_EFFORT_SWITCHES = {"low_effort": ("minimal", "low"), "medium_effort": ("minimal", "low", "medium")}
_FALSE_SWITCH = re.compile(r"/(?:no_)?think(?=[\w/>]|[.-]\w)|(?<=\w)/think")


class TemplatedPrompts:
    def __init__(self, template: ChatTemplate, call_format: CallFormat) -> None:
        self.markup = template.markup
        self._template = template
        self._format = call_format
        self._habits = learn_habits(template)

    def render(self, conversation: Conversation) -> str:
        variables = self._variables(conversation)
        messages = self._with_instructions(self._with_calls(conversation))
        if self._template.mentions(END_THINK):
            messages = list(map(_without_false_thoughts, messages))
        if self._habits.obeys_no_think:
            messages = list(map(_without_false_switches, messages))
            if variables.get("enable_thinking") is False or _continues_answer(conversation):
                messages = _with_no_think(messages)
        if not conversation.continue_final_message:
            return self._template.render(messages, variables)
        *earlier, last = messages
        endings = [last | {"content": last["content"] + _CUT}]
        if conversation.continues_thought:
            thought = last["reasoning"] + _CUT
            # A template that writes no reasoning field takes the thought as content.
            endings = [
                last | {"reasoning": thought, "reasoning_content": thought},
                last | {"content": thought},
            ]
        for ending in endings:
            text, cut, _ = self._template.render([*earlier, ending], variables).partition(_CUT)
            if cut:
                return text
        raise InvalidRequest("continue_final_message", "cannot be used: the template drops that message")

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if conversation.tools and self._habits.tools:
            variables["tools"] = [
                {"type": "function", "function": _described(tool, self._habits.bare_tools)}
                for tool in conversation.tools
            ]
        if effort := conversation.nearest_effort(self._habits.efforts):
            variables["reasoning_effort"] = effort
        if conversation.reasoning_effort == "none":
            variables["enable_thinking"] = False
        variables |= {
            switch: True
            for switch, efforts in _EFFORT_SWITCHES.items()
            if conversation.reasoning_effort in efforts
        }
        variables |= conversation.template_arguments
        return variables | {"add_generation_prompt": conversation.add_generation_prompt}

    def _with_calls(self, conversation: Conversation) -> list[Message]:
        habits, messages = self._habits, history.results_in_order(conversation.messages)
        if not habits.calls:
            messages = list(map(self._call_as_text, messages))
        else:
            if "tool_calls" in messages[-1] and not habits.call_as_last_message:
                raise InvalidRequest("messages", "cannot end with a call: the chat template would drop it")
            if not habits.several_calls:
                messages = history.one_call_a_turn(messages)
            if not habits.text_beside_calls:
                messages = history.text_before_calls(messages)
            # The name that Harmony's templates have for it.
            messages = [
                each | {"thinking": each["reasoning"]} if "reasoning" in each else each for each in messages
            ]
        if not (habits.tools and habits.results):
            messages = list(map(_result_as_text, messages))
        if conversation.tools and not habits.tools:
            instructions, rest = history.split_instructions(messages)
            offer = "\n\n".join(filter(None, [instructions, self._offer(conversation.tools)]))
            return [{"role": "system", "content": offer}, *rest]
        if conversation.tools and habits.calls and not habits.call_before_any_user:
            # Llama's template puts the tools in the first message after the system's, as if it were a user's.
            rest = history.split_instructions(messages)[1]
            if not rest or rest[0]["role"] != "user":
                return [*messages[: len(messages) - len(rest)], {"role": "user", "content": ""}, *rest]
        return messages

    def _with_instructions(self, messages: list[Message]) -> list[Message]:
        if self._habits.later_systems:
            if self._template.mentions("developer"):
                return messages
            return _instructions_as("system", messages)
        # A late one stays where it is. Moved to the front, it would undo the prefix cache.
        instructions, rest = history.split_instructions(messages)
        role = "system" if self._habits.first_system else "user"
        first = [] if instructions is None else [{"role": role, "content": instructions}]
        return first + _instructions_as("user", rest)

    def _call_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = self._format.write([call["function"] for call in message["tool_calls"]])
        content = "\n".join(filter(None, [message["content"], calls]))
        return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": content}

    def _offer(self, tools: list[Tool]) -> str:
        listed = "\n".join(json.dumps(_described(tool, False), ensure_ascii=False) for tool in tools)
        example = self._format.write([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
        return f"These functions are available:\n{listed}\n\nTo use one, write:\n{example}"


def _described(tool: Tool, may_be_bare: bool) -> dict[str, Any]:
    given = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    if may_be_bare:
        return {name: value for name, value in given.items() if value}
    return given | {"parameters": tool.parameters or {"type": "object", "properties": {}}}


def _result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    lines = own("<tool_response>"), message["content"], own("</tool_response>")
    return {"role": "user", "content": "\n".join(lines)}


def _instructions_as(role: str, messages: list[Message]) -> list[Message]:
    return [each | {"role": role} if each["role"] in history.INSTRUCTION_ROLES else each for each in messages]


def _without_false_thoughts(message: Message) -> Message:
    """The template would take an answer that mentions a think tag for reasoning, and drop it."""
    if message["role"] != "assistant":
        return message
    start = _length_of_thought(message)
    answer = message["content"][start:]
    for tag in (THINK, END_THINK):
        answer = answer.replace(tag, disguised(tag))
    return message | {"content": message["content"][:start] + answer}


def _length_of_thought(message: Message) -> int:
    """Some clients keep a thought in the content. Its opening tag may have been the prompt's."""
    if "reasoning" in message:
        return 0
    thought, closing, answer = message["content"].partition(END_THINK)
    ends_a_line = closing and (thought.endswith("\n") or answer.startswith("\n"))
    is_thought = thought.lstrip().startswith(THINK) or (ends_a_line and THINK not in thought)
    return len(thought + closing) if is_thought else 0


def _continues_answer(conversation: Conversation) -> bool:
    """With thinking on, Nano v2's template would write the answer's start inside a thought."""
    last = conversation.messages[-1]
    return conversation.continue_final_message and bool(last["content"]) and not _length_of_thought(last)


def _without_false_switches(message: Message) -> Message:
    """The template would cut its switch out of a path such as src/thinking.py."""
    if message["role"] not in ("user", "system"):
        return message
    return message | {"content": _FALSE_SWITCH.sub(lambda found: disguised(found[0]), message["content"])}


def _with_no_think(messages: list[Message]) -> list[Message]:
    """The template obeys the last such switch, and removes it from the text."""
    last = max((at for at, each in enumerate(messages) if each["role"] in ("user", "system")), default=-1)
    return [
        each | {"content": each["content"] + NO_THINK} if at == last else each
        for at, each in enumerate(messages)
    ]
