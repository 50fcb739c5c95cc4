"""Checks a chat, and puts its messages and tools in the shape that templates read."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moray_coordinator.errors import InvalidRequest
from moray_coordinator.text.json_values import checked_json, parse_json

MAX_MESSAGES = 16384
MAX_TOOLS = 1024
MAX_TOOLS_BYTES = 2 * 2**20
MAX_TEMPLATE_ARGUMENTS_BYTES = 2**20
ROLES = ("system", "developer", "user", "assistant", "tool")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")

Message = dict[str, Any]
Function = dict[str, Any]

# Templates and grammars splice a name into their markup, so it cannot be free text.
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_TEXT_PARTS = ("text", "input_text", "output_text")
_RESERVED_ARGUMENTS = (
    "messages",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)


class NamedTool(NamedTuple):
    name: str


@dataclass(frozen=True)
class Chat:
    """Messages and tools are in the shape of OpenAI's chat completions."""

    messages: Sequence[dict[str, Any]]
    tools: Sequence[dict[str, Any]] = ()
    tool_choice: str | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Function]  # Those that the prompt describes.
    callable_tools: list[Function]  # Those that a grammar allows.
    must_call: bool
    parallel_calls: bool
    reasoning_effort: str | None
    template_arguments: dict[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool


def check_chat(chat: Chat) -> Conversation:
    for name in ("parallel_tool_calls", "add_generation_prompt", "continue_final_message"):
        if not isinstance(getattr(chat, name), bool):
            raise InvalidRequest(name, "must be true or false")
    arguments = _template_arguments(chat.chat_template_kwargs)
    effort = arguments.pop("reasoning_effort", None)
    effort = effort if chat.reasoning_effort is None else chat.reasoning_effort
    if effort not in (None, *EFFORTS):
        raise InvalidRequest("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
    given = _list("messages", chat.messages, 1, MAX_MESSAGES)
    messages = [_message(f"messages[{index}]", message) for index, message in enumerate(given)]
    if chat.continue_final_message and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
        raise InvalidRequest("continue_final_message", "needs the assistant's text as the last message")
    tools = _tools(chat.tools)
    callable_tools = _chosen_tools(tools, chat.tool_choice)
    return Conversation(
        messages=messages,
        tools=tools if callable_tools else [],
        callable_tools=callable_tools,
        must_call=chat.tool_choice not in ("auto", "none"),
        parallel_calls=chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool),
        reasoning_effort=effort,
        template_arguments=arguments,
        add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
        continue_final_message=chat.continue_final_message,
    )


def _list(field: str, value: Any, least: int, most: int) -> Sequence[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str) or not least <= len(value) <= most:
        raise InvalidRequest(field, f"must be a list of {least} to {most} items")
    return value


def _template_arguments(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InvalidRequest("chat_template_kwargs", "must be an object")
    for name in _RESERVED_ARGUMENTS:
        if name in given:
            raise InvalidRequest("chat_template_kwargs", f"cannot set {name}")
    checked_json("chat_template_kwargs", given, MAX_TEMPLATE_ARGUMENTS_BYTES)
    return dict(given)


def _message(field: str, given: Any) -> Message:
    # Templates splice the role into their markup, so it cannot be free text.
    if not isinstance(given, dict) or given.get("role") not in ROLES:
        raise InvalidRequest(f"{field}.role", f"must be one of {', '.join(ROLES)}")
    for name in ("function_call", "audio"):
        if given.get(name) is not None:
            raise InvalidRequest(f"{field}.{name}", "is not supported")
    from_assistant, content = given["role"] == "assistant", given.get("content")
    content = "" if content is None and from_assistant else content
    message: Message = {"role": given["role"], "content": joined_text(f"{field}.content", content)}
    for name in ("name", "tool_call_id"):
        if given.get(name):
            message[name] = _text(f"{field}.{name}", given[name])
    if from_assistant and (reasoning := given.get("reasoning") or given.get("reasoning_content")):
        message["reasoning"] = message["reasoning_content"] = _text(f"{field}.reasoning", reasoning)
    if from_assistant and given.get("tool_calls"):
        calls = _list(f"{field}.tool_calls", given["tool_calls"], 1, MAX_TOOLS)
        message["tool_calls"] = [_call(f"{field}.tool_calls[{at}]", call) for at, call in enumerate(calls)]
    return message


def joined_text(field: str, content: Any, *other_types: str) -> str:
    """Content is text, or a list of parts."""
    if not isinstance(content, list):
        return _text(field, content)
    for part in content:
        if not isinstance(part, dict) or part.get("type") not in (*_TEXT_PARTS, *other_types):
            raise InvalidRequest(field, "may hold only parts of type text")
    return "\n".join(_text(field, part.get("text")) for part in content)


def _text(field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(field, "must be text")
    return value


def _call(field: str, given: Any) -> dict[str, Any]:
    function = _function(field, given)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(f"{field}.function.arguments", arguments)
    if not isinstance(arguments, dict):
        raise InvalidRequest(f"{field}.function.arguments", "must be a JSON object")
    return {
        "id": _text(f"{field}.id", given.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _function(field: str, given: Any) -> Function:
    if not isinstance(given, dict) or given.get("type", "function") != "function":
        raise InvalidRequest(f"{field}.type", "must be function")
    function = given.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
        raise InvalidRequest(f"{field}.function.name", "must be 1 to 128 letters, digits and _ . : / -")
    return given["function"]


def _tools(given: Any) -> list[Function]:
    tools: dict[str, Function] = {}
    for index, tool in enumerate(_list("tools", given, 0, MAX_TOOLS)):
        field = f"tools[{index}]"
        function = _function(field, tool)
        name, parameters = (
            function["name"],
            function.get("parameters") or {"type": "object", "properties": {}},
        )
        if name in tools:
            raise InvalidRequest(f"{field}.function.name", f"repeats {name}")
        if not isinstance(parameters, dict):
            raise InvalidRequest(f"{field}.function.parameters", "must be a JSON schema")
        description = _text(f"{field}.function.description", function.get("description") or "")
        tools[name] = {"name": name, "description": description, "parameters": parameters}
    checked_json("tools", tools, MAX_TOOLS_BYTES)
    return list(tools.values())


def _chosen_tools(tools: list[Function], choice: Any) -> list[Function]:
    if isinstance(choice, NamedTool):
        if named := [tool for tool in tools if tool["name"] == choice.name]:
            return named
        raise InvalidRequest("tool_choice", f"names {choice.name!r:.140}, which is not among the tools")
    if choice not in ("auto", "none", "required"):
        raise InvalidRequest("tool_choice", "must be auto, none, required or one function")
    if choice == "required" and not tools:
        raise InvalidRequest("tool_choice", "is required, but there are no tools")
    return [] if choice == "none" else tools
