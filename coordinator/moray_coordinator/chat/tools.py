"""A function that the client offers, and what its schema says about its arguments."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

# Templates and grammars splice an offered name into their markup, so it cannot be free text.
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
FUNCTIONS = "functions."

_MOST_BRANCHES = 64  # Types are looked up on the event loop, and a schema may be a maze of references.
JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    strict: bool = False
    is_withheld: bool = False  # The client has it, but `allowed_tools` leaves it out.

    def takes(self, key: str) -> bool:
        return bool(self._schemas_of(key))

    def types_of(self, key: str) -> set[str]:
        """The JSON types that an argument may have. None at all means any."""
        types: set[str] = set()
        for schema in self._branches(self._schemas_of(key)):
            named, values = schema.get("type"), _items(schema.get("enum"))
            types.update(each for each in _items(named) or [named] if isinstance(each, str))
            values += [schema["const"]] if "const" in schema else []
            types.update(JSON_TYPES[type(value)] for value in values)
            if types and schema.get("nullable") is True:
                types.add("null")
        return types & set(JSON_TYPES.values())

    def _schemas_of(self, key: str) -> list[Any]:
        groups = [schema.get("properties") for schema in self._branches([self.parameters])]
        return [group[key] for group in groups if isinstance(group, dict) and key in group]

    def _branches(self, schemas: list[Any]) -> Iterator[dict[str, Any]]:
        """These schemas, and those that they combine or refer to."""
        found = list(schemas)
        for schema in islice(found, _MOST_BRANCHES):  # The list grows as it is read.
            if isinstance(schema, dict):
                yield schema
                for keyword in ("anyOf", "oneOf", "allOf"):
                    found += _items(schema.get(keyword))
                if isinstance(reference := schema.get("$ref"), str):
                    found.append(referred_to(reference, self.parameters))


def referred_to(reference: str, root: dict[str, Any]) -> Any:
    """None for a reference that leads nowhere in `root`."""
    start, *steps = reference[:1024].split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def offered_name(written: str, offered: Container[str]) -> str | None:
    """The tool that the model meant, allowing for quotes, a namespace or stray punctuation."""
    name = match[0] if (match := TOOL_NAME.search(written)) else ""
    if any(map(str.isalnum, written.replace(name, "", 1))):
        return None
    guesses = (name, name.removeprefix(FUNCTIONS), name.removeprefix(FUNCTIONS).rstrip(".:"))
    return next((guess for guess in guesses if guess in offered), None)


def _items(value: Any) -> list[Any]:
    return value[:_MOST_BRANCHES] if isinstance(value, list) else []
