"""The OpenAI SDK and the gRPC client against a real engine."""

import json
import re

import jsonschema
import openai
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.api.formats import CLOCK, WEATHER
from tests.api.reading import chat, complete
from tests.support.oracle import Oracle
from tests.waiting import wait_until

PROMPT = [40, 41, 42, 43, 44]
SCHEMA = {
    "type": "object",
    "properties": {"tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2}},
    "required": ["tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"type": "string", "maxLength": 3}},
}
PLAIN_OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.5},
    {"top_k": 3},
    {"top_p": 0.3},
    {"min_p": 0.5},
    {"n": 3},
    {"logit_bias": {50: 7}},
    {"logit_bias": {50: 7}, "presence_penalty": -2},
    {"logit_bias": {50: 7}, "frequency_penalty": 2},
    {"logit_bias": {50: 7}, "repetition_penalty": 3},
    {"logit_bias": {2: 100}},
    {"logit_bias": {2: 100}, "min_tokens": 4},
    {"logit_bias": {2: 100}, "ignore_eos": True, "skip_special_tokens": False},
    {"logit_bias": {50: 100}, "stop_token_ids": [50]},
    {"logit_bias": {50: 100}, "stop": ["NN"], "include_stop_str_in_output": True},
    {"truncate_prompt_tokens": 2},
    {"regex": "[0-9]{3}"},
    {"choice": ["yes", "no\x7f"]},
    {"grammar": 'root ::= "a" "b"+ "c"'},
    {"json_object": True},
]


@pytest.mark.parametrize("options", PLAIN_OPTIONS, ids=",".join)
def test_the_last_option_has_an_effect_which_is_the_same_on_every_path(real, options):
    *others, _ = options.items()
    without = real.client.generate(PROMPT, seed=1, max_tokens=6, **dict(others))
    outcome = [(choice.text, len(choice.logprobs.tokens)) for choice in complete(real, PROMPT, **options)]
    assert outcome != [(without.text, len(without.token_ids))]


def test_lists_of_prompts_give_their_choices_in_order(real):
    prompts, options = (
        ["ab", "the"],
        {"model": "tiny", "seed": 5, "max_tokens": 4, "extra_body": {"ignore_eos": True}},
    )
    alone = [
        real.sdk.completions.create(prompt=prompt, **options | {"seed": seed}).choices[0].text
        for prompt in prompts
        for seed in (5, 6)
    ]
    ids = [real.client.tokenize(prompt) for prompt in prompts]
    for given in (prompts, ids):
        reply = real.sdk.completions.create(prompt=given, n=2, **options)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 16)


def test_echo_scores_the_prompt_as_lm_eval_needs(real):
    prompt = [*range(30, 310)]  # Long enough to be laid out in a thread.
    expected = Oracle(real.folder).logprobs(prompt)
    options = {"model": "tiny", "prompt": prompt, "echo": True, "logprobs": 1, "temperature": 0}
    # The second time would be a hit in the prefix cache, and the end token is the one token generated.
    for bias in ({}, {"2": 100}):
        scores = real.lax_completions.create(**options, max_tokens=1, logit_bias=bias).choices[0].logprobs
        last = 2 if bias else int(expected[-1].argmax())
        wanted = [float(expected[at, token]) for at, token in enumerate([*prompt[1:], last])]
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(wanted, abs=1e-4)
        likeliest = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert likeliest == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)
        assert (likeliest[-1] == scores.token_logprobs[-1]) == (not bias)

    [alone] = real.lax_completions.create(**options, max_tokens=0).choices
    assert (alone.text, len(alone.logprobs.tokens)) == (real.client.detokenize(prompt), len(prompt))
    over_grpc = real.client.generate(prompt, max_tokens=1, prompt_logprobs=0).prompt_logprobs
    assert over_grpc == pytest.approx(wanted[:-1], abs=1e-4)


def test_chat_logprobs_carry_each_tokens_bytes(real):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    options = {"max_completion_tokens": 20, "seed": 3, "logprobs": True, "top_logprobs": 2}
    [choice] = real.sdk.chat.completions.create(
        model="tiny", messages=messages, logit_bias=dict.fromkeys("01234", -100), **options
    ).choices
    entries = choice.logprobs.content
    assert (
        b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    )
    assert [len(entry.top_logprobs) for entry in entries] == [2] * 20


