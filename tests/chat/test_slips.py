"""Calls that are plain to a reader, though the model did not write them quite as it was taught."""

import pytest

from moray_coordinator.chat.conversation import AllowedTools
from tests.chat.models import MODELS, QUESTION, function, model

TOOLS = [
    function("weather", city={"type": "string"}, days={"type": "integer"}),
    function("shell", command={"type": "string"}),
    function("clock"),
]
OSLO, CLOCK = ("weather", {"city": "Oslo"}), ("clock", {})
OSLO_2 = ("weather", {"city": "Oslo", "days": 2})
JSON_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
LLAMA_CALL = '{"name": "weather", "parameters": {"city": "Oslo"}}'
CITY = "<parameter=city>\nOslo\n</parameter>"
TAGGED_CALL = f"<tool_call>\n<function=weather>\n{CITY}\n</function>\n</tool_call>"
BODY = '<|message|>{"city": "Oslo"}<|call|>'


def gets(name, reply, **options):
    return model(name).says(reply, **{"tools": TOOLS} | options)[:3]


@pytest.mark.parametrize(
    ("body", "calls"),
    [
        (JSON_CALL, [OSLO]),
        ("{'arguments': {'city': 'Oslo', 'days': 2}, 'name': 'weather'}", [OSLO_2]),
        ('{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}', [OSLO]),
        ('{"name": "weather", "arguments": {"city": "Oslo", "days": "2"}}', [OSLO_2]),
        ('{"name": "weather", "arguments": {"city": 7}}', [("weather", {"city": "7"})]),
        ('{"name": "weather", "arguments": {city: "Oslo",}}', [OSLO]),
        ('{"name": "weather", "city": "Oslo"}', [OSLO]),
        ('{"name": "functions.weather", "parameters": {"city": "Oslo"}}', [OSLO]),
        (f'{{"type": "function", "function": {JSON_CALL}}}', [OSLO]),
        ('{"name": "weather", "arguments": {"city": -7}}', [("weather", {"city": "-7"})]),
        ('{"name": "shell", "arguments": {"command": true}}', [("shell", {"command": "true"})]),
        ('{"name": "clock", "arguments": []}', [CLOCK]),
        (f"```json\n{JSON_CALL}\n```", [OSLO]),
        (f"<tool_call>\n{JSON_CALL}", [OSLO]),
        (JSON_CALL[:-1], [OSLO]),
        (JSON_CALL + "}", [OSLO]),
        (f'[{JSON_CALL}, {{"name": "clock"}}]', [OSLO, CLOCK]),
        (f'{JSON_CALL}\n{{"name": "clock", "arguments": null}}', [OSLO, CLOCK]),
        ('{"name": "shell", "arguments": {"command": "a\nb \\d"}}', [("shell", {"command": "a\nb \\d"})]),
        (f"<function=weather>\n{CITY}\n</function>", [OSLO]),
        ('{"name": "nonesuch", "arguments": {}}', [("nonesuch", {})]),
    ],
)
def test_json_in_tags(body, calls):
    assert gets("qwen2_5", f"Wait.\n<tool_call>\n{body}\n</tool_call>") == ("Wait.", "", calls)
    assert gets("qwen2_5", f"<tool_call>{body}") == ("", "", calls)


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (LLAMA_CALL, "", [OSLO]),
        (f"<|python_tag|>{LLAMA_CALL}<|eom_id|>Invented", "", [OSLO]),
        (f'{LLAMA_CALL}; {{"name": "clock", "parameters": {{}}}}', "", [OSLO, CLOCK]),
        (f'{{"type": "function", {LLAMA_CALL[1:]}', "", [OSLO]),
        (f"Let me see. {LLAMA_CALL}", "Let me see.", [OSLO]),
        ('<function=weather>{"city": "Oslo"}</function>', "", [OSLO]),
        ('{"name": "Ada", "parameters": {}}', '{"name": "Ada", "parameters": {}}', []),
        ('[1] {"name": "weather"} {x}', '[1] {"name": "weather"} {x}', []),
    ],
)
def test_llama(reply, text, calls):
    assert gets("llama3_1", reply) == (text, "", calls)


