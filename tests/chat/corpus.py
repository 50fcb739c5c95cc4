"""Seeded conversations with tools. Each text holds a word that is nowhere else, such as `w12w`."""

import itertools
import random

from tests.chat.models import call

SCRAPS = (
    *("a", "Oslo", "two words", " ", "\n", "\n\n", "\t", "\r\n", '"', "'", "\\", "\\n", "\\u00e9", "`"),
    *("{", "}", "[", "]", ",", ":", "<", ">", "</", "&amp;", "<b>", "</b>", "{{ x }}", "{% if %}", "%s"),
    *("7", "-1.5", "true", "None", "null", '{"name": "f"}', "é", "日本語", "שלום", "😀", "\u2028", "\x7f"),
)


class Corpus:
    def __init__(self, seed, markup=()):
        self.rng = random.Random(seed)
        self._scraps = (*SCRAPS, *markup, *markup)
        self._numbers = itertools.count()

    def chance(self, probability):
        return self.rng.random() < probability

    def word(self):
        return f"w{next(self._numbers)}w"

    def string(self):
        return "".join(self.rng.choices(self._scraps, k=self.rng.randint(0, 5)))

    def text(self):
        return f"{self.string()}{self.word()}{self.string()}"

    def schema(self, depth=2):
        kinds = ["string", "string", "integer", "number", "boolean", "enum", "integers", "nullable"]
        match self.rng.choice(kinds + ["array", "object", "oneOf", "anyOf"] * bool(depth)):
            case "enum":
                schema = {"type": "string", "enum": [self.word(), self.word()]}
            case "integers":
                schema = {"type": "integer", "enum": [1, 2]}
            case "nullable":
                schema = self.rng.choice(
                    [{"type": ["integer", "null"]}, {"type": "number", "nullable": True}]
                )
            case "array":
                schema = {"type": "array", "items": self.schema(depth - 1)}
            case "object":
                schema = self.object_schema(depth - 1)
            case "oneOf" | "anyOf" as keyword:
                schema = {
                    keyword: [self.object_schema(depth - 1), {"type": "integer", "description": "A count"}]
                }
            case name:
                schema = {"type": name}
        remarks = {
            "description": self.text,
            "title": self.word,
            "default": lambda: None if self.chance(0.2) else self.value(schema),
            "examples": lambda: [self.word(), 1],
        }
        return schema | {name: make() for name, make in remarks.items() if self.chance(0.25)}

    def object_schema(self, depth=2):
        properties = {self.word(): self.schema(depth) for _ in range(self.rng.randint(0, 3))}
        required = [name for name in properties if self.chance(0.6)]
        return {"type": "object", "properties": properties, "required": required}

    def value(self, schema):
        rng, kind = self.rng, schema.get("type")
        if variants := schema.get("oneOf") or schema.get("anyOf"):
            return self.value(rng.choice(variants))
        if "enum" in schema:
            return rng.choice(schema["enum"])
        match "null" if schema.get("nullable") and self.chance(0.5) else kind:
            case list():
                return self.value({"type": rng.choice(kind)})
            case "object":
                names = [
                    name for name in schema["properties"] if name in schema["required"] or self.chance(0.7)
                ]
                return {name: self.value(schema["properties"][name]) for name in names}
            case "array":
                return [self.value(schema["items"]) for _ in range(rng.randint(0, 2))]
            case "string":
                return self.string()
            case "integer":
                return rng.choice([0, -7, 42, 2**62 + 1])
            case "number":
                return rng.choice([3, -0.5, 1e-9, 1e-5, 2.0])
            case "boolean":
                return self.chance(0.5)
        return None

    def tools(self):
        return [
            {
                "type": "function",
                "function": {
                    "name": self.word(),
                    "description": self.text(),
                    "parameters": self.object_schema(),
                },
            }
            for _ in range(self.rng.randint(1, 3))
        ]

    def calls(self, tools, most):
        chosen = [self.rng.choice(tools)["function"] for _ in range(self.rng.randint(1, most))]
        return [call(self.word(), tool["name"], self.value(tool["parameters"])) for tool in chosen]

    def conversation(self):
        """Messages and tools. It ends where the assistant is to speak."""
        rng, tools = self.rng, self.tools() if self.chance(0.85) else []
        roles = rng.choice([(), ("system",), ("system",), ("developer",), ("system", "developer")])
        messages = [self._says(role) for role in roles]
        for turn in range(rng.randint(1, 3)):
            if turn:
                messages.append(self._says("assistant") | self._reasoning())
            if turn and self.chance(0.2):
                messages.append(self._says(rng.choice(["system", "developer"])))
            messages.append(self._says("user"))
            while tools and self.chance(0.5):
                calls = self.calls(tools, most=2)
                speech = self._says("assistant") if self.chance(0.3) else {"role": "assistant", "content": ""}
                messages.append(speech | self._reasoning() | {"tool_calls": calls})
                messages += [self._says("tool") | {"tool_call_id": each["id"]} for each in calls]
        return messages, tools

    def _says(self, role):
        return {"role": role, "content": self.text()}

    def _reasoning(self):
        return {"reasoning_content": self.text()} if self.chance(0.5) else {}
