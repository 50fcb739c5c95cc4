"""The routes that generate nothing, refusals, and the transport."""

import asyncio
import json
import random
import socket
from pathlib import Path

import aiohttp
import jsonschema
import openai
import pytest
import requests

import moray
from moray._messages import Sampling as ClientSampling
from moray_coordinator.frontends.http.body import MAX_BODY_BYTES
from moray_protos import inference_pb2
from moray_worker.contract.sampling import Sampling
from tests.api.formats import WEATHER
from tests.coordinator.fake_replica import FAILING_SEED
from tests.coordinator.harness import run
from tests.waiting import wait_until

HELLO = [{"role": "user", "content": "Hi"}]
GOOD = {
    "/v1/completions": {"prompt": "A", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/tokenize": {"prompt": "A"},
    "/detokenize": {"tokens": [40]},
}


@pytest.fixture
def server(plain):
    plain.replica.script = None
    return plain


def post(server, path, **fields):
    return requests.post(server.url + path, json=GOOD[path] | fields)


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def connect(server):
    return socket.create_connection(tuple(server.url.removeprefix("http://").split(":")), timeout=60)


def test_models_and_the_tokenizer(server):
    [model] = server.sdk.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", "tiny", 2**18)
    assert server.sdk.models.retrieve("tiny") == model
    tokens = post(server, "/tokenize", prompt="the é</s>", add_special_tokens=False).json()["tokens"]
    assert tokens == server.client.tokenize("the é</s>")
    assert post(server, "/detokenize", tokens=tokens).json() == {"prompt": "the é</s>"}
    assert post(server, "/tokenize", messages=HELLO).json()["tokens"] == server.client.tokenize(HELLO)
    assert requests.get(f"{server.url}/tokenizer_info").json()["eos_token"] == "</s>"
    assert requests.get(f"{server.url}/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        server.sdk.completions.create(model="other", prompt="A")


def test_an_overflow_has_openais_code_and_words(real):
    for ask, field in (
        (lambda text: real.sdk.completions.create(model="tiny", prompt=text), "prompt"),
        (
            lambda text: real.sdk.chat.completions.create(
                model="tiny", messages=[HELLO[0] | {"content": text}]
            ),
            "messages",
        ),
        (lambda text: real.sdk.responses.create(model="tiny", input=text), "input"),
    ):
        for text in ("@" * 1024, "@ " * 10**6):
            with pytest.raises(
                openai.BadRequestError, match="maximum context length is 1024 tokens"
            ) as refusal:
                ask(text)
            assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", field)
    with pytest.raises(moray.MorayError, match="INVALID_ARGUMENT: prompt has 1024 tokens"):
        real.client.generate([7] * 1024)


def test_openapi_describes_each_route_and_every_option(server):
    described = requests.get(f"{server.url}/openapi.json").json()
    assert {*GOOD, "/v1/models/{name}", "/health"} <= described["paths"].keys()
    for path, body in GOOD.items():
        schema = described["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        checker = jsonschema.Draft202012Validator(schema | {"components": described["components"]})
        checker.validate(body)
        for options in ({"min_p": 2}, {"bad_words": "a"}, {"stop": 3}) if "/v1/" in path else ():
            assert not checker.is_valid(body | options) and post(server, path, **options).status_code == 400


def test_every_option_is_in_the_protocol_the_client_and_the_manual():
    manual = (Path(__file__).parents[2] / "docs/grpc-api.md").read_text()
    assert Sampling.model_fields.keys() <= set(inference_pb2.Sampling.DESCRIPTOR.fields_by_name)
    assert Sampling.model_fields.keys() <= ClientSampling.__annotations__.keys()
    assert [name for name in Sampling.model_fields if f"`{name}`" not in manual] == []


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *(
            ("/v1/completions", {"prompt": prompt}, "prompt")
            for prompt in ([], [-1], [323], [[7], []], ["A"] * 4097)
        ),
        ("/v1/completions", {"prompt": ["A"] * 64, "n": 65}, "prompt"),
        ("/v1/completions", {"logit_bias": {"323": 1}}, "logit_bias"),
        ("/v1/completions", {"logit_bias": {"-1": 1}}, "logit_bias"),
        ("/v1/completions", {"stop": ["a"] * 65}, "stop"),
        ("/v1/completions", {"min_tokens": 2}, "min_tokens"),
        ("/v1/completions", {"best_of": 2}, "best_of"),
        ("/v1/completions", {"suffix": "B"}, "suffix"),
        ("/v1/completions", {"bad_words": [""], "stream": True}, "bad_words"),
        ("/v1/completions", {"user": nested(128)}, "body"),
        ("/v1/completions", {"guided_regex": "("}, "guided_regex"),
        ("/v1/completions", {"guided_grammar": "root ::= ("}, "guided_grammar"),
        ("/v1/completions", {"guided_json": {"type": "fish"}, "stream": True}, "guided_json"),
        ("/v1/completions", {"guided_json": {"title": "x" * 2**20}}, "guided_json"),
        ("/v1/completions", {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ("/v1/chat/completions", {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("/v1/chat/completions", {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ("/v1/chat/completions", {"max_completion_tokens": 0}, "max_completion_tokens"),
        ("/v1/chat/completions", {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        ("/v1/chat/completions", {"tool_choice": "required"}, "tool_choice"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
        ),
        ("/v1/responses", {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("/v1/responses", {"tools": [{"type": "web_search"}, {"type": "custom"}]}, "tools[1].name"),
        ("/v1/responses", {"tools": [{"type": "namespace", "name": "n" * 129}]}, "tools[0].name"),
        ("/v1/responses", {"metadata": {"a": "b" * 2**16}}, "metadata"),
        ("/v1/responses", {"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ("/v1/responses", {"max_output_tokens": 0}, "max_output_tokens"),
        ("/detokenize", {"tokens": [323]}, "tokens"),
    ],
)
def test_a_refusal_names_its_field(server, path, fields, param):
    response = post(server, path, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert error["message"].startswith(param)


def test_nulls_neutral_values_and_a_byte_order_mark_change_nothing(server):
    fields = {"logprobs": None, "repetition_penalty": 1.0, "best_of": 1, "stop": None, "user": nested(127)}
    body = json.dumps(GOOD["/v1/completions"] | fields).encode("utf-8-sig")
    response = requests.post(f"{server.url}/v1/completions", body, headers={"X-Request-Id": "mine"})
    assert (response.json()["choices"][0]["text"], response.json()["id"]) == ("A", "cmpl-mine")
    assert response.headers["X-Request-Id"] == "mine"
    assert not server.replica.last_submission.sampling.HasField("repetition_penalty")


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b'{"top_p": NaN}', b'{"user": 1e999}', b"[" * 10**6], ids=len
)
def test_a_body_that_is_no_json_object(server, body):
    response = requests.post(f"{server.url}/v1/completions", body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "body")


def test_a_body_over_the_limit_is_refused_before_it_is_sent(server):
    with connect(server) as connection:
        connection.sendall(head("/tokenize", MAX_BODY_BYTES + 1))
        assert b" 413 " in connection.recv(4096)


def test_no_value_of_any_field_is_a_server_error(server):
    call = {"id": "a", "function": {"name": "weather", "arguments": "{}"}}
    message = {
        "role": "assistant",
        "content": [{"type": "text", "text": "a"}],
        "reasoning": "b",
        "tool_calls": [call],
    }
    shared = {
        "model": "tiny",
        "n": 1,
        "stop": ["z"],
        "logit_bias": {"5": 1},
        "stream_options": {"include_usage": True},
    }
    shared |= {"seed": 1, "best_of": 1, "cache_salt": "a", "min_tokens": 0, "truncate_prompt_tokens": 900}
    layout = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}
    named = {"type": "function", "function": {"name": "weather"}}
    items = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "b"},
        {"role": "user", "content": "c"},
    ]
    bodies = {
        "/v1/completions": shared | {"prompt": [[7]], "echo": False, "structured_outputs": {"choice": ["a"]}},
        "/v1/chat/completions": shared
        | {
            "messages": [message],
            "tools": [WEATHER],
            "tool_choice": named,
            "response_format": layout,
            "chat_template_kwargs": {"a": 1},
            "reasoning_effort": "low",
        },
        "/v1/responses": {
            "input": items,
            "instructions": "a",
            "reasoning": {"effort": "low"},
            "text": {"format": {"type": "text"}},
            "include": [],
            "tools": [
                {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}
            ],
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "auto",
                "tools": [{"type": "namespace", "name": "n"}],
            },
        },
        "/v1/messages": {
            "system": "a",
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b"}]},
            ],
            "tools": [{"name": "f", "input_examples": [{}]}],
            "thinking": {"type": "enabled", "budget_tokens": 1},
            "stop_sequences": ["z"],
        },
        "/tokenize": {"messages": [message], "add_special_tokens": True},
    }

    def mutations(value, rng):
        for key in (
            list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        ):
            for odd in (
                *rng.sample([None, True, -1, 10**30, 0.5, "", "x", [], {}], 3),
                "\ud800",
                [[]],
                {"a": {}},
            ):
                yield key, odd
            for inner, changed in mutations(value[key], rng):
                copy = value[key].copy()
                copy[inner] = changed
                yield key, copy

    with requests.Session() as session:
        for path, body in bodies.items():
            assert post(server, path, **body).status_code == 200
            for name, value in mutations(body, random.Random(0)):
                response = session.post(server.url + path, json=GOOD[path] | body | {name: value})
                assert response.status_code in (200, 400, 404), (path, name, value)


def test_a_failure_ends_a_stream_with_an_error_and_is_counted(server):
    options = {"model": "tiny", "prompt": "ABC", "seed": FAILING_SEED - 1, "n": 2, "max_tokens": 5000}
    failures = server.coordinator.metrics.failures["generation"]
    with pytest.raises(openai.InternalServerError, match="not finite"):
        server.sdk.completions.create(**options)
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.lax_completions.create(**options, stream=True))
    with pytest.raises(openai.APIError, match="not finite"):
        list(
            server.sdk.responses.create(
                model="tiny", input="A", stream=True, extra_body={"seed": FAILING_SEED}
            )
        )
    assert server.coordinator.metrics.failures["generation"] == failures + 3
    wait_until(lambda: not server.replica.running)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_every_choice(server, stream):
    body = json.dumps({"prompt": ["A", "B"], "n": 2, "max_tokens": 200_000, "stream": stream})
    with connect(server) as connection:
        connection.sendall(head("/v1/completions", len(body)) + body.encode())
        wait_until(lambda: len(server.replica.running) == 4)
    wait_until(lambda: not server.replica.running and not server.coordinator.pool.open_generations)


def test_events_have_the_framing_that_benchmarks_count_on(server):
    text = post(
        server,
        "/v1/completions",
        prompt="A\u2028",
        max_tokens=4,
        stream=True,
        stream_options={"include_usage": True},
    ).text
    *events, done, rest = text.split("\n\n")
    first, *_, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    assert text.isascii() and "\r" not in text and (done, rest) == ("data: [DONE]", "")
    assert first["choices"][0]["text"].startswith("A") and "usage" not in first
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 4)


def test_2048_connections_at_once_are_queued(server):
    async def flood():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def ask():
                async with session.post(
                    f"{server.url}/v1/completions", json={"prompt": [40], "max_tokens": 1}
                ) as response:
                    return response.status

            calls = asyncio.gather(*(ask() for _ in range(2048)))
            while len(server.replica.running) < 2048 and not calls.done():
                await asyncio.sleep(0.05)
            server.replica.paused = False
            return await calls

    server.replica.paused = True
    assert run(flood()) == [200] * 2048
