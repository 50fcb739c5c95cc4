"""Asks for one reply in every way there is, and checks that all of them agree."""

import json
from typing import NamedTuple

import pytest


class Said(NamedTuple):
    text: str
    reasoning: str
    calls: list
    finish_reason: str
    tokens: int


def _joined_calls(pieces):
    calls = {}
    for index, name, arguments in pieces:
        call = calls.setdefault(index, [name, ""])
        call[1] += arguments or ""
    return [(name, json.loads(arguments)) for name, arguments in calls.values()]


def _said_over_http(parts, finish_reason, usage):
    calls = [
        (getattr(call, "index", place), call.function.name, call.function.arguments)
        for part in parts
        for place, call in enumerate(part.tool_calls or [])
    ]
    text = "".join(part.content or "" for part in parts)
    reasoning = "".join(getattr(part, "reasoning", "") for part in parts)
    return Said(text, reasoning, _joined_calls(calls), finish_reason, usage.completion_tokens)


def _said_over_grpc(chunks):
    calls = [(call.index, call.name, call.arguments) for chunk in chunks for call in chunk.tool_calls]
    text, reasoning = ("".join(getattr(chunk, part) for chunk in chunks) for part in ("text", "reasoning"))
    last = chunks[-1]
    return Said(text, reasoning, _joined_calls(calls), last.finish_reason, last.usage.completion_tokens)


def http_fields(options):
    constraints = {
        "json_schema": "json",
        "json_object": "json_object",
        "regex": "regex",
        "choice": "choice",
        "grammar": "grammar",
    }
    fields = {name: value for name, value in options.items() if name not in constraints}
    wanted = {constraints[name]: value for name, value in options.items() if name in constraints}
    return fields | {"structured_outputs": wanted}


def chat(server, messages="Hi", **options):
    """Streamed and whole, over HTTP and over gRPC."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    options = {"seed": 1, "max_tokens": 400} | options
    request = {"model": "tiny", "messages": messages, "extra_body": http_fields(options)}
    whole = server.sdk.chat.completions.create(**request)
    said = _said_over_http([whole.choices[0].message], whole.choices[0].finish_reason, whole.usage)

    *events, closing = server.sdk.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert {event.object for event in events} == {"chat.completion.chunk"} and closing.choices == []
    assert events[0].choices[0].delta.role == "assistant"
    deltas = [event.choices[0].delta for event in events]
    assert _said_over_http(deltas, events[-1].choices[0].finish_reason, closing.usage) == said
    assert _said_over_grpc([server.client.generate(messages, **options)]) == said
    assert _said_over_grpc(list(server.client.stream(messages, **options))) == said
    return said


def complete(server, prompt, **options):
    """The same four ways. Returns each choice's text and logprobs."""
    options = {"seed": 1, "max_tokens": 6, "logprobs": 1} | options
    request = {"model": "tiny", "prompt": prompt, "extra_body": http_fields(options)}
    choices = server.sdk.completions.create(**request).choices
    first = server.client.generate(prompt, **options)
    events = [event.choices[0] for event in server.lax_completions.create(**request, stream=True)]
    ways = [
        [(each.index, each.text, each.logprobs.token_logprobs, each.finish_reason) for each in events],
        *(
            [(each.index, each.text, each.logprobs, each.finish_reason) for each in chunks]
            for chunks in ([first, *first.more_replies], list(server.client.stream(prompt, **options)))
        ),
    ]
    for way in ways:
        assert {piece[0] for piece in way} == {choice.index for choice in choices}
        for choice in choices:
            _, texts, logprobs, reasons = zip(
                *(piece for piece in way if piece[0] == choice.index), strict=True
            )
            assert ("".join(texts), reasons[-1]) == (choice.text, choice.finish_reason)
            joined = [logprob for some in logprobs for logprob in some]
            assert joined == pytest.approx(choice.logprobs.token_logprobs, abs=1e-4)
    return choices
