"""The Responses API as agents use it. The SDK validates every reply strictly."""

import json
import random

import openai
import pytest
import structlog

from moray_coordinator.caller import caller
from moray_coordinator.errors import UnknownResponse
from moray_coordinator.frontends.openai.responses.custom_input import CustomInput
from moray_coordinator.frontends.openai.responses.store import ResponseStore, Stored
from tests.api.formats import CLOCK, WEATHER
from tests.chat.corpus import Corpus
from tests.coordinator.fake_fleet import FakeFleet
from tests.support.checkpoints import write_checkpoint

OSLO = ("weather", {"city": "Oslo", "days": 2})
THOUGHT = "<|channel|>analysis<|message|>Hm é.<|end|><|start|>assistant"
ARGUMENTS = '<|message|>{"city": "Oslo", "days": 2}<|call|>'
ANSWER = "<|channel|>final<|message|>Rain.<|return|>"
FUNCTIONS = [{"type": "function", **each["function"]} for each in (WEATHER, CLOCK)]
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK"},
}
SKY = {"type": "namespace", "name": "sky", "description": "What is above.", "tools": FUNCTIONS}


def calling(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}<|call|>"


def create(server, **fields):
    """Streamed, which must give the same output as unstreamed does."""
    whole = server.sdk.responses.create(model="tiny", **fields)
    *events, last = server.sdk.responses.create(model="tiny", stream=True, **fields)
    assert _without_ids(last.response) == _without_ids(whole)
    return last.response, events


def _without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


def test_responses_carry_a_call_and_its_result(harmony):
    harmony.will_say(f"{THOUGHT}<|channel|>commentary to=functions.weather{ARGUMENTS}")
    tools = [{"type": "function", **WEATHER["function"]}]
    options = {"model": "tiny", "tools": tools, "reasoning": {"effort": "high"}, "max_output_tokens": 131072}
    question = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    first = harmony.sdk.responses.create(input=question, instructions="Be brief.", **options)
    thought, call = first.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == ("Hm é.", *OSLO)
    assert all(text in harmony.last_prompt() for text in ("Reasoning: high", "# Instructions\n\nBe brief."))
    assert first.usage.output_tokens_details.reasoning_tokens == len(harmony.client.tokenize("Hm é."))
    *events, last = harmony.sdk.responses.create(input=question, stream=True, **options)
    assert _without_ids(last.response) == _without_ids(first)
    assert "".join(each.delta for each in events if each.type.endswith("arguments.delta")) == call.arguments

    harmony.will_say(f"{THOUGHT}<|channel|>final<|message|>Rain.<|return|>")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    with harmony.sdk.responses.stream(input=[*question, *first.output, result], **options) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == "Rain."
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == "Rain."
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert f"{THOUGHT}<|channel|>commentary to=functions.weather" in harmony.last_prompt()
    assert harmony.last_prompt().endswith("rain<|end|><|start|>assistant")


def test_a_response_cut_off_in_its_reasoning_still_has_a_message(harmony):
    harmony.will_say(THOUGHT)
    response = harmony.sdk.responses.create(model="tiny", input="Hi", max_output_tokens=12)
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_namespaced_function_is_called_and_sent_back(harmony):
    harmony.will_say(written := calling("sky__clock", "{}"))
    response, _ = create(harmony, input="Hi", tools=[SKY, *FUNCTIONS])
    [call] = response.output
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "clock")
    assert "// What is above.\ntype sky__weather = " in harmony.last_prompt()
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    create(harmony, input=[call, result], tools=[SKY])
    assert f"{written}<|start|>functions.sky__clock" in harmony.last_prompt()


def test_a_custom_tool_gets_plain_text_as_it_comes(harmony):
    text = '*** Begin\n+"é" \\ 😀\n' * 20
    harmony.will_say(written := calling("patch", json.dumps({"input": text}, ensure_ascii=False)))
    response, events = create(harmony, input="Hi", tools=[PATCH])
    [call] = response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", text)
    assert "".join(each.delta for each in events if each.type.endswith("call_input.delta")) == text
    assert "start: HUNK" in harmony.last_prompt()
    output = [{"type": "input_text", "text": "Done"}]
    create(
        harmony, input=[call, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": output}]
    )
    assert written in harmony.last_prompt()
    assert harmony.last_prompt().endswith("Done<|end|><|start|>assistant")


def test_a_custom_tools_text_survives_any_splitting():
    corpus = Corpus(0)
    for _ in range(300):
        text = corpus.text()
        for arguments in (json.dumps({"input": text}, indent=corpus.rng.choice([None, 1])), text):
            reader, cut = CustomInput(), corpus.rng.randint(0, len(arguments))
            assert reader.feed(arguments[:cut]) + reader.feed(arguments[cut:]) + reader.end() == text


def test_a_hosted_tool_is_left_out_and_logged_unless_it_is_required(harmony):
    harmony.will_say(ANSWER)
    hosted = {"type": "file_search", "vector_store_ids": []}
    with structlog.testing.capture_logs() as logs:
        create(harmony, input="Hi", tools=[hosted, *FUNCTIONS], extra_body={"client_metadata": {"a": "b"}})
    assert [each["type"] for each in logs if each["log_level"] == "warning"] == ["'file_search'"]
    assert "search" not in harmony.last_prompt()
    only_hosted = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "file_search"}]}
    for tools, choice in (([], "required"), (FUNCTIONS, {"type": "file_search"}), (FUNCTIONS, only_hosted)):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            create(harmony, input="Hi", tools=[hosted, *tools], tool_choice=choice)


