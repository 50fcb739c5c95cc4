"""Writes a request's constraint as one llguidance grammar, which spans the reply from its first token.

A replica can therefore rebuild its state from the tokens alone, and need know nothing of reasoning.
"""

import json
from typing import Any, Literal, NamedTuple

from moray_coordinator.errors import InvalidRequest
from moray_coordinator.text.json_values import checked_json

MAX_CONSTRAINT_BYTES = 2**20
ANY_OBJECT = {"type": "object"}

# Given free white space, a model can fill the whole context with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Constraint(NamedTuple):
    """What the answer must look like."""

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    value: Any
    field: str  # Where the client gave it, for errors.


class GrammarBuilder:
    """Each method returns an expression in llguidance's Lark syntax."""

    ANY_TEXT = "ANY_TEXT"

    def __init__(self) -> None:
        self._rules = [f"{self.ANY_TEXT}: /(?s:.*)/"]
        self._parts: list[dict[str, Any]] = []

    @staticmethod
    def literal(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def rule(self, expression: str, shortest: bool = False) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if shortest else ''}: {expression}")
        return name

    def json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        """`lenient` passes over keywords that cannot be enforced."""
        return self._part(json_schema=schema | {"x-guidance": _JSON_STYLE | {"lenient": lenient}})

    def constraint(self, constraint: Constraint) -> str:
        kind, value, field = constraint
        checked_json(field, value, MAX_CONSTRAINT_BYTES)
        if kind == "json_schema":
            if not isinstance(value, dict):
                raise InvalidRequest(field, "must be a JSON schema")
            return self.json(value)
        if kind == "choice":
            if not isinstance(value, list) or not value or not all(isinstance(each, str) for each in value):
                raise InvalidRequest(field, "must be a list of one or more strings")
            return self._part(lark_grammar="start: CHOICE\nCHOICE: " + " | ".join(map(self.literal, value)))
        if not isinstance(value, str):
            raise InvalidRequest(field, "must be text")
        return self._part(regex=value) if kind == "regex" else self._part(lark_or_gbnf=value)

    def draft(self, expression: str) -> str:
        """For `grammar_check` to finish."""
        frame = {"lark_grammar": "\n".join([f"start: {expression}", *self._rules])}
        return json.dumps({"grammars": [frame, *self._parts]}, ensure_ascii=False)

    def _part(self, **definition: Any) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, **definition})
        return f"@{name}"