@pytest.mark.parametrize("body", [f"[{JSON_CALL}]", JSON_CALL, f"[{{{JSON_CALL}}}]", f" [\n{JSON_CALL}"])
def test_nemotron_nano_v2s_list(body):
    reader = model("qwen2_5", tool_parser="nemotron_json")
    assert reader.says(f"<TOOLCALL>{body}</TOOLCALL>", tools=TOOLS)[:3] == ("", "", [OSLO])


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        (f"<function=weather>\n{CITY}\n</function>", [OSLO]),
        (f"<function=weather>\n{CITY}\n</function>\n</tool_call>", [OSLO]),
        (f"<tool_call>\n<function=weather>\n{CITY}\n</tool_call>", [OSLO]),
        (f"<tool_call>\n<function=weather>\n{CITY}", [OSLO]),
        ("<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>", [OSLO]),
        (
            "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n<parameter=days>\n2\n</function>",
            [OSLO_2],
        ),
        ('<tool_call>\n<function="weather">\n<parameter name="city">Oslo</parameter>\n</function>', [OSLO]),
        (f"<tool_call>\n<function=weather>\n{CITY}\n</parameter>\n</function>\n</tool_call>", [OSLO]),
        (
            f"<tool_call>\n<function=weather>\n{CITY}\n</function>\n<function=clock>\n</function>",
            [OSLO, CLOCK],
        ),
        (f"<tool_call>\n{JSON_CALL}\n</tool_call>", [OSLO]),
        (
            "<tool_call>\n<function=weather>\n<parameter=city>\nOslo</parameter></function></tool_call>",
            [OSLO],
        ),
    ],
)
def test_function_tags(reply, calls):
    assert gets("nemotron_3_nano", f"Hm.</think>\n{reply}") == ("", "Hm.", calls)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "grep '<parameter=x>' log", "grep '<parameter=x>' log"),
        ({"type": "string"}, "<parameter=x>\n</parameter> b", "<parameter=x>\n</parameter> b"),
        ({"type": "string"}, "a = '</parameter></function>'", "a = '</parameter></function>'"),
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}\n', '{"a": 1}\n'),
        ({"type": "string"}, "  indented ", "  indented "),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, '[1, "é"]', [1, "é"]),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({}, "7", 7),
    ],
)
def test_a_parameter_gets_its_schemas_type(schema, written, value):
    tool = function("f", a=schema)
    tool["function"]["parameters"]["$defs"] = {"code": {"enum": ["7"]}}
    reply = f"</think><tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>"
    assert repr(gets("nemotron_3_nano", reply, tools=[tool])) == repr(("", "", [("f", {"a": value})]))


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=weather",
        "<|channel|>commentary to=functions.weather<|channel|>commentary",
        "<|channel|>commentary to=functions.weatherjson",
        "<|channel|>commentary to=functions.weather?",
        "<|channel|>analysis to=functions.weather code",
        "<|channel|>commentary <|constrain|>functions.weather",
        "to=functions.weather",
    ],
)
def test_harmony_headers(header):
    assert gets("gptoss", header + BODY) == ("", "", [OSLO])


@pytest.mark.parametrize(
    ("reply", "text", "reasoning"),
    [
        ("<|channel|>commentary to=assistant<|channel|>analysis<|message|>x", "", "x"),
        ("<|channel|>analysis<|message|>x<|end|>final", "final", "x"),
        ("<|channel|>final<|message|>x<|end|><|end|>", "x", ""),
        ("<|channel|>analysis<|message|>x<|end|><|start|>assistant<|channel|>final", "", "x"),
        ("<|channel|>analysis<|message|>x<|channel|>final<|message|>{}", "{}", "x"),
        ("<|channel|>final Yes.", "Yes.", ""),
        ("<|channel|>analysis to=python code<|message|>1 + 1<|call|>", "", "1 + 1"),
        ("x", "x", ""),
    ],
)
def test_harmony_that_holds_no_call(reply, text, reasoning):
    assert gets("gptoss", reply) == (text, reasoning, [])


def test_a_call_in_the_reasoning_counts_only_if_nothing_follows_it():
    assert gets("qwen3_6", f"Hm.{TAGGED_CALL}") == ("", "Hm.", [OSLO])
    assert gets("qwen3_6", f"Hm.{TAGGED_CALL}</think>\n") == ("", "Hm.", [OSLO])
    assert gets("qwen3_6", f"Hm.{TAGGED_CALL}</think>No.") == ("No.", f"Hm.{TAGGED_CALL}", [])
    assert gets("qwen3_6", f"Hm.{TAGGED_CALL} No.") == ("", f"Hm.{TAGGED_CALL} No.", [])


@pytest.mark.parametrize("name", ["nemotron_3_nano", "qwen3_6", "qwen3_8", "qwen3", "nemotron-nano-v2"])
def test_a_thought_that_the_client_began_stays_reasoning(name):
    begun = [{"reasoning": "First,"}, {"content": "<think>\nFirst,"}]
    for message in begun[:1] if name.startswith("qwen") else begun:
        options = {"messages": [QUESTION, {"role": "assistant"} | message], "continue_final_message": True}
        assert model(name).prompt(**options).endswith("<think>\nFirst,")
        assert gets(name, " hm.</think>\nYes.", **options) == ("Yes.", " hm.", [])


@pytest.mark.parametrize("name", MODELS)
def test_an_answer_that_the_client_began_stays_the_answer(name):
    messages = [QUESTION, {"role": "assistant", "content": "Hel"}]
    assert gets(name, "lo", messages=messages, continue_final_message=True) == ("lo", "", [])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen2_5", f"<tool_call>{JSON_CALL}</tool_call>"),
        ("qwen3_6", f"</think>{TAGGED_CALL}"),
        ("qwen3_6", TAGGED_CALL),
        ("llama3_1", LLAMA_CALL),
        ("gptoss", f"<|channel|>commentary to=functions.weather{BODY}"),
    ],
)
def test_a_tool_that_allowed_tools_leaves_out_is_never_called(name, reply):
    assert gets(name, reply, tool_choice=AllowedTools(["weather"], "auto"))[2] == [OSLO]
    text, reasoning, calls = gets(name, reply, tool_choice=AllowedTools(["clock"], "auto"))
    assert not calls and "Oslo" in text + reasoning


def test_reasoning_never_reaches_the_answer():
    assert gets("qwen3_6", "<think>Hm.</think></think>\nYes.") == ("Yes.", "Hm.", [])
    assert gets("qwen3_6", "<think>Hm.</think>Yes.", reasoning_effort="none") == ("Yes.", "Hm.", [])
    options = {
        "messages": [QUESTION, {"role": "assistant", "reasoning": "First,"}],
        "continue_final_message": True,
    }
    assert gets("gptoss", " hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.", **options) == (
        "Yes.",
        " hm.",
        [],
    )