def _ending_thought(server):
    """Random weights would reason for ever. These think of the letter a until the penalty tires them."""
    ids, [letter] = server.coordinator.model.tokenizer.added_token_ids, server.client.tokenize("a")
    return {"logit_bias": {letter: 60, ids.get("</think>") or ids["<|end|>"]: 40}, "frequency_penalty": 2}


@pytest.fixture(params=["real", "real_harmony", "real_thinker"])
def each_format(request):
    server = request.getfixturevalue(request.param)
    return server, {} if request.param == "real" else _ending_thought(server)


def test_a_schema_binds_the_answer_and_not_the_reasoning(each_format):
    server, options = each_format
    said = chat(server, json_schema=SCHEMA, **options)
    jsonschema.validate(json.loads(said.text), SCHEMA)
    assert (said.finish_reason, said.reasoning[:2]) == ("stop", "aa" if options else "")


def test_a_forced_call_follows_its_schema(each_format):
    server, options = each_format
    named = {"type": "function", "function": {"name": "weather"}}
    tools = [CLOCK, WEATHER] if options else [WEATHER]
    for choice in ({"tool_choice": named}, {"tool_choice": "required", "parallel_tool_calls": False}):
        said = chat(server, tools=tools, **choice, **options)
        [(name, arguments)] = said.calls
        assert (said.text, said.finish_reason) == ("", "tool_calls")
        if name == "weather" or choice["tool_choice"] == named:
            jsonschema.validate(arguments, WEATHER["function"]["parameters"])


def test_a_complete_grammar_ends_the_reply_whatever_else_was_asked(real):
    assert chat(real, regex="ab", min_tokens=9, ignore_eos=True)[::3] == ("ab", "stop")
    assert re.fullmatch("a+", (said := chat(real, regex="a+", min_tokens=5, logit_bias={2: 100})).text)
    assert said.tokens == 6


def test_the_sdks_structured_output_helpers(real):
    class Verdict(openai.BaseModel):
        is_fish: bool

    options = {"model": "tiny", "extra_body": {"seed": 1}}
    messages = [{"role": "user", "content": "Hi"}]
    through_chat = real.sdk.chat.completions.parse(messages=messages, response_format=Verdict, **options)
    through_responses = real.sdk.responses.parse(input="Hi", text_format=Verdict, **options)
    assert isinstance(through_responses.output_parsed, Verdict)
    assert through_chat.choices[0].message.parsed == through_responses.output_parsed


def test_metrics_count_what_happened(real):
    def read():
        families = text_string_to_metric_families(requests.get(f"{real.url}/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        assert all({"model_name", "engine"} <= sample.labels.keys() for sample in samples)
        return {
            (sample.name, sample.labels.get("finished_reason") or sample.labels.get("cause")): sample.value
            for sample in samples
        }

    assert requests.head(f"{real.url}/metrics").status_code == 200
    before = read()
    real.client.generate(PROMPT, max_tokens=4, ignore_eos=True, skip_prefix_cache=True)
    with pytest.raises(openai.BadRequestError):
        real.sdk.completions.create(model="tiny", prompt=[-1])
    growth = {
        name + (f" {label}" if label else ""): value - before[name, label]
        for (name, label), value in read().items()
    }
    expected = {
        "vllm:prompt_tokens_total": 5,
        "vllm:generation_tokens_total": 4,
        "vllm:request_success_total length": 1,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 3,
        "vllm:request_generation_tokens_sum": 4,
        "moray:request_failures_total invalid": 1,
    }
    assert {name: growth[name] for name in expected} == expected
    assert growth["vllm:iteration_tokens_total_sum"] >= 8
    assert 0 < growth["vllm:request_queue_time_seconds_sum"] < growth["vllm:e2e_request_latency_seconds_sum"]
    wait_until(
        lambda: read()["vllm:num_requests_running", None] == read()["moray:state_slots_used", None] == 0
    )
