"""The grammar of a forced call, on schemas as clients send them."""

import asyncio
import json
from pathlib import Path

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from moray_coordinator.chat.conversation import Chat, check_chat
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.generation.grammar import GrammarWriter
from tests.chat.models import QUESTION, function, model

WRITER = GrammarWriter()


class Search(pydantic.BaseModel):
    tags: set[str]
    folder: Path


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def allows(subject, tools, reply):
    chat = check_chat(Chat([QUESTION], tools=tools, tool_choice="required"))
    grammar = asyncio.run(WRITER.write("tools", None, subject.dialect, chat, subject.dialect.encode(chat)))
    matcher = LLMatcher(LLTokenizer(subject.tokenizer.definition, eos_token=subject.end_tokens[0]), grammar)
    return matcher.consume_tokens(subject.encode(reply)) and matcher.is_accepting()


def allows_arguments(parameters, arguments, **function_fields):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, **function_fields}}
    reply = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"
    return allows(model("qwen2_5"), [tool], reply)


@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        (Search.model_json_schema(), {"tags": ["a"], "folder": "/b"}, {"tags": [1], "folder": "/b"}),
        (holding({"oneOf": [{"type": "integer"}, {"type": "number"}]}), {"a": 0.5}, {"a": "b"}),
        (holding({"type": "object", "propertyNames": {"pattern": "^b"}}), {"a": {"b": 1}}, {"a": 1}),
        (holding({"type": "string", "nullable": True}), {"a": None}, {"a": 1}),
        (holding({"type": "string", "pattern": "^(?!-)b"}), {"a": "b"}, {"a": 1}),
        (holding({"type": "integer", "minimum": 2, "maximum": 1}), {"a": 1}, {"a": "b"}),
        (holding({"type": "str"}), {"a": "b"}, {}),
        (holding({"$ref": "https://example.invalid/a.json"}), {"a": 1}, {}),
        (holding({"type": "integer"}), {"a": 1}, {"a": 1, "b": 1}),
        (
            holding({"type": "integer"})
            | {"allOf": [{"properties": {"b": {"const": 2}}, "required": ["b"]}]},
            {"a": 1, "b": 2},
            {"a": 1},
        ),
    ],
)
def test_an_ordinary_schema_is_enforced_as_far_as_it_can_be(parameters, good, bad):
    assert allows_arguments(parameters, good)
    assert not allows_arguments(parameters, bad)


def test_a_strict_schema_is_enforced_whole_or_refused():
    with pytest.raises(InvalidRequest, match="uniqueItems"):
        allows_arguments(Search.model_json_schema(), {}, strict=True)


@pytest.mark.parametrize(
    ("name", "parser", "reply"),
    [
        ("llama3_1", "auto", '{"name": "f", "parameters": {"a": 1}}'),
        ("qwen2_5", "nemotron_json", '<TOOLCALL>[{"name": "f", "arguments": {"a": 1}}]</TOOLCALL>'),
        ("qwen3_6", "auto", 'Hm.</think><tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'),
        ("gptoss", "auto", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'),
    ],
)
def test_each_format_reads_what_its_grammar_allows(name, parser, reply):
    subject, tools = model(name, tool_parser=parser), [function("f", a={"type": "integer"})]
    assert allows(subject, tools, reply)
    assert not allows(subject, tools, reply.replace("1", '"1"'))
    assert subject.says(reply, tools=tools, constrained=True).calls == [("f", {"a": 1})]
