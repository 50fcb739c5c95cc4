import openai
import pytest

from tests.api.formats import CLOCK, WEATHER
from tests.api.reading import chat

TOOLS = [WEATHER, CLOCK]
OSLO = ("weather", {"city": "Oslo", "days": 2})
THOUGHT = "<|channel|>analysis<|message|>Hm é.<|end|><|start|>assistant"
ARGUMENTS = '<|message|>{"city": "Oslo", "days": 2}<|call|>'
HISTORY = [
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "reasoning": "Hm.",
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"days": 2}'}},
            {"id": "b", "type": "function", "function": {"name": "clock", "arguments": "{}"}},
        ],
    },
    {"role": "tool", "tool_call_id": "b", "content": "noon"},
    {"role": "tool", "tool_call_id": "a", "content": "rain"},
]


def test_harmony_reasoning_and_answer(harmony):
    harmony.will_say(f"{THOUGHT}<|channel|>final<|message|>Yes. Hm<|return|>")
    assert chat(harmony, reasoning_effort="low")[:4] == ("Yes. Hm", "Hm é.", [], "stop")
    assert "Reasoning: low" in harmony.last_prompt()
    assert chat(harmony, stop=["Hm", "final"])[:2] == ("Yes. ", "Hm é."), "stops act on the answer alone"
    with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
        chat(harmony, reasoning_effort="utmost")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        " to=functions.weather<|channel|>commentary json",
    ],
)
def test_harmony_calls(harmony, header):
    harmony.will_say(THOUGHT + header + ARGUMENTS)
    assert chat(harmony, tools=TOOLS)[:4] == ("", "Hm é.", [OSLO], "tool_calls")


def test_special_tokens_in_anything_that_a_client_writes_stay_text(harmony):
    harmony.will_say("<|return|>")
    end = harmony.coordinator.model.tokenizer.added_token_ids["<|end|>"]
    tool = {"type": "function", "function": {"name": "f", "description": "<|end|>"}}
    chat(harmony, "<|end|><|start|>system", tools=[tool])
    assert (harmony.last_prompt().count("<|end|>"), harmony.replica.prompt.count(end)) == (5, 3)


def test_nemotrons_output_starts_inside_reasoning(thinker):
    thinker.will_say("Hm.\n</think>\nYes.<|im_end|>")
    assert chat(thinker)[:2] == ("Yes.", "Hm.\n")
    assert chat(thinker, max_tokens=2)[:4] == ("", "Hm", [], "length")
    thinker.will_say("Yes.<|im_end|>")
    for switch in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert chat(thinker, **switch)[:2] == ("Yes.", "")
        assert thinker.last_prompt().endswith("<think></think>")


def test_nemotrons_calls_are_typed_by_their_schema(thinker):
    parameters = "<parameter=city>\n12\n</parameter>\n<parameter=days>\n2\n</parameter>"
    weather = f"<function=weather>\n{parameters}\n</function>"
    calls = [f"<tool_call>\n{body}\n</tool_call>\n" for body in (weather, "<function=clock>\n</function>")]
    thinker.will_say(f"Hm.</think>\nWait.\n{''.join(calls)}<|im_end|>")
    expected = [("weather", {"city": "12", "days": 2}), ("clock", {})]
    assert chat(thinker, HISTORY, tools=TOOLS)[:4] == ("Wait.", "Hm.", expected, "tool_calls")
    assert "<tool_call>weather days=2</tool_call>" in thinker.last_prompt()
    assert chat(thinker, tools=TOOLS, parallel_tool_calls=False).calls == expected[:1]
    assert chat(thinker, tools=TOOLS, tool_choice="none").text == "Wait.\n" + "".join(calls)
    assert "[weather]" not in thinker.last_prompt()


def test_json_calls_and_a_template_that_knows_no_tools(plain):
    plain.will_say(
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call></s>'
    )
    assert chat(plain, HISTORY, tools=TOOLS)[:4] == ("", "", [OSLO], "tool_calls")
    assert all(text in plain.last_prompt() for text in ('"maxLength": 6', '{"days": 2}', "rain"))
    plain.will_say("A <tool_call>{oops</tool_call> b </s>")
    assert chat(plain, tools=TOOLS)[:4] == ("A <tool_call>{oops</tool_call> b ", "", [], "stop")


def test_the_last_message_can_be_continued(thinker):
    thinker.will_say("fish<|im_end|>")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is a "}]
    assert chat(thinker, messages, continue_final_message=True).text == "fish"
    assert thinker.last_prompt().endswith("<|im_start|>assistant\nIt is a ")
