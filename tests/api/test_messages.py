"""Anthropic's SDK, which validates every reply, against scripted replicas and real engines."""

import json

import anthropic
import jsonschema
import pytest
import requests

from moray_coordinator.frontends.access import Access
from tests.api.formats import WEATHER
from tests.coordinator.fake_replica import FAILING_SEED
from tests.coordinator.harness import Harness
from tests.support.checkpoints import write_checkpoint

HELLO = [{"role": "user", "content": "Hi"}]
TOOL = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}
OSLO = {"city": "Oslo", "days": 2}
CALL = f"<tool_call>{json.dumps({'name': 'weather', 'arguments': OSLO})}</tool_call>"


def shown(message):
    fields = ("type", "text", "thinking", "name", "input")
    return [
        tuple(getattr(block, name) for name in fields if hasattr(block, name)) for block in message.content
    ]


def ask(server, messages=HELLO, **options):
    """Whole and streamed, which must agree."""
    request = {"model": "tiny", "messages": messages, "max_tokens": 400, "extra_body": {"seed": 1}} | options
    whole = server.anthropic.messages.create(**request)
    with server.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert shown(streamed) == shown(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    assert all(
        block.signature for each in (whole, streamed) for block in each.content if block.type == "thinking"
    )
    return whole


def test_thinking_text_and_calls_are_blocks_in_order(thinker):
    thinker.will_say(f"Hm.</think>Let me see.{CALL}{CALL}<|im_end|>")
    message = ask(thinker, tools=[TOOL])
    call = ("tool_use", "weather", OSLO)
    assert shown(message) == [("thinking", "Hm."), ("text", "Let me see."), call, call]
    assert message.stop_reason == "tool_use" and message.content[2].id != message.content[3].id
    once = ask(thinker, tools=[TOOL], tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert shown(once)[2:] == [call]


def test_a_conversation_makes_the_prompt_that_openais_form_of_it_does(harmony):
    harmony.will_say("<|channel|>final<|message|>Sun<|return|>")
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "20"}]}
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    turns = [
        {"role": "user", "content": [document]},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": OSLO}]},
        {"role": "user", "content": [result | {"is_error": True}, {"type": "text", "text": "Go on"}]},
        {"role": "system", "content": "Be brief"},
    ]
    system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in "AB"]
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    fields = {"system": system, "tools": [TOOL, hosted], "output_config": {"effort": "high"}}
    message = ask(harmony, turns, **fields)
    prompt = harmony.last_prompt()

    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": json.dumps(OSLO)}}
    messages = [
        {"role": "system", "content": "A\nB"},
        {"role": "user", "content": "T\nD\nWeather?"},
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: 20"},
        {"role": "user", "content": "Go on"},
        {"role": "system", "content": "Be brief"},
    ]
    usage = harmony.sdk.chat.completions.create(
        model="tiny", messages=messages, tools=[WEATHER], reasoning_effort="high"
    ).usage
    assert prompt == harmony.last_prompt()
    assert (shown(message), message.stop_reason) == ([("text", "Sun")], "end_turn")
    counted = harmony.anthropic.messages.count_tokens(model="tiny", messages=turns, **fields)
    assert counted.input_tokens == message.usage.input_tokens == usage.prompt_tokens


def test_a_reply_cut_at_any_token_can_be_sent_back(thinker):
    thinker.will_say(f"Hm</think>So{CALL}<|im_end|>")
    for length in range(1, len(thinker.replica.script), 3):
        message = thinker.anthropic.messages.create(
            model="tiny", messages=HELLO, tools=[TOOL], max_tokens=length
        )
        assert message.stop_reason == "max_tokens"
        turns = [*HELLO, {"role": "assistant", "content": message.content}, *HELLO]
        assert thinker.anthropic.messages.count_tokens(
            model="tiny", messages=turns, tools=[TOOL]
        ).input_tokens


def test_a_call_with_half_a_surrogate_pair_can_be_sent_back(thinker):
    thinker.will_say(f"</think>{CALL}<|im_end|>".replace("Oslo", "\\ud83d"))
    body = {"messages": HELLO, "max_tokens": 400, "tools": [TOOL]}
    [call] = requests.post(f"{thinker.url}/v1/messages", json=body).json()["content"]
    result = {"type": "tool_result", "tool_use_id": call["id"]}
    turns = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert requests.post(f"{thinker.url}/v1/messages", json=body | {"messages": turns}).ok
    assert "\\ud83d" in thinker.last_prompt()


def test_the_sdks_tool_runner_sends_the_whole_conversation(thinker):
    @anthropic.beta_tool
    def weather(city: str, days: int) -> str:
        """The forecast."""
        thinker.will_say("</think>Wet.<|im_end|>")
        return "Rain"

    thinker.will_say(f"</think>{CALL}<|im_end|>")
    runner = thinker.anthropic.beta.messages.tool_runner(
        model="tiny", messages=HELLO, max_tokens=400, tools=[weather]
    )
    assert shown(runner.until_done()) == [("text", "Wet.")]
    assert all(text in thinker.last_prompt() for text in ("[weather]", "Hi", "Oslo", "Rain"))


