"""The schema that a forced call is held to.

Clients send whatever Pydantic, Zod or an OpenAPI file gave them, and only a `strict` tool asks for all of it
to be enforced. Any other is enforced as far as llguidance can, and is never refused.
"""

import re
from enum import Enum, auto
from typing import Any

from moray_coordinator.chat.tools import JSON_TYPES, Tool, referred_to
from moray_coordinator.text.grammar import GrammarBuilder


class Rigour(Enum):
    """Each is tried if llguidance refuses the one before."""

    ALL_IT_KNOWS = auto()
    SHAPES = auto()  # Names, types and choices, without the rules that may contradict them.
    ANY_OBJECT = auto()


_ONE_SCHEMA = ("items", "additionalProperties")
_LIST_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SHAPE_KEYWORDS = {
    **dict.fromkeys(("properties", "items", "$defs", "definitions"), dict),
    **dict.fromkeys(("required", "enum", "anyOf", "oneOf"), list),
    **dict.fromkeys(("type", "const", "$ref", "nullable"), object),
}
_LOOKS_AROUND_OR_BACK = re.compile(r"\(\?<?[=!]|\\[1-9bB]")


def rigours_for(tools: list[Tool]) -> list[Rigour]:
    return [Rigour.ALL_IT_KNOWS] if all(tool.strict for tool in tools) else list(Rigour)


def arguments_grammar(builder: GrammarBuilder, tool: Tool, rigour: Rigour) -> str:
    if rigour == Rigour.ANY_OBJECT and not tool.strict:
        return builder.json({"type": "object"})
    given = tool.parameters or {"properties": {}}
    schema = _rewritten(given, given, None if tool.strict else rigour) | {"type": "object"}
    # Left open, the model invents arguments that the function does not take.
    if _names_all_arguments(schema):
        schema.setdefault("additionalProperties", False)
    return builder.json(schema, lenient=not tool.strict)


def _names_all_arguments(schema: dict[str, Any]) -> bool:
    names, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(names, dict) or not isinstance(required, list):
        return False
    has_more = any(keyword in schema for keyword in (*_LIST_OF_SCHEMAS, "$ref"))
    return not has_more and all(isinstance(name, str) and name in names for name in required)


def _rewritten(schema: Any, root: dict[str, Any], rigour: Rigour | None) -> Any:
    """With no `rigour`, nothing is left out."""
    if not isinstance(schema, dict):
        return schema if rigour is None or isinstance(schema, bool) else True
    kept = {}
    for keyword, value in schema.items():
        if rigour and not _can_enforce(keyword, value, root, rigour):
            continue
        if keyword in _ONE_SCHEMA:
            value = _rewritten(value, root, rigour)
        elif keyword in _LIST_OF_SCHEMAS and isinstance(value, list):
            value = [_rewritten(each, root, rigour) for each in value]
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            value = {name: _rewritten(each, root, rigour) for name, each in value.items()}
        kept[keyword] = value
    is_nullable = kept.pop("nullable", False) is True and schema is not root  # OpenAPI's word for it.
    return {"anyOf": [kept, {"type": "null"}]} if is_nullable else kept


def _can_enforce(keyword: str, value: Any, root: dict[str, Any], rigour: Rigour) -> bool:
    if rigour == Rigour.SHAPES and not isinstance(value, _SHAPE_KEYWORDS.get(keyword, ())):
        return False
    match keyword:
        case "type":
            return all(
                name in JSON_TYPES.values() for name in (value if isinstance(value, list) else [value])
            )
        case "$ref":
            return isinstance(value, str) and referred_to(value, root) is not None
        case "pattern":
            return isinstance(value, str) and not _LOOKS_AROUND_OR_BACK.search(value)
        case "required":
            return isinstance(value, list)
    return True
