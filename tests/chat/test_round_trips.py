"""Random calls, written by the published templates as a model would write them, and read back."""

import json
import re

import pytest

from tests.chat.corpus import Corpus
from tests.chat.models import FUNCTION_TAG_MODELS, MODELS, QUESTION, call, function, model

MARKUP = (
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<TOOLCALL>", "</TOOLCALL>"),
    *("<function=f>", "</function>", "<parameter=x>", "</parameter>", "<parameter"),
)
TWO_TAGS = re.compile(
    r"</(parameter|function|tool_call)>\s*</?(parameter|function|tool_call)|\n</parameter>\s*$"
)
ONE_CALL_A_REPLY = ("gptoss", "llama3_1", "llama3_2")
THOUGHT = "Hm é <b>."


def written_by(name, tools, calls):
    """The model's turn, from the end of the prompt on."""
    subject = model(name)
    if name == "gptoss":
        tool, arguments = calls[0]["function"].values()
        thought = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
        header = f"<|channel|>commentary to=functions.{tool} <|constrain|>json"
        return f"{thought}{header}<|message|>{arguments}<|call|>"
    question = {"role": "user", "content": "Question?"}
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    prompt = subject.prompt([question], tools=tools)
    history = subject.prompt([question, turn, {"role": "tool", "content": "Done"}], tools=tools)
    text = history.partition("Question?")[2]
    starts = [text.find(start) for start in ("<tool_call>", "<TOOLCALL>", '{"name"') if start in text]
    thought = f"{THOUGHT}\n</think>\n" if prompt.endswith("<think>\n") else ""
    return thought + "".join(text[min(starts) :].partition(subject.family.end_of_turn)[:2])


def reads_two_ways(calls):
    """Function tags escape nothing. In a value, a closing tag and then another tag is the end of the call."""
    values = [value for each in calls for value in json.loads(each["function"]["arguments"]).values()]
    return any(isinstance(value, str) and TWO_TAGS.search(value) for value in values)


@pytest.mark.parametrize("name", MODELS)
def test_calls_come_back_unchanged_however_the_tokens_are_grouped(name):
    subject, corpus = model(name), Corpus(name, MARKUP)
    for _ in range(100):
        tools = [*corpus.tools(), function("write", text={"type": "string"}, path={"type": "string"})]
        tools[-1]["function"]["parameters"]["required"] = ["text"]
        calls = corpus.calls(tools, most=1 if name in ONE_CALL_A_REPLY else 3)
        if name in FUNCTION_TAG_MODELS and reads_two_ways(calls):
            continue
        text, read = written_by(name, tools, calls), subject.reader(tools=tools)
        whole = read(tokens := subject.encode(text))
        sent = [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in calls]
        # As text, since 1 == 1.0 == True.
        assert repr([(tool, json.loads(arguments)) for tool, arguments in whole.calls]) == repr(sent), text
        assert (whole.text, whole.finish_reason) == ("", "tool_calls")
        assert whole.reasoning.strip() == (THOUGHT if THOUGHT in text else "")
        assert read(tokens, sizes=corpus.rng) == whole


@pytest.mark.parametrize("name", MODELS)
def test_a_reply_cut_at_any_token_can_be_sent_back(name):
    subject, corpus = model(name), Corpus(name, MARKUP)
    tools = [function("write", text={"type": "string"}, lines={"type": "array"}, count={"type": "integer"})]
    calls = [
        call(
            "a", "write", {"text": corpus.text() + "😀", "lines": [1.5, {"a": corpus.string()}], "count": 12}
        ),
        call("b", "weather?", {"city": "Oslo"}),
    ]
    read, cut_calls = subject.reader(tools=tools), 0
    for chosen in ([calls[0]], [calls[1]]) if name in ONE_CALL_A_REPLY else (calls,):
        tokens = subject.encode(written_by(name, tools, chosen))
        for length in range(len(tokens) + 1):
            reply = read(tokens[:length])
            made = [call(str(at), *each) for at, each in enumerate(reply.calls)]
            turn = {
                "role": "assistant",
                "content": reply.text,
                "reasoning": reply.reasoning,
                "tool_calls": made,
            }
            results = [{"role": "tool", "tool_call_id": each["id"], "content": "w1w"} for each in made]
            prompt = subject.prompt(
                [QUESTION, turn, *results, {"role": "user", "content": "w2w"}], tools=tools
            )
            assert (prompt.count("w1w"), prompt.count("w2w")) == (len(made), 1)
            cut_calls += bool(made) and not reply.calls[-1][1].endswith("}")
    assert cut_calls > 20


@pytest.mark.parametrize("name", MODELS)
def test_long_arguments_stream_as_they_come(name):
    tools = [function("write", text={"type": "string"}, lines={"type": "array", "items": {"type": "string"}})]
    for arguments in ({"text": "x\n" * 200}, {"lines": ["x"] * 200}):
        tokens = model(name).encode(written_by(name, tools, [call("a", "write", arguments)]))
        [(_, first_half)] = model(name).reader(tools=tools)(tokens[: len(tokens) // 2]).calls
        assert first_half.count("x") > 50
