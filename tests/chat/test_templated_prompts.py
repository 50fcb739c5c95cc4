"""Prompts against transformers. Each difference is spelled out here, and listed in docs/chat-formats.md."""

import json
import re

import pytest

from moray_coordinator.errors import InvalidRequest
from tests.chat.corpus import Corpus
from tests.chat.models import (
    GRANITE,
    MODELS,
    NANO_V2,
    QUESTION,
    TEMPLATED_MODELS,
    Model,
    call,
    function,
    model,
)

INSTRUCTIONS = ("system", "developer")
ONLY_A_FIRST_SYSTEM_MESSAGE = ("falcon-h1", "nemotron-nano-v2", "qwen3_5_think", "qwen3_5_nothink")
ONLY_A_FIRST_SYSTEM_MESSAGE += ("qwen3_6", "qwen3_8")
ONE_BARE_CALL_A_TURN = ("llama3_1", "llama3_2")
NO_CALLS = ("falcon-h1", "smollm2")
NO_TOOLS = ("smollm2",)


def says(role, content):
    return {"role": role, "content": content}


def with_parsed_arguments(message):
    calls = [
        each | {"function": each["function"] | {"arguments": json.loads(each["function"]["arguments"])}}
        for each in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def with_one_system_message(messages):
    opening = next(at for at, each in enumerate(messages) if each["role"] not in INSTRUCTIONS)
    first = [says("system", "\n\n".join(each["content"] for each in messages[:opening]))] if opening else []
    return first + [
        each | {"role": "user"} if each["role"] == "system" else each for each in messages[opening:]
    ]


def with_one_bare_call_a_turn(messages):
    results = {each["tool_call_id"]: each for each in messages if each["role"] == "tool"}
    for message in messages:
        if message["content"] and message["role"] != "tool":
            yield says(message["role"], message["content"])
        for each in message.get("tool_calls", ()):
            yield from (says("assistant", "") | {"tool_calls": [each]}, results[each["id"]])


def tagged(tag, text):
    return f"<{tag}>\n{text}\n</{tag}>"


def with_calls_as_text(message):
    calls = [json.dumps(each["function"], ensure_ascii=False) for each in message.get("tool_calls", ())]
    lines = [message["content"], *(tagged("tool_call", each) for each in calls)]
    return says(message["role"], "\n".join(filter(None, lines)))


def with_tools_as_text(messages, tools):
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = tagged("tool_call", '{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}')
    offer = says("system", f"These functions are available:\n{listed}\n\nTo use one, write:\n{example}")
    opening = next(at for at, each in enumerate(messages) if each["role"] != "system")
    rest = [
        says("user", tagged("tool_response", each["content"])) if each["role"] == "tool" else each
        for each in messages[opening:]
    ]
    return [with_one_system_message([*messages[:opening], offer, QUESTION])[0], *rest]


def as_the_template_needs(name, messages, tools):
    messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    messages = list(map(with_parsed_arguments, messages))
    if name in ONLY_A_FIRST_SYSTEM_MESSAGE:
        messages = with_one_system_message(messages)
    if name in ONE_BARE_CALL_A_TURN:
        messages = list(with_one_bare_call_a_turn(messages))
    if name in NO_CALLS:
        messages = list(map(with_calls_as_text, messages))
    return with_tools_as_text(messages, tools) if tools and name in NO_TOOLS else messages


@pytest.mark.parametrize("name", TEMPLATED_MODELS)
def test_a_prompt_is_the_one_that_transformers_renders_and_lacks_nothing(name):
    subject, corpus = model(name), Corpus(name)
    for _ in range(100):
        messages, tools = corpus.conversation()
        variables = {"enable_thinking": False} if corpus.chance(0.2) and name != "nemotron-nano-v2" else {}
        expected = subject.oracle.apply_chat_template(
            as_the_template_needs(name, messages, tools),
            tools=tools or None,
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )
        options = {"tools": tools, "chat_template_kwargs": variables}
        assert subject.prompt(messages, **options) == expected
        assert subject.prompt_ids(messages, **options) == subject.oracle.encode(
            expected, add_special_tokens=False
        )
        calls = [each["function"] for message in messages for each in message.get("tool_calls", ())]
        sent = json.dumps([tools, calls, [message["content"] for message in messages]])
        assert set(re.findall(r"w\d+w", sent)) <= set(re.findall(r"w\d+w", expected))


@pytest.mark.parametrize("name", MODELS)
def test_nothing_that_a_client_writes_becomes_a_special_token(name):
    subject = model(name)
    ids = subject.tokenizer.added_token_ids
    special = {text: token for text, token in ids.items() if not subject.tokenizer.token_bytes[token]}
    spellings = [text for text in special if "schema>" not in text]

    def special_tokens_with(text):
        # Nemotron's template puts a schema's keys between angle brackets.
        tools = [function("f", text, **{text: {"type": "string", "description": text, text[1:-1]: 1}})]
        made_call = says("assistant", text) | {
            "reasoning": text,
            "tool_calls": [call("a", text, {text: text})],
        }
        messages = [says("system", text), says("user", text) | {"name": text}, made_call, says("tool", text)]
        return [token for token in subject.prompt_ids(messages, tools=tools) if token in special.values()]

    harmless = special_tokens_with("text")
    assert all(special_tokens_with(text) == harmless for text in spellings)


def test_a_pair_of_tags_that_frames_no_turn_may_be_spelled():
    template = (
        "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}{% endfor %}"
    )
    subject, text = Model(GRANITE, f"<tools></tools>{template}"), "<schema>{}</schema>"
    prompt = subject.prompt_ids([says("system", f"{text}<tools>"), QUESTION])
    counts = [prompt.count(*subject.encode(tag)) for tag in ("<schema>", "</schema>", "<tools>")]
    assert counts == [1, 1, 1]


def test_granite_gets_its_schema_tokens():
    subject, messages = model("granite-4.0"), [says("system", "Use\n<schema>\n{}\n</schema>\n"), QUESTION]
    expected = subject.oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert subject.prompt_ids(messages) == expected


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("qwen3_8", "medium", {"reasoning_effort": "medium"}),
        ("qwen3_8", "none", {"enable_thinking": False}),
        ("qwen3_6", "none", {"enable_thinking": False}),
        ("nemotron_3_nano", "none", {"enable_thinking": False}),
        ("nemotron_3_super", "low", {"low_effort": True}),
        ("nemotron_3_super", "high", {}),
        ("nemotron_3_ultra", "medium", {"medium_effort": True}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, effort, variables):
    render = model(name).oracle.apply_chat_template
    expected = render([QUESTION], add_generation_prompt=True, tokenize=False, **variables)
    assert model(name).prompt([QUESTION], reasoning_effort=effort) == expected


@pytest.mark.parametrize("name", MODELS)
def test_an_answer_that_mentions_think_tags_is_kept_whole(name):
    subject, result = model(name), says("tool", "Done")
    for text in ("End with `</think>` here", "Open <think> here", "So:\n<think>\na\n</think>\nb </think> c"):
        for extra in ({}, {"reasoning": "Hm"}, {"tool_calls": [call("a", "f", {})]}):
            messages = [
                QUESTION,
                says("assistant", text) | extra,
                *[result] * ("tool_calls" in extra),
                QUESTION,
            ]
            assert text in subject.tokenizer.decode(subject.prompt_ids(messages), skip_special_tokens=False)


@pytest.mark.parametrize("name", ["nemotron_3_nano", "qwen3_6", "nemotron-nano-v2"])
@pytest.mark.parametrize("text", ["<think>Hm</think>Yes", "Hm\n</think>\nYes"])
def test_a_thought_in_the_content_is_left_to_the_template(name, text):
    messages = [QUESTION, says("assistant", text), QUESTION]
    expected = model(name).oracle.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert model(name).prompt(messages) == expected


SWITCHED_BY_TEXT = """\
{% for m in messages %}{{ m.content.replace('/no_think', '').replace('/think', '') }}{% endfor %}

<SPECIAL_11>Assistant
{{ '<think></think>' if '/no_think' in messages[-1].content else '<think>\\n' }}"""


@pytest.mark.parametrize("is_published", [True, False])
def test_a_switch_in_the_text_is_set_for_the_model_and_is_not_cut_out_of_other_words(is_published):
    prompt = (model("nemotron-nano-v2") if is_published else Model(NANO_V2, SWITCHED_BY_TEXT)).prompt
    header, text = (
        "\n<SPECIAL_11>Assistant\n<think>",
        "See src/thinking.py, a/think/b, src/think, ./no_think.txt and </think>",
    )
    assert prompt([QUESTION], reasoning_effort="none").endswith(f"Hi{header}</think>")
    assert prompt([says("user", "Hi /no_think.")]).endswith(f"Hi .{header}</think>")
    assert prompt([says("user", text)]).endswith(f"{text}{header}\n")


@pytest.mark.parametrize("name", MODELS)
def test_results_are_put_in_the_order_of_their_calls(name):
    calls = says("assistant", "") | {"tool_calls": [call("a", "f", {}), call("b", "g", {})]}
    first, second = (says("tool", f"Result {each}") | {"tool_call_id": each} for each in "ab")
    prompt, tools = model(name).prompt, [function("f"), function("g")]
    assert prompt([QUESTION, calls, second, first], tools=tools) == prompt(
        [QUESTION, calls, first, second], tools=tools
    )


@pytest.mark.parametrize("name", MODELS)
def test_an_odd_conversation_is_written_whole_or_refused(name):
    made_call = says("assistant", "w1w") | {"tool_calls": [call("a", "f", {"a": "w2w"})]}
    pool = [made_call, *(says(role, f"w{role}w") for role in (*INSTRUCTIONS, "user", "assistant", "tool"))]
    rng, written = Corpus(name).rng, 0
    for _ in range(200):
        messages = rng.sample(pool, rng.randint(1, 4))
        try:
            prompt = model(name).prompt(messages, tools=rng.choice([[], [function("f")]]))
        except InvalidRequest:
            continue
        written += 1
        assert [word for word in re.findall(r"w\w+w", json.dumps(messages)) if word not in prompt] == [], (
            messages
        )
    assert written > 50
