"""gpt-oss's prompts against OpenAI's Harmony library."""

import tracemalloc
from datetime import date

import openai_harmony as harmony
import pytest
from openai_harmony import Author, DeveloperContent, Message, Role, SystemContent, ToolDescription

from moray_coordinator.errors import InvalidRequest
from tests.chat.corpus import Corpus
from tests.chat.models import QUESTION, call, function, model

INSTRUCTIONS = ("system", "developer")


@pytest.fixture(scope="module")
def library():
    return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


def from_assistant(channel, text):
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


def turns(messages):
    results = {each["tool_call_id"]: each["content"] for each in messages if each["role"] == "tool"}
    answers = [
        at for at, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each
    ]
    for at, message in enumerate(messages):
        role, content, calls = message["role"], message["content"], message.get("tool_calls", ())
        if role == "user":
            yield Message.from_role_and_content(Role.USER, content)
        elif role in INSTRUCTIONS:
            yield Message.from_role_and_content(Role.DEVELOPER, DeveloperContent(instructions=content))
        elif role == "assistant":
            if "reasoning_content" in message and at > max(answers, default=-1):
                yield from_assistant("analysis", message["reasoning_content"])
            if content:
                yield from_assistant("commentary" if calls else "final", content)
        for each in calls:
            name, arguments = f"functions.{each['function']['name']}", each["function"]["arguments"]
            yield from_assistant("commentary", arguments).with_recipient(name).with_content_type("json")
            result = Message.from_author_and_content(Author.new(Role.TOOL, name), results[each["id"]])
            yield result.with_channel("commentary").with_recipient("assistant")


def rendered(library, messages, tools, effort="medium"):
    system = SystemContent.new().with_conversation_start_date(str(date.today()))
    heading = [
        Message.from_role_and_content(
            Role.SYSTEM, system.with_reasoning_effort(harmony.ReasoningEffort(effort.title()))
        )
    ]
    opening = next(at for at, each in enumerate(messages) if each["role"] not in INSTRUCTIONS)
    developer = DeveloperContent(
        instructions="\n\n".join(each["content"] for each in messages[:opening]) or None
    )
    if tools:
        developer.with_function_tools(
            [ToolDescription(**{"description": ""} | each["function"]) for each in tools]
        )
    if tools or opening:
        heading.append(Message.from_role_and_content(Role.DEVELOPER, developer))
    conversation = harmony.Conversation.from_messages([*heading, *turns(messages[opening:])])
    return library.decode_utf8(library.render_conversation_for_completion(conversation, Role.ASSISTANT))


def test_a_prompt_is_the_one_that_harmony_renders(library):
    corpus = Corpus(0)
    for _ in range(400):
        (messages, tools), effort = corpus.conversation(), corpus.rng.choice(["low", "medium", "high"])
        prompt = model("gptoss").prompt(messages, tools=tools, reasoning_effort=effort)
        assert prompt == rendered(library, messages, tools, effort)


TASK = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "state": {"type": "string", "enum": ["open", "done"]}},
    "required": ["text", "state"],
}


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"type": "array", "items": TASK}, 'state: "open" | "done",\n    }[]'),
        ({"type": "object", "properties": {"b": {"type": "string", "description": "Inner"}}}, "// Inner"),
        ({"type": "integer", "enum": [1, 2], "default": 1}, "a?: number, // default: 1"),
        ({"type": "string", "enum": ["x"], "default": None}, 'a?: "x", // default: null'),
        ({"oneOf": [{"type": "string"}, {"type": "number"}], "default": 2}, "// default: 2"),
        ({"type": "array"}, "Array<any>"),
        ({"$ref": "#/$defs/b"}, "a?: any"),
        ({"type": "array", "items": True}, "any[]"),
        ({"oneOf": [], "description": "None"}, "// None"),
        ({"type": 7, "title": 7, "enum": 7, "oneOf": 7, "examples": 7}, "a?: any"),
    ],
)
def test_parameters_that_the_checkpoints_template_gets_wrong(library, schema, shown):
    tools = [function("f", a=schema), {"type": "function", "function": {"name": "bare"}}]
    prompt = model("gptoss").prompt([QUESTION], tools=tools)
    assert shown in prompt
    assert prompt == rendered(library, [QUESTION], tools)


def test_arguments_and_results_stay_as_they_were_written():
    made_call = {"role": "assistant", "tool_calls": [call("a", "f", '{ "city":"Os')]}
    prompt = model("gptoss").prompt([QUESTION, made_call, {"role": "tool", "content": '{"t": 20}\n'}])
    assert '<|message|>{ "city":"Os<|call|>' in prompt
    assert '<|message|>{"t": 20}\n<|end|>' in prompt


@pytest.mark.parametrize(("asked", "given"), [("none", "low"), ("minimal", "low"), ("xhigh", "high")])
def test_an_effort_becomes_the_nearest_of_three(asked, given):
    assert f"Reasoning: {given}\n" in model("gptoss").prompt([QUESTION], reasoning_effort=asked)


def test_a_name_that_every_result_repeats_is_refused_before_it_fills_memory():
    messages = [{"role": "assistant", "tool_calls": [call("a", "f" * 2**20, {})]}]
    subject, messages = model("gptoss"), messages + [{"role": "tool", "content": ""}] * 200
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match="characters"):
            subject.prompt(messages)
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()