def test_only_allowed_tools_are_offered_or_forced(harmony, real_harmony):
    harmony.will_say(ANSWER)
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "clock"}]}
    create(harmony, input="Hi", tools=FUNCTIONS, tool_choice=allowed)
    prompt = harmony.last_prompt()
    assert ("clock" in prompt, "weather" in prompt) == (True, False)
    for_chat = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    messages = [{"role": "user", "content": "Hi"}]
    harmony.sdk.chat.completions.create(
        model="tiny", messages=messages, tools=[WEATHER, CLOCK], tool_choice=for_chat
    )
    assert harmony.last_prompt() == prompt
    options = {"tool_choice": allowed | {"mode": "required"}, "extra_body": {"thinking_token_budget": 2}}
    forced = real_harmony.sdk.responses.create(model="tiny", input="Hi", tools=FUNCTIONS, **options)
    assert [item.name for item in forced.output if item.type == "function_call"] == ["clock"]


def test_every_way_of_sending_a_turn_back_gives_one_prompt(harmony):
    harmony.will_say(THOUGHT + calling("clock", "{}"))
    question = {"role": "user", "content": "Hi"}
    first, _ = create(harmony, input=[question], tools=FUNCTIONS, instructions="Once.")
    thought, call = first.output
    packed = harmony.sdk.responses.create(
        model="tiny", input="Hi", tools=FUNCTIONS, include=["reasoning.encrypted_content"]
    )
    bare_thought = {
        "type": "reasoning",
        "summary": [],
        "encrypted_content": packed.output[0].encrypted_content,
    }
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    harmony.will_say(ANSWER)
    prompts = set()
    for fields in (
        {"input": [question, thought, call, result]},
        {"input": [question, bare_thought, call, result]},
        {"input": [question, *references, result]},
        {"input": [question, *({"id": item.id} for item in first.output), result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        second, _ = create(harmony, tools=FUNCTIONS, **fields)
        prompts.add(harmony.last_prompt())
    [prompt] = prompts
    assert THOUGHT in prompt
    assert "Once." not in prompt

    harmony.sdk.responses.delete(first.id)
    create(harmony, input="Thanks", previous_response_id=second.id, text={"verbosity": "low"})
    assert all(text in harmony.last_prompt() for text in ("brief", "Hi", "noon", "Rain.", "Thanks"))


def test_a_response_is_kept_only_if_store_allows_and_until_it_is_deleted(harmony):
    harmony.will_say(ANSWER)
    responses = harmony.sdk.responses
    (kept, _), (unkept, _) = (create(harmony, input="Hi", store=store) for store in (True, False))
    assert responses.retrieve(kept.id) == kept
    responses.delete(kept.id)
    for gone in (kept.id, unkept.id):
        for use in (
            responses.retrieve,
            responses.delete,
            lambda it: create(harmony, input="", previous_response_id=it),
        ):
            with pytest.raises(openai.NotFoundError, match=f"{gone}.* is not stored"):
                use(gone)


def test_each_api_key_sees_only_its_own_responses(tmp_path):
    with FakeFleet(write_checkpoint(tmp_path / "tiny", "llama"), api_key=["ours", "theirs"]) as server:
        ours, theirs = (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key=key).responses for key in ("ours", "theirs")
        )
        *_, last = ours.create(input="Hi", max_output_tokens=2, stream=True)
        made = last.response
        for use in (
            lambda: theirs.retrieve(made.id),
            lambda: theirs.delete(made.id),
            lambda: theirs.create(input="Hi", previous_response_id=made.id),
            lambda: theirs.create(input=[{"type": "item_reference", "id": made.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                use()
        assert ours.retrieve(made.id) == made


def test_the_store_stays_in_bounds_and_a_busy_key_takes_nothing_from_a_quiet_one():
    store, rng, small = ResponseStore(50_000), random.Random(0), Stored(b"", b"", b"")
    store.put("quiet", small)
    token = caller.set("busy")
    try:
        store.put("in use", small)
        sizes = {}
        for name in map(str, range(200)):
            store.put(name, stored := Stored(bytes(rng.choice([10, 9000, 60_000])), b"", b""))
            sizes[name] = stored.size
            store.get("id", "in use")
        for name in list(sizes):
            try:
                store.get("id", name)
            except UnknownResponse:
                del sizes[name]
        assert 35_000 < sum(sizes.values()) <= 50_000
    finally:
        caller.reset(token)
    assert store.get("id", "quiet") == small


def test_truncation_drops_the_oldest_steps_and_keeps_the_task(harmony):
    harmony.will_say(ANSWER)
    size = harmony.coordinator.pool.info.max_model_len // 6
    items = [{"role": "developer", "content": "Rules"}, {"role": "user", "content": "Task"}]
    for step in "01234567":
        items.append({"type": "function_call", "call_id": step, "name": f"step{step}", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": step, "output": step * size})
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(harmony, input=items)
    create(harmony, input=items, truncation="auto")
    prompt = harmony.last_prompt()
    assert [prompt.count(f"step{step}") for step in range(8)] == [0] * 4 + [2] * 4
    assert all(text in prompt for text in ("Rules", "Task"))
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(harmony, input="7" * 7 * size, truncation="auto")
