"""What stands between <tool_call> and </tool_call>: JSON, or Nemotron's function and parameter tags."""

import json
from collections.abc import Sequence
from typing import Any

from moray_coordinator.chat.conversation import Function, Message


def read_call(body: str, tools: Sequence[Function]) -> tuple[str, str] | None:
    """The function's name and its arguments as JSON, or None if `body` is no call."""
    body = body.strip()
    try:
        name, arguments = _read_tags(body, tools) if body.startswith("<function=") else _read_json(body)
        if not isinstance(name, str) or not name or not name.isprintable() or not isinstance(arguments, dict):
            return None
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    # An escape may have named half of a surrogate pair, which must stay an escape.
    return name, text.encode(errors="backslashreplace").decode()


def _read_json(body: str) -> tuple[Any, Any]:
    call = json.loads(body, strict=False)
    if not isinstance(call, dict):
        return None, None
    arguments = call.get("arguments", call.get("parameters")) or {}
    return call.get("name"), json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments


def _read_tags(body: str, tools: Sequence[Function]) -> tuple[Any, Any]:
    if not body.endswith("</function>"):
        return None, None
    name, _, inside = body.removeprefix("<function=").removesuffix("</function>").partition(">")
    schema: dict[str, Any] = next((tool["parameters"] for tool in tools if tool["name"] == name), {})
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    arguments = {}
    for parameter in inside.split("<parameter=")[1:]:
        key, _, value = parameter.partition(">")
        value = value.rsplit("</parameter>", 1)[0].removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(value, _types_of(properties.get(key), schema))
    return name, arguments


def _types_of(schema: Any, root: dict[str, Any], depth: int = 3) -> set[str]:
    """The JSON types that a schema names. None at all means any."""
    if not isinstance(schema, dict) or not depth:
        return set()
    named = schema.get("type")
    types = {each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)}
    values = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    if any(isinstance(value, str) for value in values):
        types.add("string")
    members = [
        each for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for each in schema[key]
    ]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        members.append(target)
    return types.union(*(_types_of(member, root, depth - 1) for member in members))


def _typed(text: str, types: set[str]) -> Any:
    """The template writes a value with Python's `str`, unless it is a list or an object."""
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    try:
        value = json.loads(spelled, strict=False, parse_constant=int)  # int refuses NaN and Infinity.
    except ValueError:
        return text
    if "string" not in types:
        return value
    kinds = {
        type(None): {"null"},
        bool: {"boolean"},
        int: {"integer", "number"},
        float: {"number"},
        list: {"array"},
        dict: {"object"},
    }
    return value if types & kinds.get(type(value), set()) else text


def spell_out_tools(messages: list[Message], tools: Sequence[Function]) -> list[Message]:
    """For a template that knows nothing of tools: describes them, and earlier calls, in plain messages."""
    spelled = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif calls := message.get("tool_calls"):
            blocks = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls]
            message = {"role": "assistant", "content": "\n".join([message["content"], *blocks]).lstrip()}
        spelled.append(message)
    if not tools:
        return spelled
    offer = (
        "These functions are available:\n" + "\n".join(map(_json, tools)) + "\n\nTo use one, write:\n"
        '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'
    )
    if spelled[0]["role"] == "system":
        offer = f"{spelled.pop(0)['content']}\n\n{offer}"
    return [{"role": "system", "content": offer}, *spelled]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