def test_stop_sequences_and_a_prefilled_reply(thinker):
    thinker.will_say("one, two; three<|im_end|>")
    message = ask(
        thinker, [*HELLO, {"role": "assistant", "content": "Count: "}], stop_sequences=["four", "; t"]
    )
    assert thinker.last_prompt().endswith("Count: ")
    assert (shown(message), message.stop_reason) == ([("text", "one, two")], "stop_sequence")
    assert message.stop_sequence == "; t"


def test_the_line_that_claude_code_changes_each_time_leaves_the_prefix_cached(real):
    def usage(mark, as_blocks):
        texts = [f"x-anthropic-billing-header: cc_version=2.1.37; cch={mark};", "You are terse. " * 20]
        system = [{"type": "text", "text": text} for text in texts] if as_blocks else "\n".join(texts)
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        with real.anthropic.beta.messages.stream(
            model="tiny", system=system, messages=HELLO, max_tokens=1, context_management=edits
        ) as stream:
            return next(iter(stream)).message.usage

    first, second = usage("fa690", True), usage("0aaa9", False)
    assert second.input_tokens + second.cache_read_input_tokens == first.input_tokens
    assert second.cache_read_input_tokens > 0.9 * first.input_tokens


@pytest.mark.parametrize("name", ["real_thinker", "real_harmony"])
def test_budgets_formats_and_forced_tools_with_a_real_engine(request, name):
    server = request.getfixturevalue(name)
    [letter], schema = server.client.tokenize("a"), TOOL["input_schema"] | {"additionalProperties": False}
    options = {"extra_body": {"seed": 1, "logit_bias": {letter: 50}}}  # It would think of that for ever.
    layout = {"format": {"type": "json_schema", "schema": schema}}
    message = ask(server, thinking={"type": "enabled", "budget_tokens": 7}, output_config=layout, **options)
    assert shown(message)[0] == ("thinking", "a" * 7) and message.stop_reason == "end_turn"
    jsonschema.validate(json.loads(message.content[1].text), schema)
    choice = {"type": "tool", "name": "weather"}
    [call] = ask(server, thinking={"type": "disabled"}, tools=[TOOL], tool_choice=choice, **options).content
    jsonschema.validate(call.input, schema)


def test_the_context_ends_a_reply_or_refuses_a_prompt_in_anthropics_words(real):
    counted = real.anthropic.messages.count_tokens(model="tiny", messages=HELLO).input_tokens
    nearly = [{"role": "user", "content": "Hi" + "@" * (1022 - counted)}]
    assert (
        ask(real, nearly, extra_body={"ignore_eos": True, "seed": 1}).stop_reason
        == "model_context_window_exceeded"
    )
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(real, [{"role": "user", "content": "Hi" + "@" * (2000 - counted)}])
    error = {"type": "invalid_request_error", "message": "prompt is too long: 2000 tokens > 1023 maximum"}
    assert refusal.value.body == {"type": "error", "error": error}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"messages": []}, "messages must"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role must"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0] "),
        (
            {"messages": [{"role": "user", "content": [{"type": "thinking"}]}]},
            "messages cannot hold a thinking",
        ),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
        ({"stop_sequences": [""]}, "stop_sequences[0] must"),
        ({"temperature": -1}, "temperature must"),
        ({"n": 2}, "n is not supported"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools cannot hold 'bash_20250124'"),
        ({"tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice names"),
        ({"mcp_servers": [{}]}, "mcp_servers must"),
    ],
)
def test_a_refusal_names_its_field(thinker, fields, start):
    response = requests.post(f"{thinker.url}/v1/messages", json={"messages": HELLO, "max_tokens": 1} | fields)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["message"].startswith(start)


def test_models_and_failures(thinker):
    [model] = thinker.anthropic.models.list()
    assert model == thinker.anthropic.models.retrieve("tiny") and model.max_input_tokens == 16383
    with pytest.raises(anthropic.NotFoundError) as refusal:
        ask(thinker, model="claude")
    assert refusal.value.body["error"]["type"] == "not_found_error"
    thinker.will_say("a long thought")
    request = {"model": "tiny", "messages": HELLO, "max_tokens": 9, "extra_body": {"seed": FAILING_SEED}}
    with pytest.raises(anthropic.InternalServerError, match="not finite"):
        thinker.anthropic.messages.create(**request)
    with pytest.raises(anthropic.APIStatusError, match=r"not finite.*api_error"):
        list(thinker.anthropic.messages.create(**request, stream=True))


def test_the_key_comes_in_either_header(tmp_path):
    with Harness(write_checkpoint(tmp_path, "llama"), access=Access(("secret",))) as server:

        def count(**keys):
            with anthropic.Anthropic(base_url=server.url, max_retries=0, **keys) as sdk:
                return sdk.messages.count_tokens(model="tiny", messages=HELLO).input_tokens

        assert (
            count(api_key="secret")
            == count(auth_token="secret")
            == count(auth_token="x", default_headers={"x-api-key": "secret"})
        )
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            count(api_key="guess")
        assert refusal.value.body["error"]["type"] == "authentication_error"
